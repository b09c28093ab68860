"""Whisper's log-mel features, on the device. Their twin is transformers' `WhisperFeatureExtractor`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_FLOOR, _DECADES_KEPT = 1e-10, 8.0


class LogMel(nn.Module):
    """Maps `[clips, samples]` to `[clips, frames, bins]`. The DFT is a product, as a Gaudi has no complex numbers."""

    waves: Tensor
    filters: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        size, self._hop, self._hops = extractor.n_fft, extractor.hop_length, -(-extractor.n_fft // extractor.hop_length)
        angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size // 2 + 1))
        waves = np.hanning(size + 1)[:-1, None] * np.hstack([np.cos(angles), np.sin(angles)])
        waves = np.pad(waves, ((0, self._hops * self._hop - size), (0, 0)))
        filters = np.vstack([extractor.mel_filters] * 2)  # which also adds each cosine's square to its sine's
        for name, values in (("waves", waves), ("filters", filters)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, signals: Tensor) -> Tensor:
        with torch.autocast(signals.device.type, enabled=False):  # bf16 spans 48 dB of the 80 that are kept
            hops = signals.unflatten(1, (-1, self._hop))
            frames = hops.shape[1] - self._hops + 1
            windows = torch.cat([hops[:, start : start + frames] for start in range(self._hops)], dim=2)
            levels = ((windows @ self.waves).square() @ self.filters).clamp(min=_FLOOR).log10()
            return torch.maximum(levels, levels.amax(dim=(1, 2), keepdim=True) - _DECADES_KEPT) / 4 + 1

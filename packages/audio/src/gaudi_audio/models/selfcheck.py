"""A static forward pass against the stock one, on a small random copy of the run's architecture."""

from typing import Any

import torch
from torch import Tensor

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.decoding import Waveform
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.models.wav2vec2 import StaticHead
from gaudi_core.data.rows import Row
from gaudi_core.kernels.attention import plain_attention
from gaudi_core.runtime.selfcheck import find_mismatch, miniature, with_gradient

NARROW = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_conv_pos_embedding_groups": 2,
    "classifier_proj_size": 16,
    "initializer_range": 0.2,  # large enough for every layer to matter
}


def check_static_forward(config: Any, head: type[StaticHead]) -> str | None:
    """How logits or gradients differ, on the CPU in fp32. Leaves the random generators as they were."""
    with miniature(config, NARROW | {"conv_dim": [16] * len(config.conv_dim)}) as narrow:
        conv = ConvStack.of(narrow)
        model = head.stock_class(narrow).eval()
        waveforms = [torch.randn(conv.samples(frames) + conv.hop // 2) for frames in (9, 4)]
        expected = [model(waveform[None]).logits[0] for waveform in waveforms]

        def static() -> dict[str, Tensor]:
            logits = head(model, plain_attention, torch.float32).eval()(_padded_inputs(waveforms, narrow))
            real = [found[: len(wanted)] for found, wanted in zip(logits, expected, strict=False)]
            return with_gradient(model, torch.cat(real))

        return find_mismatch(static, lambda: with_gradient(model, torch.cat(expected)))


def clips_of(waveforms: list[Waveform], rate: int) -> list[Clip]:
    return [Clip(Row("", {"array": each, "sampling_rate": rate}.copy, ""), len(each), b"") for each in waveforms]


def _padded_inputs(waveforms: list[Tensor], config: Any) -> dict[str, Any]:
    """A batch with room to spare in every size."""
    reader = ClipReader(rate=16_000, normalizes=False, min_samples=1, max_samples=max(map(len, waveforms)))
    clips = clips_of([waveform.numpy() for waveform in waveforms], reader.rate)
    audio, rows = PackedInputs(clips, reader, config, static=True), range(len(clips))
    return audio.collate(rows, tuple(size + 2 for size in audio.needs(rows)), None).inputs

"""The path for architectures that have no static forward pass: padded batches through the stock model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from gaudi_audio.data.batches import CROP
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.masking import MOST_FORCED_SHARE
from gaudi_audio.data.packing import ConvStack
from gaudi_core.common.console import notice
from gaudi_core.training.task import Batch, Shape, StepSeed

# What counts as a token for a model whose own frames we do not know: 20 ms at 16 kHz.
_USUAL_FRAMES = ConvStack((320,), (320,))


def frames_of(config: Any) -> ConvStack:
    """How the model turns samples into frames. One without convolutions is taken to have the usual rate."""
    return ConvStack.of(config) if hasattr(config, "conv_kernel") else _USUAL_FRAMES


class PaddedInputs:
    """A shape is (tokens, examples, samples)."""

    def __init__(self, clips: Sequence[Clip], reader: ClipReader, config: Any, extractor: Any, static: bool) -> None:
        self.clips = clips
        self._reader = reader
        self._extractor = extractor
        self._static = static
        self._takes_waveforms = hasattr(config, "conv_kernel")
        self._conv = frames_of(config)
        self._span_samples = self._conv.samples(getattr(config, "mask_time_length", 1))
        self.lengths = [self._conv.frames(reader.samples(clip)) for clip in clips]

    def needs(self, rows: Sequence[int]) -> Shape:
        # Stock SpecAugment fails on a batch that is narrower than one span.
        samples = max(self._span_samples, *(self._reader.samples(self.clips[row]) for row in rows))
        return len(rows) * self._conv.frames(samples), len(rows), samples

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        _, examples, samples = shape
        waveforms = [self._reader.read(self.clips[row], visit.row_rng(row, CROP) if visit else None) for row in rows]
        if visit is None and not self._static and self._takes_waveforms:
            # Clip by clip, because padding changes the result of a model with a group norm.
            groups = [self._extract([waveform], len(waveform)) for waveform in waveforms]
        else:
            groups = [self._extract(waveforms + waveforms[:1] * (examples - len(rows)), samples)]
        width, lengths = self._conv.frames(samples), [self.lengths[row] for row in rows]
        scores = sum(each**2 for each in lengths), examples * width**2
        return Batch({"groups": groups}, rows, len(rows), sum(lengths), positions=examples * width, scores=scores)

    def _extract(self, waveforms: list[Any], samples: int) -> dict[str, Tensor]:
        padding = {"padding": "max_length", "max_length": samples, "return_attention_mask": True}
        options = padding if self._takes_waveforms else {}
        arrays = self._extractor(waveforms, sampling_rate=self._reader.rate, return_tensors="np", **options)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


class StockLogits(nn.Module):
    """The model's own forward pass, for architectures that have no static one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Mapping[str, Any]) -> Tensor:
        groups = [self.model(**group).logits for group in inputs["groups"]]
        # Clips that ran one by one may each have their own number of frames.
        return groups[0] if len(groups) == 1 else pad_sequence([each[0] for each in groups], batch_first=True)


def fit_minimum_masks(config: Any, shortest_frames: int) -> None:
    """The stock model has one minimum for all clips, so the shortest decides it."""
    if getattr(config, "mask_time_prob", 0) > 0:
        fitting = int(MOST_FORCED_SHARE * shortest_frames) // config.mask_time_length
        if fitting < config.mask_time_min_masks:
            notice(f"mask_time_min_masks is lowered to {fitting}, so that SpecAugment does not blank short clips.")
            config.mask_time_min_masks = fitting

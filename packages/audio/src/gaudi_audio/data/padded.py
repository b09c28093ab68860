"""Turning clips into the right-padded inputs of a model's own forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gaudi_audio.data import masking
from gaudi_audio.data.batches import CROP, FEATURE_MASK, TIME_MASK
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.frames import Features, fit_stack, takes_waveforms
from gaudi_audio.data.packing import Arrays, ConvStack, as_tensors
from gaudi_audio.data.recording import Waveform
from gaudi_core.common.console import notice
from gaudi_core.common.errors import listing
from gaudi_core.training.task import Batch, Shape, StepSeed

# What counts as a token for a model that does not take waveforms: 20 ms at 16 kHz.
_USUAL_FRAMES = ConvStack((320,), (320,))


@dataclass(frozen=True)
class HostWork:
    """What a fitted model leaves to the host. See `fit_to_padding`."""

    layer_drops: tuple[float, ...] = ()
    """The chance of each layer that has a gate."""
    augments: bool = False
    stages: tuple[ConvStack, ...] = ()
    """From the input's length to each length at which the model must know where a clip ends."""


class PaddedInputs:
    """A shape is (tokens, examples, samples)."""

    def __init__(self, clips: Sequence[Clip], reader: ClipReader, config: Any, extractor: Any, work: HostWork) -> None:
        self.clips = clips
        self._reader = reader
        self._config = config
        self._work = work
        self._features = None if takes_waveforms(config) else Features(extractor)
        self._conv = _USUAL_FRAMES if self._features else ConvStack.of(config)
        self._is_fixed = bool(self._features and self._features.is_fixed)
        self._width = fit_stack(self._features.width) if self._features and not self._is_fixed else ConvStack((), ())
        # Stock SpecAugment fails on a batch that is narrower than one span.
        self._least = 0 if work.augments else self._conv.samples(getattr(config, "mask_time_length", 1))
        self.lengths = [self._conv.frames(reader.samples(clip)) for clip in clips]
        most = self._features and self._features.most_samples()
        if most and (cut := [clip.row.name for clip in clips if reader.samples(clip) > most]):
            notice(f"The model hears only {most / reader.rate:g} s of a clip, and so not all of {listing(cut, 3)}.")

    def needs(self, rows: Sequence[int]) -> Shape:
        samples = max(self._least, *(self._reader.samples(self.clips[row]) for row in rows))
        return len(rows) * self._conv.frames(samples), len(rows), samples

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        _, examples, samples = shape
        waveforms = [self._reader.read(self.clips[row], visit.row_rng(row, CROP) if visit else None) for row in rows]
        clips = [self._extract(waveform) for waveform in waveforms]
        sizes = [len(next(iter(clip.values()))) for clip in clips]
        size = sizes[0] if self._is_fixed else self._width.frames(samples)
        # A spare row repeats a clip, since attention over no frame at all would give NaN.
        filled = clips + clips[:1] * (examples - len(rows))
        inputs: dict[str, Any] = {
            "stock": as_tensors({name: _stack([clip[name] for clip in filled], examples, size) for name in clips[0]}),
            "inside": [
                torch.from_numpy(_stack([np.ones(stage.frames(each), bool) for each in sizes], examples, width))
                for stage in self._work.stages
                for width in [stage.frames(size)]
            ],
        }
        if visit is not None:
            inputs |= as_tensors(self._draws(rows, sizes, examples, size, visit))
        width, lengths = self._conv.frames(samples), [self.lengths[row] for row in rows]
        scores = sum(each**2 for each in lengths), examples * width**2
        return Batch(inputs, rows, len(rows), sum(lengths), positions=examples * width, scores=scores)

    def _extract(self, waveform: Waveform) -> Arrays:
        if self._features is None:  # the reader has normalised it
            return {"input_values": waveform, "attention_mask": np.ones(len(waveform), np.int32)}
        arrays = self._features(waveform)
        return {name: each for name, each in arrays.items() if not (self._is_fixed and name == "attention_mask")}

    def _draws(self, rows: Sequence[int], sizes: list[int], examples: int, size: int, visit: StepSeed) -> Arrays:
        config, work, arrays = self._config, self._work, {}
        if work.layer_drops:
            arrays["layer_gates"] = visit.step_rng().random(len(work.layer_drops)) >= work.layer_drops
        if not (work.augments and masking.augments(config)):
            return arrays
        frames = work.stages[0].frames
        if config.mask_time_prob > 0:
            rngs = (visit.row_rng(row, TIME_MASK) for row in rows)
            masks = [masking.time_mask(frames(each), config, rng) for each, rng in zip(sizes, rngs, strict=True)]
            arrays["time_mask"] = _stack(masks, examples, frames(size))
        if config.mask_feature_prob > 0:
            masks = [masking.feature_mask(config, visit.row_rng(row, FEATURE_MASK)) for row in rows]
            arrays["feature_mask"] = _stack(masks, examples, config.hidden_size)
        return arrays


def _stack(parts: Sequence[NDArray[Any]], rows: int, width: int) -> NDArray[Any]:
    """`[rows, width, ...]`, with zeros where `parts` have nothing."""
    stacked = np.zeros((rows, width, *parts[0].shape[1:]), parts[0].dtype)
    for row, part in zip(stacked, parts, strict=False):
        row[: len(part)] = part
    return stacked

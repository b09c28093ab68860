"""Turning clips into the inputs of the static Wav2Vec2 forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gaudi_audio.data import masking
from gaudi_audio.data.cache import FeatureCache
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.packing import (
    SLOTS_PER_PASS,
    Arrays,
    ConvStack,
    as_tensors,
    fill_bins,
    pack_frames,
    pack_waveforms,
    pad_rows,
)
from gaudi_core.kernels.grids import GridLayout, cut_grids, narrower_widths
from gaudi_core.kernels.varlen import run_inputs
from gaudi_core.training.task import Batch, Shape, StepSeed

# Each use of a row's randomness has a stream of its own, so that none shifts another.
CROP, TIME_MASK, FEATURE_MASK = range(3)

SCORES_PER_CALL = 8192
"""On a CPU, starting an attention costs about as much as this many scores in each head."""


class PackedInputs:
    """A shape is (tokens, examples, width, slots, *narrower_widths). Slots measure the audio that is not cached."""

    def __init__(
        self,
        clips: Sequence[Clip],
        reader: ClipReader,
        config: Any,
        is_static: Callable[[], bool] = lambda: True,
        on_cpu: bool = False,
        skips_layers: Callable[[], bool] = lambda: False,
        varlen: bool = False,
    ) -> None:
        """`skips_layers` says whether a dropped layer may be left out, or must be computed and gated.

        It and `is_static` are known only once the task is placed.
        """
        self.clips = clips
        self.cache: FeatureCache | None = None
        self._reader = reader
        self._config = config
        self._skips_layers = skips_layers
        self._varlen = varlen
        # A CPU is fastest on small pieces of exact size. An accelerator wants few, large ops.
        self._on_cpu, self._is_static = on_cpu, is_static
        self._conv = ConvStack.of(config)
        self.lengths = [self._conv.frames(reader.samples(clip)) for clip in clips]

    def needs(self, rows: Sequence[int]) -> Shape:
        lengths = [self.lengths[row] for row in rows]
        slots = sum(self._conv.slots(self._reader.samples(self.clips[row])) for row in self._fresh(rows))
        return sum(lengths), len(rows), max(lengths), slots, *narrower_widths(lengths)

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        tokens, examples, width, slots = shape[:4]
        lengths = tuple(self.lengths[row] for row in rows)
        is_free = self._on_cpu and not self._is_static()
        layout = GridLayout(lengths, ((examples, width),) if is_free else cut_grids(examples, width, shape[4:]))
        inputs, (needed, computed) = pack_frames(lengths, tokens, examples, layout), layout.scores
        if is_free:
            if computed - needed >= SCORES_PER_CALL * (len(rows) - 1):
                inputs["apart"], computed = lengths, needed
        elif self._varlen:
            runs, (needed, computed) = run_inputs(lengths, tokens, examples, width)
            inputs |= runs
        if self._on_cpu:
            inputs["is_spectral"] = True
        if slots:
            inputs |= self._waveforms(rows, tokens, slots, visit)
        if visit is not None and masking.augments(self._config):
            inputs |= as_tensors(self._masks(rows, tokens, visit))
        if self.cache is not None:
            inputs["features"] = self._cached_features(self.cache, rows, tokens)
        if visit is not None and self._config.layerdrop > 0:
            gates = masking.layer_gates(self._config, visit.step_rng())
            inputs["layer_gates"] = gates if self._skips_layers() else torch.from_numpy(gates)
        return Batch(inputs, rows, len(rows), sum(lengths), positions=tokens, scores=(needed, computed))

    def _fresh(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if self.cache is None or self.clips[row] not in self.cache]

    def _waveforms(self, rows: Sequence[int], tokens: int, slots: int, visit: StepSeed | None) -> dict[str, Any]:
        """The packed waveforms, and where each token is among the frames of them all."""
        fresh = self._fresh(rows)
        clips = [self._reader.read(self.clips[row], visit.row_rng(row, CROP) if visit else None) for row in fresh]
        sizes = [self._conv.slots(len(clip)) for clip in clips]
        waveforms, start_of, frames_before = [], dict[int, int](), 0
        # On an accelerator, a planned shape has its one waveform even when all of a batch's clips are in the cache.
        for piece in fill_bins(sizes, SLOTS_PER_PASS) if self._on_cpu else [list(range(len(fresh)))]:
            piece_slots = sum(sizes[index] for index in piece) if self._on_cpu else slots
            packed, starts = pack_waveforms([clips[index] for index in piece], piece_slots, self._conv)
            waveforms.append(as_tensors(packed))
            start_of |= {fresh[index]: frames_before + start for index, start in zip(piece, starts, strict=True)}
            frames_before += self._conv.frames_in(piece_slots)
        frames = [np.arange(self.lengths[row]) * (row in start_of) + start_of.get(row, 0) for row in rows]
        arrays = {"token_frame": pad_rows(frames, tokens)}
        if self.cache is not None:
            arrays["token_is_fresh"] = pad_rows([np.full(self.lengths[row], row in start_of) for row in rows], tokens)
        return {"waveforms": waveforms, **as_tensors(arrays)}

    def _cached_features(self, cache: FeatureCache, rows: Sequence[int], tokens: int) -> torch.Tensor:
        blocks = [
            cache.read(self.clips[row])
            if self.clips[row] in cache
            else np.zeros((self.lengths[row], cache.frame_bytes), np.uint8)
            for row in rows
        ]
        return torch.from_numpy(pad_rows(blocks, tokens)).view(cache.dtype)

    def _masks(self, rows: Sequence[int], tokens: int, visit: StepSeed) -> Arrays:
        config, arrays = self._config, {}
        if config.mask_time_prob > 0:
            masks = [masking.time_mask(self.lengths[row], config, visit.row_rng(row, TIME_MASK)) for row in rows]
            arrays["time_mask"] = pad_rows(masks, tokens)
        if config.mask_feature_prob > 0:
            channels = [masking.feature_mask(config, visit.row_rng(row, FEATURE_MASK)) for row in rows]
            masks = [np.tile(mask, (self.lengths[row], 1)) for row, mask in zip(rows, channels, strict=True)]
            arrays["feature_mask"] = pad_rows(masks, tokens)
        return arrays

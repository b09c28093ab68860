"""Turning clips and transcripts into the inputs of the static Whisper forward pass."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaudi_audio.data.batches import FEATURE_MASK, TIME_MASK
from gaudi_audio.data.cache import ClipCache
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.masking import span_mask, time_mask
from gaudi_audio.data.packing import as_tensors, pad_rows
from gaudi_audio.data.recording import Waveform
from gaudi_audio.data.utterances import Utterance
from gaudi_core.common.prefetch import prefetch
from gaudi_core.kernels.grids import GridLayout
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import Inference, read_outputs
from gaudi_core.training.task import Batch, Examples, Shape, StepSeed

_SILENT_FRAMES = 3
"""Of the encoder's, after a clip. The last but one then sees nothing but silence."""


class WhisperAudio:
    """The encoder's inputs. They hold only as much of the padding as it takes to know the rest."""

    def __init__(self, config: Any, extractor: Any) -> None:
        self.config = config
        self._hop, self._window = extractor.hop_length, extractor.n_fft
        self.reader = ClipReader(extractor.sampling_rate, False, 1, 2 * self._hop * config.max_source_positions)

    def frames(self, samples: int) -> int:
        heard = -(-(samples + self._window // 2) // (2 * self._hop))
        return int(min(heard + _SILENT_FRAMES, self.config.max_source_positions))

    def inputs(self, waveforms: Sequence[Waveform], examples: int, frames: int) -> dict[str, Any]:
        """Each clip is followed by silence, and mirrored at both ends for the first and last window."""
        samples = 2 * self._hop * min(frames, self.config.max_source_positions)
        signals = np.zeros((examples, samples), np.float32)
        for signal, waveform in zip(signals, waveforms, strict=False):
            signal[: len(waveform)] = waveform
        before, hops = self._window // 2, -(-self._window // self._hop)
        after = (hops - 1) * self._hop - before
        return as_tensors({"signals": np.pad(signals, ((0, 0), (before, after)), "reflect")})

    def masks(self, clips: dict[int, Clip], examples: int, frames: int, visit: StepSeed) -> dict[str, Any]:
        """SpecAugment, for clips by their rows. Time is masked within the clip alone."""
        config = self.config
        time = np.zeros((examples, 2 * min(frames, config.max_source_positions)), bool)
        bins = np.zeros((examples, config.num_mel_bins), bool)
        for slot, (row, clip) in enumerate(clips.items()):
            if config.mask_time_prob > 0:
                length = -(-clip.samples // self._hop)
                time[slot, :length] = time_mask(length, config, visit.row_rng(row, TIME_MASK))
            if config.mask_feature_prob > 0:
                spans = config.mask_feature_prob, config.mask_feature_length, config.mask_feature_min_masks
                bins[slot] = span_mask(config.num_mel_bins, *spans, visit.row_rng(row, FEATURE_MASK))
        return as_tensors({"time_mask": time, "bin_mask": bins})


class StateCache(ClipCache):
    """Of Whisper's encoder."""

    def __init__(self, clips: Sequence[Clip], audio: WhisperAudio, batch_size: int, runtime: Runtime) -> None:
        self._audio = audio
        # A CPU is fastest on what its cache holds.
        self._batch_size = 1 if runtime.device.type == "cpu" else batch_size
        super().__init__(clips, audio.reader, audio.config.d_model, runtime)

    def _frames(self, clip: Clip) -> int:
        return int(self._audio.config.max_source_positions)

    def _encode(self, encode: Inference, threads: int) -> Iterator[tuple[Clip, Tensor]]:
        clips, size, is_static = self._clips, self._batch_size, self._runtime.max_shapes is not None

        def collate(rows: range) -> Batch:
            longest = max(clip.samples for clip in (clips if is_static else clips[rows.start : rows.stop]))
            waveforms = [self._reader.read(clips[row]) for row in rows]
            inputs = self._audio.inputs(waveforms, size if is_static else len(rows), self._audio.frames(longest))
            return Batch(inputs, rows, count=0, tokens=0, positions=0)

        groups = [range(len(clips))[start : start + size] for start in range(0, len(clips), size)]
        for batch, outputs in read_outputs(prefetch(collate, groups, threads), encode):
            yield from zip((clips[row] for row in batch.rows), outputs["states"], strict=False)


class Transcripts(Examples):
    """A shape is (tokens, examples, the longest transcript, the encoder's frames that are computed from audio)."""

    cheap_sizes = (2, 3)

    def __init__(self, utterances: Sequence[Utterance], audio: WhisperAudio) -> None:
        """Each target holds the prompt, the text and the end."""
        self.utterances = utterances
        self.cache: StateCache | None = None
        self._audio = audio
        self.lengths = np.array([len(each.target) - 1 for each in utterances], np.int64)
        content = b"".join(each.clip.digest + repr(each.target).encode() for each in utterances)
        self.fingerprint = hashlib.sha256(content).hexdigest()
        self.rows = [each.clip.row for each in utterances]

    def needs(self, rows: Sequence[int]) -> Shape:
        lengths, samples = self.lengths[list(rows)], max(self.utterances[row].clip.samples for row in rows)
        return int(lengths.sum()), len(rows), int(lengths.max()), 0 if self.cache else self._audio.frames(samples)

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        tokens, examples, width, frames = shape
        rows = sorted(rows, key=lambda row: -self.lengths[row])  # the order of a grid's rows
        targets = [np.array(self.utterances[row].target) for row in rows]
        lengths = self.lengths[rows].tolist()
        layout, count, config = GridLayout(lengths, ((examples, width),)), sum(lengths), self._audio.config
        inputs = layout.inputs(np.arange(count), tokens) | as_tensors(
            {
                "ids": pad_rows([each[:-1] for each in targets], tokens),
                "targets": pad_rows([each[1:] for each in targets], tokens),
                "positions": pad_rows([np.arange(length) for length in lengths], tokens),
                "is_scored": np.arange(tokens) < count,
            }
        )
        clips = {row: self.utterances[row].clip for row in rows}
        if self.cache:
            states = pad_rows([self.cache.read(clip)[None] for clip in clips.values()], examples)
            inputs["states"] = torch.from_numpy(states).view(self.cache.dtype)
        else:
            inputs |= self._audio.inputs([self._audio.reader.read(clip) for clip in clips.values()], examples, frames)
        if visit is not None:
            if config.apply_spec_augment:
                inputs |= self._audio.masks(clips, examples, frames, visit)
            rng = visit.step_rng()
            for stack in ("encoder", "decoder"):
                if rate := getattr(config, f"{stack}_layerdrop"):
                    inputs[f"{stack}_gates"] = torch.from_numpy(rng.random(getattr(config, f"{stack}_layers")) >= rate)
        return Batch(inputs, rows, count, count, positions=tokens, scores=layout.scores)

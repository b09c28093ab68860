"""CTC speech recognition as the trainer sees it."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2BertProcessor, Wav2Vec2Processor

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import ClipReader
from gaudi_audio.data.frames import output_frames
from gaudi_audio.data.scoring import (
    BUILT_IN,
    LoadedMetric,
    Transcript,
    score_transcripts,
    write_predictions,
)
from gaudi_audio.data.utterances import Utterance
from gaudi_audio.data.vocabulary import Vocabulary, keep_delimiter
from gaudi_audio.kernels.ctc import choose_ctc, takes_device_lengths
from gaudi_audio.models.heads import Recognizer, StaticFrameLogits
from gaudi_audio.models.languages import save_adapter
from gaudi_audio.models.task import AudioExamples, AudioTask
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Shape, StepSeed


class TranscribedClips(AudioExamples):
    """A shape is that of the audio, with the width of the targets before any `narrower_widths`."""

    def __init__(self, task: "Recognition", utterances: Sequence[Utterance]) -> None:
        self.utterances = utterances
        super().__init__(task.audio_inputs([each.clip for each in utterances]), [each.target for each in utterances])
        self._targets_at = 4 if isinstance(self.audio, PackedInputs) else 3
        self.cheap_sizes = [self._targets_at]
        frames_of = output_frames(task.model, task.extractor).frames
        self.frames = [frames_of(each.clip.samples) for each in utterances]
        self._per_character = task.model.config.ctc_loss_reduction == "mean"
        self._as_lengths: Any = (
            partial(torch.tensor, dtype=torch.int64) if takes_device_lengths(task.runtime) else tuple
        )

    def needs(self, rows: Sequence[int]) -> Shape:
        audio, at = self.audio.needs(rows), self._targets_at
        return *audio[:at], max(1, *(len(self.utterances[row].target) for row in rows)), *audio[at:]

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        at, examples = self._targets_at, shape[1]
        batch = self.audio.collate(rows, shape[:at] + shape[at + 1 :], visit)
        # A spare example has one frame, an empty target and no weight.
        targets, weights = np.zeros((examples, shape[at]), np.int64), np.zeros(examples, np.float32)
        frames, lengths = [1] * examples, [0] * examples
        for slot, row in enumerate(rows):
            target = self.utterances[row].target
            targets[slot, : len(target)] = target
            frames[slot], lengths[slot] = self.frames[row], len(target)
            weights[slot] = 1 / max(len(target), 1) if self._per_character else 1
        batch.inputs.update(targets=torch.from_numpy(targets), weights=torch.from_numpy(weights))
        batch.inputs.update(frames=self._as_lengths(frames), target_lengths=self._as_lengths(lengths))
        return batch


class Recognition(AudioTask):
    """The speech recognition task."""

    eval_data: TranscribedClips | None = None
    settings_if_unsaid: Mapping[str, Any] = {"--target_language": None}

    def __init__(
        self,
        model: Any,
        extractor: Any,
        vocabulary: Vocabulary,
        reader: ClipReader,
        runtime: Runtime,
        recompute: bool = False,
        other_metrics: Sequence[LoadedMetric] = (),
        language: str | None = None,
    ) -> None:
        super().__init__(model, extractor, reader, runtime, StaticFrameLogits, recompute)
        self.module = Recognizer(self.logits, choose_ctc(runtime), model.config)
        self.metric_names = [*BUILT_IN, *(name for metric in other_metrics for name in metric.names)]
        self._vocabulary = vocabulary
        self._other_metrics = other_metrics
        self._language = language

    def sharded_blocks(self) -> Sequence[nn.Module]:
        # A language's run saves its frozen weights too, and ZeRO-3 gathers only the trained ones for that.
        return () if self._language else super().sharded_blocks()

    def preview(self, data: TranscribedClips) -> Sequence[tuple[str, str]]:
        tokenizer, first = self._vocabulary.tokenizer, data.utterances[0]
        ids = tokenizer.get_vocab()
        return [
            ("Labels", " ".join(sorted(ids, key=ids.get))),
            ("Example", f"{first.clip.row.file}: {data.describe(0)}"),
            ("Its labels", " ".join(tokenizer.convert_ids_to_tokens(list(first.target)))),
        ]

    def settings(self) -> dict[str, Any]:
        return {"--target_language": self._language}

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        assert self.eval_data is not None
        transcripts = []
        for row, ids in zip(batch.rows, outputs["ids"].tolist(), strict=False):
            utterance = self.eval_data.utterances[row]
            reference = self._vocabulary.decode(utterance.target, merge_repeats=False)
            prediction = self._vocabulary.decode(ids[: self.eval_data.frames[row]])
            transcripts.append(Transcript.score(utterance.clip.row.file, reference, prediction))
        return {"transcripts": transcripts}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return score_transcripts(totals["transcripts"], self._other_metrics)

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:
        write_predictions(folder, totals["transcripts"])

    def save(self, folder: Path) -> None:
        super().save(folder)
        kind = Wav2Vec2BertProcessor if isinstance(self.extractor, SeamlessM4TFeatureExtractor) else Wav2Vec2Processor
        kind(feature_extractor=self.extractor, tokenizer=self._vocabulary.tokenizer).save_pretrained(folder)
        keep_delimiter(folder)
        if self._language:
            save_adapter(self.model, self._language, folder)

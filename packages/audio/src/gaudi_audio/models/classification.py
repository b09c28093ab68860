"""Audio classification as the trainer sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.models.heads import StaticLogits
from gaudi_audio.models.stock import PaddedInputs
from gaudi_audio.models.task import AudioExamples, AudioTask
from gaudi_core.recipes.classification import ClassificationTask, Classifier, label_ids, pad_labels
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Shape, StepSeed


class LabelledClips(AudioExamples):
    def __init__(self, audio: PackedInputs | PaddedInputs, labels: list[int]) -> None:
        super().__init__(audio, labels)
        self._labels = np.array(labels, np.int64)

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.audio.needs(rows)

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        batch = self.audio.collate(rows, shape, visit)
        batch.inputs["labels"] = pad_labels(self._labels[list(rows)], shape[1])
        return batch


class Classification(AudioTask, ClassificationTask):
    """The audio classification task."""

    def __init__(
        self, model: Any, extractor: Any, reader: ClipReader, runtime: Runtime, recompute: bool = False
    ) -> None:
        super().__init__(model, extractor, reader, runtime, StaticLogits, recompute)
        self.module = Classifier(self.logits)

    def examples(self, clips: Sequence[Clip]) -> LabelledClips:
        return LabelledClips(self.audio_inputs(clips), label_ids(self.model.config, [clip.row for clip in clips]))

"""Audio classification as the trainer sees it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.models.heads import StaticLogits
from gaudi_audio.models.stock import PaddedInputs
from gaudi_audio.models.task import AudioExamples, AudioTask
from gaudi_core.recipes.classification import ClassificationTask, Classifier, label_inputs, label_targets
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Shape, StepSeed


class LabelledClips(AudioExamples):
    def __init__(self, audio: PackedInputs | PaddedInputs, labels: list[int] | NDArray[Any]) -> None:
        self._labels = np.asarray(labels)
        are_ids = self._labels.ndim == 1
        super().__init__(audio, self._labels.tolist() if are_ids else hashlib.sha256(self._labels.tobytes()).digest())

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.audio.needs(rows)

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        batch = self.audio.collate(rows, shape, visit)
        batch.inputs.update(label_inputs(self._labels[list(rows)], shape[1]))
        return batch


class Classification(AudioTask, ClassificationTask):
    """The audio classification task."""

    def __init__(
        self, model: Any, extractor: Any, reader: ClipReader, runtime: Runtime, recompute: bool = False
    ) -> None:
        super().__init__(model, extractor, reader, runtime, StaticLogits, recompute)
        self.module = Classifier(self.logits, model.config)

    def examples(self, clips: Sequence[Clip]) -> LabelledClips:
        return LabelledClips(self.audio_inputs(clips), label_targets(self.model.config, [clip.row for clip in clips]))

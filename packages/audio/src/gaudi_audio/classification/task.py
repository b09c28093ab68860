"""Audio classification as the trainer sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaudi_audio.batches import PackedInputs
from gaudi_audio.classification.heads import NO_LABEL, Classifier, StaticLogits
from gaudi_audio.clips import Clip, ClipReader
from gaudi_audio.stock import PaddedInputs
from gaudi_audio.task import AudioExamples, AudioTask
from gaudi_core.runtime.base import Runtime
from gaudi_core.task import Batch, Shape, Visit


def label_names(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


class LabelledClips(AudioExamples):
    def __init__(self, audio: PackedInputs | PaddedInputs, labels: list[int]) -> None:
        super().__init__(audio, labels)
        self._labels = np.array(labels, np.int64)

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.audio.needs(rows)

    def collate(self, rows: Sequence[int], shape: Shape, visit: Visit | None) -> Batch:
        inputs, positions = self.audio.collate(rows, shape, visit)
        labels = np.pad(self._labels[list(rows)], (0, shape[1] - len(rows)), constant_values=NO_LABEL)
        inputs["labels"] = torch.from_numpy(labels)
        return Batch(inputs, rows, count=len(rows), tokens=self.tokens(rows), positions=positions)


class Classification(AudioTask):
    metric_names = ("accuracy",)

    def __init__(
        self, model: Any, extractor: Any, reader: ClipReader, runtime: Runtime, recompute: bool = False
    ) -> None:
        super().__init__(model, extractor, reader, runtime, StaticLogits, recompute)
        self.module = Classifier(self.logits)

    def examples(self, clips: Sequence[Clip]) -> LabelledClips:
        """A clip with no label is not scored."""
        index_of = {name: index for index, name in enumerate(label_names(self.model.config))}
        return LabelledClips(self.audio_inputs(clips), [index_of.get(clip.row.target, NO_LABEL) for clip in clips])

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        correct = outputs["logits"].argmax(dim=-1) == batch.inputs["labels"]
        return {"correct": int(correct.sum()), "clips": batch.count}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": totals["correct"] / totals["clips"]}

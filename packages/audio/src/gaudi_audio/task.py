"""Audio classification as the trainer sees it."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaudi_audio.batches import PackedInputs
from gaudi_audio.cache import FeatureCache
from gaudi_audio.clips import Clip, ClipReader
from gaudi_audio.heads import NO_LABEL, Classifier, StaticLogits
from gaudi_audio.kernels import choose_attention
from gaudi_audio.loading import label_names
from gaudi_audio.packing import ConvStack
from gaudi_audio.selfcheck import check_static_forward
from gaudi_audio.stock import PaddedInputs, StockLogits, fit_minimum_masks, frames_of
from gaudi_core.arguments import TrainingArguments
from gaudi_core.output import SCRATCH_NAME
from gaudi_core.pretrained import enable_recompute
from gaudi_core.runtime.base import Runtime
from gaudi_core.selfcheck import accept
from gaudi_core.task import Batch, Examples, Shape, Task, Visit


def make_reader(config: Any, extractor: Any, max_seconds: float) -> ClipReader:
    rate = extractor.sampling_rate
    # A spectrogram model's do_normalize refers to its spectrogram.
    normalizes = hasattr(config, "conv_kernel") and extractor.do_normalize
    return ClipReader(rate, normalizes, frames_of(config).samples(1), round(rate * max_seconds))


class LabelledClips(Examples):
    def __init__(self, audio: PackedInputs | PaddedInputs, labels: Sequence[int]) -> None:
        self.audio = audio
        self.labels = np.array(labels, np.int64)
        self.lengths = np.array(audio.lengths, np.int64)
        content = b"".join(clip.digest for clip in audio.clips) + self.labels.tobytes() + self.lengths.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.audio.needs(rows)

    def collate(self, rows: Sequence[int], shape: Shape, visit: Visit | None) -> Batch:
        inputs, positions = self.audio.collate(rows, shape, visit)
        labels = np.pad(self.labels[list(rows)], (0, shape[1] - len(rows)), constant_values=NO_LABEL)
        inputs["labels"] = torch.from_numpy(labels)
        return Batch(inputs, rows, count=len(rows), tokens=int(self.lengths[list(rows)].sum()), positions=positions)


class Classification(Task):
    metric_names = ("accuracy",)
    train_data: LabelledClips | None = None
    eval_data: LabelledClips | None = None

    def __init__(
        self, model: Any, extractor: Any, reader: ClipReader, runtime: Runtime, recompute: bool = False
    ) -> None:
        self.model = model
        self._extractor = extractor
        self._reader = reader
        self._runtime = runtime
        self._static = self._static_logits(recompute)
        self._cache_args: TrainingArguments | None = None
        if self._static is not None:
            self.blocks = list(self._static.backbone.blocks)
        elif recompute:
            enable_recompute(model)
        self.module = Classifier(self._static or StockLogits(model))
        runtime.kernels["forward"] = "stock" if self._static is None else "static Wav2Vec2"
        per_frame = [weight for name, weight in model.named_parameters() if ".feature_extractor." not in name]
        self.flops_per_token = 6.0 * sum(weight.numel() for weight in per_frame)

    def _static_logits(self, recompute: bool) -> StaticLogits | None:
        kind = type(self.model)
        if kind.__name__ == "Wav2Vec2ForSequenceClassification" and kind.__module__.startswith("transformers."):
            mismatch = check_static_forward(self.model.config)
        else:
            mismatch = f"{kind.__name__} has none"
        if not accept(self._runtime, "a static forward pass", mismatch, fallback="the stock model on padded batches"):
            return None
        return StaticLogits(self.model, choose_attention(self._runtime), self._runtime.dtype, recompute)

    def examples(self, clips: Sequence[Clip]) -> LabelledClips:
        """A clip with no label is not scored."""
        config, static = self.model.config, self._runtime.max_shapes is not None
        index_of = {name: index for index, name in enumerate(label_names(config))}
        labels = [index_of.get(clip.row.target, NO_LABEL) for clip in clips]
        if self._static is None:
            return LabelledClips(PaddedInputs(clips, self._reader, config, self._extractor, static), labels)
        return LabelledClips(PackedInputs(clips, self._reader, config, static), labels)

    def train_on(self, clips: Sequence[Clip], cache_args: TrainingArguments | None) -> None:
        """With `cache_args`, the frozen encoder's output is cached in that run's output folder."""
        self.train_data = self.examples(clips)
        self._cache_args = cache_args
        if self._static is None:
            fit_minimum_masks(self.model.config, int(self.train_data.lengths.min()))

    def prepare(self, epochs: float, evaluations: int) -> None:
        args, config, runtime = self._cache_args, self.model.config, self._runtime
        if args is None or self._static is None:
            return
        visits = ((self.train_data, epochs), (self.eval_data, evaluations + args.do_eval))
        revisited = [
            data.audio for data, count in visits if data and count > 1 and isinstance(data.audio, PackedInputs)
        ]
        clips = [clip for audio in revisited for clip in audio.clips if not self._reader.is_cropped(clip)]
        if not clips:
            return
        cache = FeatureCache(clips, self._reader, ConvStack.of(config), config.conv_dim[-1], runtime.dtype)
        folder, encoder = Path(args.output_dir, SCRATCH_NAME, "features"), self._static.backbone.encoder
        if cache.open(folder, encoder, runtime, args.dataloader_num_workers, args.disable_tqdm):
            runtime.kernels["encoder"] = "cached"
            for audio in revisited:
                audio.cache = cache

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        correct = outputs["logits"].argmax(dim=-1) == batch.inputs["labels"]
        return {"correct": int(correct.sum()), "clips": batch.count}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": totals["correct"] / totals["clips"]}

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._extractor.save_pretrained(folder)

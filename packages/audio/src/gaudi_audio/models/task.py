"""What the audio tasks share: the choice of forward pass, the inputs that it takes, and the encoder cache."""

import hashlib
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gaudi_audio.arguments import RecipeArguments, RegularizationArguments
from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.cache import FeatureCache
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.frames import least_samples, takes_waveforms
from gaudi_audio.data.masking import augments
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.data.padded import PaddedInputs
from gaudi_audio.models.fitting import descends_from_wav2vec2
from gaudi_audio.models.flops import audio_flops
from gaudi_audio.models.loading import has_setting
from gaudi_audio.models.selfcheck import check_fitted_forward, check_static_forward
from gaudi_audio.models.stock import StockLogits, fit_minimum_masks
from gaudi_audio.models.usage import audio_usage
from gaudi_audio.models.wav2vec2 import StaticHead, biases_attention
from gaudi_core.common.console import notice
from gaudi_core.data.rows import Row
from gaudi_core.kernels.attention import Attention, choose_attention, demanding_flag, plain_attention
from gaudi_core.kernels.stock import StockPass
from gaudi_core.kernels.varlen import choose_varlen
from gaudi_core.recipes.classification import ClassificationTask
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept
from gaudi_core.storage.output import SCRATCH_NAME
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Examples, Task


def make_reader(config: Any, extractor: Any, max_seconds: float | None = None) -> ClipReader:
    """With `max_seconds`, longer clips are cropped."""
    rate = extractor.sampling_rate
    # A spectrogram model's do_normalize refers to its spectrogram.
    normalizes = takes_waveforms(config) and extractor.do_normalize
    max_samples = 2**62 if max_seconds is None else round(rate * max_seconds)
    return ClipReader(rate, normalizes, least_samples(config, extractor), max_samples)


class AudioExamples(Examples):
    """What both tasks' examples share: the audio, its lengths and a fingerprint."""

    shape_form = "{0:,} frames in up to {1:,} clips"

    def __init__(self, audio: PackedInputs | PaddedInputs, targets: object) -> None:
        self.audio = audio
        self.lengths = np.array(audio.lengths, np.int64)
        content = b"".join(clip.digest for clip in audio.clips) + repr(targets).encode() + self.lengths.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()

    @property
    def rows(self) -> list[Row]:
        return [clip.row for clip in self.audio.clips]

    def describe(self, index: int) -> str:
        return f"{self.audio.clips[index].samples:,} samples, which make {self.lengths[index]:,} frames"


class AudioTask(Task):
    """What both tasks share: the choice of forward pass, the encoder's cache, and saving."""

    train_data: AudioExamples | None = None
    eval_data: AudioExamples | None = None

    def __init__(
        self, model: Any, extractor: Any, reader: ClipReader, runtime: Runtime, head: type[StaticHead], recompute: bool
    ) -> None:
        self.model = model
        self.extractor = extractor
        self.reader = reader
        self.runtime = runtime
        self._runs_every_layer = choose_strategy(runtime).needs_every_gradient
        self._cache_args: RecipeArguments | None = None
        self._static: StaticHead | None = None
        self._stock: StockLogits | None = None
        fallback = "the stock model on padded batches"
        if head.suits(model) and accept(
            runtime, "a static forward pass", check_static_forward(model.config, head, model), fallback=fallback
        ):
            self.logits: nn.Module = self._build_static(head, recompute)
        else:
            self.logits = self._build_stock(recompute)

    def _build_static(self, head: type[StaticHead], recompute: bool) -> StaticHead:
        model, runtime = self.model, self.runtime
        if biases_attention(model):
            attention: Attention = plain_attention
            runtime.record.kernels["attention"], self._varlen = "plain attention", False
            if (flag := demanding_flag(runtime)) and runtime.args.attn_implementation != "eager":
                notice(f"{flag} has no effect on this model, whose attention has a bias that needs a gradient.")
        else:
            attention = choose_attention(runtime)
            self._varlen = choose_varlen(runtime, model.config.hidden_size // model.config.num_attention_heads)
        self._static = head(model, attention, runtime.dtype, recompute)
        self.blocks, self.gains_from_compiling = list(self._static.backbone.blocks), True
        runtime.record.kernels["forward"] = f"static {type(model.base_model).__name__.removesuffix('Model')}"
        return self._static

    def _build_stock(self, recompute: bool) -> StockLogits:
        model, runtime = self.model, self.runtime
        is_checked = descends_from_wav2vec2(model)  # in any other, only LayerDrop changes
        mismatch = check_fitted_forward(type(model), model.config, self.extractor, model) if is_checked else None
        wanted, fallback = "a pass that ignores padding and never waits", "the stock model as it is"
        self._is_fitted = accept(runtime, wanted, mismatch, fallback=fallback)
        self._stock = StockLogits(model, partial(StockPass, runtime=runtime, recompute=recompute), self._is_fitted)
        self.blocks = self._stock.network.blocks
        return self._stock

    def sharded_blocks(self) -> Sequence[nn.Module]:
        return self.blocks if self._static else ()  # a stock model need not call each of its own once

    def audio_inputs(self, clips: Sequence[Clip]) -> PackedInputs | PaddedInputs:
        if self._stock is not None:
            return PaddedInputs(clips, self.reader, self.model.config, self.extractor, self._stock.work)
        runtime, config = self.runtime, self.model.config
        on_cpu = runtime.device.type == "cpu" and not runtime.compiles_all
        return PackedInputs(clips, self.reader, config, self._is_static, on_cpu, self._skips_layers, self._varlen)

    def _is_static(self) -> bool:
        return self.runtime.max_shapes is not None

    def _skips_layers(self) -> bool:
        # Each set of dropped layers would give the sum over the layers another graph.
        sums_layers = self._is_static() and self.model.config.use_weighted_layer_sum
        return self.runtime.launches_blocks_apart and not (self._runs_every_layer or sums_layers)

    def train_on(self, data: AudioExamples, args: RecipeArguments, freeze_encoder: bool) -> None:
        self.train_data = data
        if freeze_encoder and hasattr(self.model, "freeze_feature_encoder"):
            self.model.freeze_feature_encoder()
            self._cache_args = args if args.encoder_cache else None
        self.flops_per_token, self.flops_per_score = audio_flops(self.model, 1)
        self._announce_idle_flags(args)
        if self._stock is not None and not self._is_fitted:
            fit_minimum_masks(self.model.config, int(data.lengths.min()))
            if self._runs_every_layer and vars(self.model.config).get("layerdrop"):
                self.runtime.record.fall_back(
                    "LayerDrop", "every layer", "in the stock model it would make sharded ranks hang"
                )
                for owner in (self.model.config, *self.model.modules()):  # some modules keep a copy
                    if "layerdrop" in vars(owner):
                        owner.layerdrop = 0.0

    def _announce_idle_flags(self, args: RecipeArguments) -> None:
        model, config = self.model, self.model.config
        settings = {entry.name for entry in fields(RegularizationArguments)} | {"final_dropout"}
        idle = {name for name in settings if not has_setting(config, name)}
        if not (descends_from_wav2vec2(model) and augments(config)):
            idle |= {name for name in settings if name.startswith("mask_")}
        if self._stock is not None and self._stock.work.layer_drops:
            idle.discard("layerdrop")
            if getattr(config, "add_adapter", False):
                notice("LayerDrop spares the adapter's layers, since each of them changes the number of frames.")
        if not hasattr(model, "freeze_feature_encoder"):
            idle.add("freeze_feature_encoder")
        if typed := [f"--{name}" for name in sorted(idle & args.given_names()) if getattr(args, name)]:
            notice(f"No effect on this {config.model_type} model, or turned off by its config: {', '.join(typed)}.")

    def prepare(self, epochs: float, evaluations: int) -> None:
        args, config, runtime = self._cache_args, self.model.config, self.runtime
        if args is None or self._static is None:
            return
        visits = ((self.train_data, epochs), (self.eval_data, evaluations + args.do_eval))
        revisited = [
            data.audio for data, count in visits if data and count > 1 and isinstance(data.audio, PackedInputs)
        ]
        clips = [clip for audio in revisited for clip in audio.clips if not self.reader.is_cropped(clip)]
        if not clips:
            return
        cache = FeatureCache(clips, self.reader, ConvStack.of(config), config.conv_dim[-1], runtime)
        folder, encoder = Path(args.output_dir, SCRATCH_NAME, "features"), self._static.backbone.encoder
        if cache.open(folder, encoder, args.max_encoder_cache_gb, args.dataloader_num_workers, args.disable_tqdm):
            runtime.record.kernels["encoder"] = "cached"
            if self.train_data and self.train_data.audio in revisited:
                self.flops_per_token = audio_flops(self.model, epochs)[0]
            for audio in revisited:
                audio.cache = cache

    def usage(self) -> str:
        return audio_usage(self.model, classifies=isinstance(self, ClassificationTask))

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.extractor.save_pretrained(folder)

"""What the audio tasks share: the choice of forward pass, the inputs that it takes, and the encoder cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from gaudi_audio.arguments import RecipeArguments
from gaudi_audio.data.batches import PackedInputs
from gaudi_audio.data.cache import FeatureCache
from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.models.selfcheck import check_static_forward
from gaudi_audio.models.stock import PaddedInputs, StockLogits, fit_minimum_masks, frames_of
from gaudi_audio.models.wav2vec2 import StaticHead
from gaudi_core.kernels.attention import choose_attention
from gaudi_core.kernels.recompute import enable_recompute
from gaudi_core.kernels.stock import listed_blocks, prepare_stock
from gaudi_core.kernels.varlen import choose_varlen
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept
from gaudi_core.storage.output import SCRATCH_NAME
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Examples, Task


def make_reader(config: Any, extractor: Any, max_seconds: float | None = None) -> ClipReader:
    """With `max_seconds`, longer clips are cropped."""
    rate = extractor.sampling_rate
    # A spectrogram model's do_normalize refers to its spectrogram.
    normalizes = hasattr(config, "conv_kernel") and extractor.do_normalize
    max_samples = 2**62 if max_seconds is None else round(rate * max_seconds)
    return ClipReader(rate, normalizes, frames_of(config).samples(1), max_samples)


class AudioExamples(Examples):
    """What both tasks' examples share: the audio, its lengths and a fingerprint."""

    def __init__(self, audio: PackedInputs | PaddedInputs, targets: object) -> None:
        self.audio = audio
        self.lengths = np.array(audio.lengths, np.int64)
        content = b"".join(clip.digest for clip in audio.clips) + repr(targets).encode() + self.lengths.tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()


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
        mismatch = head.obstacle(model) or check_static_forward(model.config, head)
        if accept(runtime, "a static forward pass", mismatch, fallback="the stock model on padded batches"):
            self._static = head(model, choose_attention(runtime), runtime.dtype, recompute)
            self._varlen = choose_varlen(runtime, model.config.hidden_size // model.config.num_attention_heads)
            self.blocks = list(self._static.backbone.blocks)
        else:
            prepare_stock(model, runtime)
            self.blocks = list(listed_blocks(model))
            if recompute:
                enable_recompute(model)
        self.logits: nn.Module = self._static or StockLogits(model)
        runtime.record.kernels["forward"] = "stock" if self._static is None else "static Wav2Vec2"
        per_frame = [weight for name, weight in model.named_parameters() if ".feature_extractor." not in name]
        self.flops_per_token = 6.0 * sum(weight.numel() for weight in per_frame)

    def sharded_blocks(self) -> Sequence[nn.Module]:
        return self.blocks if self._static else ()  # the stock model may run clip by clip, and skip a layer

    def audio_inputs(self, clips: Sequence[Clip]) -> PackedInputs | PaddedInputs:
        static = self.runtime.max_shapes is not None
        if self._static is None:
            return PaddedInputs(clips, self.reader, self.model.config, self.extractor, static)
        on_cpu = self.runtime.device.type == "cpu"
        return PackedInputs(clips, self.reader, self.model.config, static, on_cpu, self._skips_layers, self._varlen)

    def _skips_layers(self) -> bool:
        # Each set of dropped layers would give the sum over the layers another graph.
        sums_layers = self.runtime.max_shapes is not None and self.model.config.use_weighted_layer_sum
        return self.runtime.launches_blocks_apart and not (self._runs_every_layer or sums_layers)

    def train_on(self, data: AudioExamples, args: RecipeArguments, freeze_encoder: bool) -> None:
        self.train_data = data
        if freeze_encoder and hasattr(self.model, "freeze_feature_encoder"):
            self.model.freeze_feature_encoder()
            self._cache_args = args if args.encoder_cache else None
        if self._static is None:
            fit_minimum_masks(self.model.config, int(data.lengths.min()))
            if self._runs_every_layer and vars(self.model.config).get("layerdrop"):
                self.runtime.record.fall_back(
                    "LayerDrop", "every layer", "in the stock model it would make sharded ranks hang"
                )
                for owner in (self.model.config, *self.model.modules()):  # some modules keep a copy
                    if "layerdrop" in vars(owner):
                        owner.layerdrop = 0.0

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
            for audio in revisited:
                audio.cache = cache

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.extractor.save_pretrained(folder)

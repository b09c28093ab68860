"""Image classification as the trainer sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.kernels.attention import choose_attention, demanding_flag, plain_attention
from gaudi_core.kernels.stock import StockPass, batch_norms
from gaudi_core.recipes.classification import ClassificationTask, Classifier
from gaudi_core.recipes.usage import classifier_usage
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept
from gaudi_vision.arguments import AugmentationArguments
from gaudi_vision.data.framing import Framing, Normalize
from gaudi_vision.data.images import LabelledImages, Picture
from gaudi_vision.models.layers import Kernels, StaticClassifier
from gaudi_vision.models.resolution import find_refusal, unfit_images
from gaudi_vision.models.selfcheck import check_static_forward
from gaudi_vision.models.swin import StaticSwin
from gaudi_vision.models.vit import RELATIVES

STATIC_KINDS: dict[Any, type[StaticClassifier]] = {kind.stock_class: kind for kind in (*RELATIVES, StaticSwin)}
_SHAPES_WITH_BATCH_NORM = 3  # a full batch, a short one, and evaluation's


class _Logits(nn.Module):
    def __init__(self, framing: Framing, network: nn.Module) -> None:
        super().__init__()
        self.normalize = Normalize(framing)
        self.network = network
        self._is_stock = isinstance(network, StockPass)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        pixels = self.normalize(inputs["pixels"])
        # Stock code takes views that hold only for the layout that a processor gives.
        logits: Tensor = self.network(pixels.contiguous()).logits if self._is_stock else self.network(pixels)
        return logits


class ImageClassification(ClassificationTask):
    def __init__(
        self,
        model: Any,
        framing: Framing,
        runtime: Runtime,
        recompute: bool = False,
        augmentation: AugmentationArguments | None = None,
    ) -> None:
        self.model = model
        self._framing = framing
        self._runtime = runtime
        self._augmentation = augmentation or AugmentationArguments(augmentation="none")
        self.settings_if_unsaid = {**self.settings_if_unsaid, **_settings(AugmentationArguments(), None)}
        network = _choose_network(model, framing.size, runtime, recompute)
        self.blocks, self.flops_per_token = list(network.blocks), getattr(network, "flops", 0.0)
        self.module = Classifier(_Logits(framing, network), model.config)
        self._is_stock = isinstance(network, StockPass)
        self.gains_from_compiling = not self._is_stock

    def sharded_blocks(self) -> Sequence[nn.Module]:
        return () if self._is_stock else self.blocks  # a stock model need not call each of its own once

    def examples(self, pictures: Sequence[Picture], batch_size: int, trains: bool = False) -> LabelledImages:
        config, runtime, has_norm = self.model.config, self._runtime, trains and bool(batch_norms(self.model))
        if has_norm and runtime.max_shapes is not None and runtime.max_shapes < _SHAPES_WITH_BATCH_NORM:
            notice("With a batch norm, a short last batch has a shape of its own, also beyond --max_shapes.")
        return LabelledImages(pictures, config, self._framing, batch_size, self._augmentation, runtime, has_norm)

    def settings(self) -> dict[str, Any]:
        return super().settings() | _settings(self._augmentation, self._framing.side)

    def usage(self) -> str:
        return classifier_usage(self.model, "gaudi-vision", "image-classification", "", "", '"photo.jpg"')

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._framing.processor.save_pretrained(folder)


def _settings(augmentation: AugmentationArguments, side: int | None) -> dict[str, Any]:
    names = [each.name for each in fields(AugmentationArguments)]
    return {f"--{name}": getattr(augmentation, name) for name in names} | {"--image_size": side}


def _choose_network(
    model: Any, size: tuple[int, int], runtime: Runtime, recompute: bool
) -> StaticClassifier | StockPass:
    if kind := STATIC_KINDS.get(type(model)):
        mismatch = check_static_forward(model.config, size, kind, model)
        if accept(runtime, "a static forward pass", mismatch, fallback="the stock model"):
            network = kind(model, size, _choose_kernels(kind, runtime), recompute)
            runtime.record.kernels["forward"] = kind.name
            return network
    if refusal := find_refusal(model, size):
        raise unfit_images(size, refusal)
    return StockPass(model, runtime, recompute)


def _choose_kernels(kind: type[StaticClassifier], runtime: Runtime) -> Kernels:
    if kind.fuses_attention:
        return Kernels(choose_attention(runtime), runtime.dtype, runtime.linear_dtype())
    if (flag := demanding_flag(runtime)) and runtime.args.attn_implementation != "eager":
        notice(f"{flag} has no effect on Swin, whose learnt position bias needs plain attention.")
    runtime.record.kernels["attention"] = "plain attention"
    return Kernels(plain_attention, runtime.dtype, runtime.linear_dtype())

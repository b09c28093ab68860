"""Image classification as the trainer sees it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.kernels.attention import choose_attention, demanding_flag, plain_attention
from gaudi_core.kernels.stock import StockPass
from gaudi_core.recipes.classification import ClassificationTask, Classifier, label_ids
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept
from gaudi_vision.data.framing import Framing, Normalize
from gaudi_vision.data.images import LabelledImages, Picture
from gaudi_vision.models.layers import Kernels, StaticClassifier
from gaudi_vision.models.selfcheck import check_static_forward
from gaudi_vision.models.swin import StaticSwin
from gaudi_vision.models.vit import StaticViT

STATIC_KINDS: dict[Any, type[StaticClassifier]] = {kind.stock_class: kind for kind in (StaticViT, StaticSwin)}


class _Logits(nn.Module):
    def __init__(self, framing: Framing, network: nn.Module) -> None:
        super().__init__()
        self.normalize = Normalize(framing)
        self.network = network

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        output = self.network(self.normalize(inputs["pixels"]))
        logits: Tensor = output if isinstance(output, Tensor) else output.logits
        return logits


class ImageClassification(ClassificationTask):
    def __init__(
        self, model: Any, framing: Framing, runtime: Runtime, recompute: bool = False, augmentation: str = "none"
    ) -> None:
        self.model = model
        self._framing = framing
        self._runtime = runtime
        self._augmentation = augmentation
        kind = STATIC_KINDS.get(type(model))
        mismatch = kind and check_static_forward(model.config, framing.size, kind)
        network: StaticClassifier | StockPass
        if kind and accept(runtime, "a static forward pass", mismatch or None, fallback="the stock model"):
            network = kind(model, framing.size, _choose_kernels(kind, runtime), recompute)
            self.blocks, self.flops_per_token = list(network.blocks), network.flops
            runtime.record.kernels["forward"] = kind.name
        else:
            network = StockPass(model, runtime, recompute)
            self.blocks = network.blocks
        self.module = Classifier(_Logits(framing, network))
        self._is_stock = isinstance(network, StockPass)

    def sharded_blocks(self) -> Sequence[nn.Module]:
        return () if self._is_stock else self.blocks  # a stock model need not call each of its own once

    def examples(self, pictures: Sequence[Picture], batch_size: int) -> LabelledImages:
        labels = label_ids(self.model.config, [picture.row for picture in pictures])
        return LabelledImages(pictures, labels, self._framing, batch_size, self._augmentation != "none", self._runtime)

    def settings(self) -> dict[str, Any]:
        return {"--augmentation": self._augmentation}

    def save(self, folder: Path) -> None:
        super().save(folder)
        self._framing.processor.save_pretrained(folder)


def _choose_kernels(kind: type[StaticClassifier], runtime: Runtime) -> Kernels:
    if kind.fuses_attention:
        return Kernels(choose_attention(runtime), runtime.dtype, runtime.linear_dtype())
    if (flag := demanding_flag(runtime)) and runtime.args.attn_implementation != "eager":
        notice(f"{flag} has no effect on Swin, whose learnt position bias needs plain attention.")
    runtime.record.kernels["attention"] = "plain attention"
    return Kernels(plain_attention, runtime.dtype, runtime.linear_dtype())

"""This package's part of `gaudi-core doctor`."""

from gaudi_core.kernels.attention import check_attention
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import check_steps
from gaudi_vision.commands.trial import trial
from gaudi_vision.models.selfcheck import check_static_forward
from gaudi_vision.models.swin import StaticSwin
from gaudi_vision.models.task import STATIC_KINDS
from gaudi_vision.models.vit import StaticViT


def check_all(runtime: Runtime) -> dict[str, str | None]:
    verdicts = check_attention(runtime)
    for stock, kind in STATIC_KINDS.items():
        verdicts[f"static {stock.__name__}"] = check_static_forward(stock.config_class(), (224, 224), kind)
    return verdicts | check_steps(runtime, trial(StaticViT), trial(StaticSwin))  # ViT's relatives share its blocks

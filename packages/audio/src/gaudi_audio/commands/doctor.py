"""This package's part of `gaudi-core doctor`."""

from itertools import product

from transformers import Wav2Vec2Config

from gaudi_audio.commands.trial import trial
from gaudi_audio.commands.whisper import WHISPER_TRIAL
from gaudi_audio.kernels import ctc as ctc_kernels
from gaudi_audio.models.heads import StaticFrameLogits, StaticLogits
from gaudi_audio.models.selfcheck import check_static_forward
from gaudi_core.kernels.attention import check_attention
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import check_steps


def check_all(runtime: Runtime) -> dict[str, str | None]:
    families = {
        "group norm": Wav2Vec2Config(use_weighted_layer_sum=True),  # with which a dropped layer is always gated
        "layer norm": Wav2Vec2Config(feat_extract_norm="layer", do_stable_layer_norm=True),
    }
    verdicts = check_attention(runtime) | ctc_kernels.check_kernels(runtime)
    for head, (family, config) in product((StaticLogits, StaticFrameLogits), families.items()):
        verdicts[f"static {head.stock_classes[type(config)].__name__} ({family})"] = check_static_forward(config, head)
    return verdicts | check_steps(runtime, *map(trial, ("classify", "asr"), families.values()), WHISPER_TRIAL)

"""Both recipes in miniature, for the check of the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.utterances import Utterance
from gaudi_audio.models.classification import Classification, LabelledClips
from gaudi_audio.models.loading import CLASSIFIER, RECOGNIZER
from gaudi_audio.models.recognition import Recognition, TranscribedClips
from gaudi_audio.models.selfcheck import NARROW, clips_of
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task

_DROPOUTS = ("attention_dropout", "activation_dropout", "hidden_dropout", "feat_proj_dropout", "final_dropout")
_FAMILY = ("feat_extract_norm", "do_stable_layer_norm", "use_weighted_layer_sum", "adapter_attn_dim")
_READER = ClipReader(rate=16_000, normalizes=False, min_samples=1, max_samples=16_000)


def trial(command: str, config: Any) -> Trial:
    """For `classify` or `asr`, in the family of `config`."""
    family = {name: getattr(config, name) for name in _FAMILY if hasattr(config, name)}
    build = _classify if command == "classify" else _recognize
    kind: Any = type(config)
    traits = [kind.__name__.removesuffix("Config"), f"{family.get('feat_extract_norm', 'layer')} norm"]
    traits += ["adapters"] * bool(family.get("adapter_attn_dim"))
    return Trial(f"{command} ({', '.join(traits)})", partial(build, partial(kind, **family)))


def _parts(family: Callable[..., Any], dropout: float) -> tuple[Any, list[Clip]]:
    config = family(vocab_size=6, layerdrop=0.2, mask_time_prob=0.2, mask_time_length=1)
    config.update(NARROW | dict.fromkeys(_DROPOUTS, dropout))
    config.update({"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_feat_extract_layers": 2})
    config.update({"num_conv_pos_embeddings": 8, "initializer_range": 0.1, "num_labels": 3})
    if hasattr(config, "conv_pos_kernel_size"):  # Data2Vec's number above is that of its convolutions
        config.update({"num_conv_pos_embeddings": 2, "conv_pos_kernel_size": 7})
    rng = np.random.default_rng(0)
    return config, clips_of([rng.standard_normal(50 + 9 * row, np.float32) for row in range(ROWS)], _READER.rate)


def _classify(family: Callable[..., Any], runtime: Runtime, dropout: float) -> Task:
    config, clips = _parts(family, dropout)
    recomputes = vars(runtime.args)["gradient_checkpointing"]
    task = Classification(CLASSIFIER.auto_class.from_config(config), None, _READER, runtime, recomputes)
    task.train_data = LabelledClips(task.audio_inputs(clips), [row // (ROWS // 2) for row in range(ROWS)])
    return task


def _recognize(family: Callable[..., Any], runtime: Runtime, dropout: float) -> Task:
    config, clips = _parts(family, dropout)
    unread: Any = None  # only evaluation and saving need a preprocessor and a vocabulary
    recomputes = vars(runtime.args)["gradient_checkpointing"]
    task = Recognition(RECOGNIZER.auto_class.from_config(config), unread, unread, _READER, runtime, recomputes)
    utterances = [Utterance(clip, [1, 2, 2, 3][: 2 + row % 3]) for row, clip in enumerate(clips)]
    task.train_data = TranscribedClips(task, utterances)
    return task

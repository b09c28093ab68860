"""Both recipes in miniature, for the check of the step."""

from functools import partial
from typing import Any

import numpy as np
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC, Wav2Vec2ForSequenceClassification

from gaudi_audio.data.clips import Clip, ClipReader
from gaudi_audio.data.utterances import Utterance
from gaudi_audio.models.classification import Classification, LabelledClips
from gaudi_audio.models.recognition import Recognition, TranscribedClips
from gaudi_audio.models.selfcheck import NARROW, clips_of
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task

_DROPOUTS = ("attention_dropout", "activation_dropout", "hidden_dropout", "feat_proj_dropout", "final_dropout")
_READER = ClipReader(rate=16_000, normalizes=False, min_samples=1, max_samples=16_000)


def trial(command: str, config: Any) -> Trial:
    """For `classify` or `asr`, in the family of `config`."""
    family = {
        name: getattr(config, name) for name in ("feat_extract_norm", "do_stable_layer_norm", "use_weighted_layer_sum")
    }
    build = _classify if command == "classify" else _recognize
    return Trial(f"{command} (Wav2Vec2, {config.feat_extract_norm} norm)", partial(build, family))


def _parts(family: dict[str, Any], dropout: float) -> tuple[Any, list[Clip]]:
    config = Wav2Vec2Config(vocab_size=6, layerdrop=0.2, mask_time_prob=0.2, mask_time_length=1)
    config.update(NARROW | family | dict.fromkeys(_DROPOUTS, dropout))
    config.update({"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2], "num_feat_extract_layers": 2})
    config.update({"num_conv_pos_embeddings": 8, "initializer_range": 0.1, "num_labels": 3})
    rng = np.random.default_rng(0)
    return config, clips_of([rng.standard_normal(50 + 9 * row, np.float32) for row in range(ROWS)], _READER.rate)


def _classify(family: dict[str, Any], runtime: Runtime, dropout: float) -> Task:
    config, clips = _parts(family, dropout)
    recomputes = vars(runtime.args)["gradient_checkpointing"]
    task = Classification(Wav2Vec2ForSequenceClassification(config), None, _READER, runtime, recomputes)
    task.train_data = LabelledClips(task.audio_inputs(clips), [row // (ROWS // 2) for row in range(ROWS)])
    return task


def _recognize(family: dict[str, Any], runtime: Runtime, dropout: float) -> Task:
    config, clips = _parts(family, dropout)
    unread: Any = None  # only evaluation and saving need a preprocessor and a vocabulary
    recomputes = vars(runtime.args)["gradient_checkpointing"]
    task = Recognition(Wav2Vec2ForCTC(config), unread, unread, _READER, runtime, recomputes)
    utterances = [Utterance(clip, [1, 2, 2, 3][: 2 + row % 3]) for row, clip in enumerate(clips)]
    task.train_data = TranscribedClips(task, utterances)
    return task

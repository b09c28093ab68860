"""The jobs, as the settings that both sides share."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    command: str
    train_dir: str
    validation_dir: str
    """Both are relative to the data folder."""
    epochs: float
    batch_size: int
    learning_rate: float
    model: str = "facebook/wav2vec2-base-960h"
    warmup_ratio: float = 0.1
    adam_epsilon: float = 1e-6


JOBS = {
    "classify": Job(
        "classify", "spoken-digits/train", "spoken-digits/test", epochs=6, batch_size=16, learning_rate=5e-5
    ),
    "asr": Job("asr", "read-speech", "read-speech", epochs=3, batch_size=4, learning_rate=2e-5),
}

# wav2vec2-base-960h's own values. `asr` would set them to 0.
CTC_REGULARISERS: dict[str, Any] = dict.fromkeys(
    ["attention_dropout", "activation_dropout", "feat_proj_dropout", "hidden_dropout", "final_dropout", "layerdrop"],
    0.1,
)

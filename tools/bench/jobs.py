"""The jobs, as the settings that all sides share."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Job:
    package: str
    """`gaudi_<package>` is ours, and `bench.stock_<package>` the peer."""
    command: str | None
    """None for a job that runs through `GaudiTrainer`."""
    model: str
    data: dict[str, str]
    """Flags that name a path, relative to the data folder."""
    quality: str
    batch_size: int
    learning_rate: float
    epochs: float = 1
    steps: int = -1
    """If positive, it wins over `epochs`."""
    held_out: int = 0
    """How many of the last rows of `train_file`, a JSON array, are evaluated on and not trained on."""
    sampled: int = 0
    """If positive, the run takes only this many rows of `train_file`, a CSV file with an `audio` column."""
    lengths_vary: bool = True
    warmup_ratio: float = 0.1
    adam_epsilon: float = 1e-6
    flags: dict[str, Any] = field(default_factory=dict)
    """The recipe's own settings, which its peer reads too."""
    peer: str | None = None
    """Another module than the package's own."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """More sides by their names: the tuned peer with these training arguments."""

    def on(self, folder: Path) -> "Job":
        """With its data in this folder."""
        return replace(self, data={flag: str(folder / path) for flag, path in self.data.items()})

    def trainer_flags(self) -> dict[str, Any]:
        """Those that have the same name here and in transformers."""
        return {
            "num_train_epochs": self.epochs,
            "max_steps": self.steps,
            "per_device_train_batch_size": self.batch_size,
            "per_device_eval_batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "warmup_steps": self.warmup_ratio,  # a share, as it is below 1
            "adam_epsilon": self.adam_epsilon,
            "logging_steps": 500,  # transformers' default, which our commands lower in a short run
            "save_strategy": "no",
            "report_to": "none",
        }


_WAV2VEC2 = "facebook/wav2vec2-base-960h"
_DROPOUTS = ("attention_dropout", "activation_dropout", "feat_proj_dropout", "hidden_dropout", "final_dropout")

_VIT = Job(
    package="vision",
    command="classify",
    model="google/vit-base-patch16-224",
    data={"train_dir": "cifar10-small/train", "validation_dir": "cifar10-small/test"},
    quality="eval_accuracy",
    steps=30,
    batch_size=16,
    learning_rate=1e-4,
    lengths_vary=False,
    flags={"augmentation": "none"},
)
_WHISPER = Job(
    package="audio",
    command="asr",
    model="openai/whisper-tiny",
    data={"train_file": "spoken-digits-asr/train.csv", "validation_file": "spoken-digits-asr/test.csv"},
    quality="eval_wer",
    peer="whisper",
    sampled=160,
    steps=40,
    batch_size=4,
    learning_rate=3e-5,
    lengths_vary=False,
    flags={"language": "en"},
)
_CODE_ALPACA: dict[str, Any] = {
    "package": "llm",
    "model": "HuggingFaceTB/SmolLM2-135M",
    "data": {"train_file": "code-alpaca-2k.json"},
    "quality": "eval_loss",
}
_LORA: dict[str, Any] = {
    "lora_rank": 8,
    "lora_alpha": 16,
    "lora_dropout": 0.05,
    "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "max_seq_length": 512,
    "save_last_ckpt": False,
}

JOBS = {
    "classify": Job(
        package="audio",
        command="classify",
        model=_WAV2VEC2,
        data={"train_dir": "spoken-digits/train", "validation_dir": "spoken-digits/test"},
        quality="eval_accuracy",
        epochs=3,
        batch_size=16,
        learning_rate=5e-5,
    ),
    "asr": Job(
        package="audio",
        command="asr",
        model=_WAV2VEC2,
        data={"train_dir": "read-speech", "validation_dir": "read-speech"},
        quality="eval_wer",
        epochs=3,
        batch_size=4,
        learning_rate=2e-5,
        flags=dict.fromkeys([*_DROPOUTS, "layerdrop"], 0.1),  # the checkpoint's own, which `asr` would set to 0
    ),
    "whisper": _WHISPER,
    "whisper_frozen": replace(_WHISPER, steps=-1, epochs=3, flags={"language": "en", "freeze_encoder": True}),
    "vit": _VIT,
    "swin": replace(_VIT, model="microsoft/swin-tiny-patch4-window7-224"),
    "lora": Job(
        **_CODE_ALPACA,
        command="lora",
        held_out=80,
        steps=20,
        batch_size=8,
        learning_rate=1e-3,
        flags=_LORA | {"train_on_inputs": False},
    ),
    "sft": Job(
        **_CODE_ALPACA,
        command="sft",
        held_out=80,
        peer="trl",
        steps=10,
        batch_size=8,
        learning_rate=1e-4,
        flags={"max_seq_length": 512, "train_on_inputs": False, "save_last_ckpt": False},
        # Two packed rows hold about as many tokens as eight examples. It makes one pass over the same examples.
        variants={"packed": {"packing": True, "max_steps": -1, "per_device_train_batch_size": 2}},
    ),
    "dpo": Job(
        **_CODE_ALPACA,
        held_out=16,
        command="dpo",
        peer="trl",
        steps=5,
        batch_size=8,
        learning_rate=2e-4,
        flags=_LORA | {"lora_dropout": 0.0, "beta": 0.1},
    ),
    "bert": Job(
        package="core",
        command=None,
        model="google-bert/bert-base-uncased",
        data={"train_file": "code-alpaca-2k.json"},
        held_out=80,
        quality="eval_accuracy",
        steps=20,
        batch_size=16,
        learning_rate=5e-5,
    ),
}

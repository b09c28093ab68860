"""The `gaudi-audio` command."""

from collections.abc import Sequence

from gaudi_audio.arguments import AsrArguments, ClassifyArguments, PredictArguments
from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.recipes.program import TRAINING_FLAGS, Command, deferred, run_program

COMMANDS = {
    "classify": Command(
        "Fine-tune or evaluate an audio classifier.",
        ClassifyArguments,
        deferred("gaudi_audio.commands.classify:classify"),
        {
            "model_name_or_path": "facebook/wav2vec2-base-960h",
            "train_dir": "clips/train",
            "validation_dir": "clips/test",
            "do_train": True,
            "do_eval": True,
            "output_dir": "out",
        },
        (*TRAINING_FLAGS, "class_weights"),
    ),
    "asr": Command(
        "Fine-tune or evaluate a speech recogniser: Whisper or a CTC model.",
        AsrArguments,
        deferred("gaudi_audio.commands.asr:recognize"),
        {
            "model_name_or_path": "openai/whisper-small",
            "train_file": "train.csv",
            "validation_file": "test.csv",
            "do_train": True,
            "do_eval": True,
            "output_dir": "out",
        },
        (*TRAINING_FLAGS, "language"),
    ),
    "predict": Command(
        "Print one JSON line for each audio file, with its label or its text.",
        PredictArguments,
        deferred("gaudi_audio.commands.predict:predict"),
        {"model_name_or_path": "out", "files": ["clips"]},
        ("top_k", "skip_bad_samples", "per_device_eval_batch_size", "max_length_seconds", "language", "device", "bf16"),
    ),
    "merge": Command(
        "Fold a LoRA adapter into its base model.",
        MergeArguments,
        deferred("gaudi_audio.commands.merge:merge"),
        {"model_name_or_path": "out", "output_dir": "merged"},
        ("base_model",),
    ),
    "demo": Command(
        "Train a tiny model on synthetic sounds. Needs no download.",
        DemoArguments,
        deferred("gaudi_audio.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-audio", COMMANDS, words)

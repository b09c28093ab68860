"""The `gaudi-vision` command."""

from collections.abc import Sequence

from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.recipes.program import TRAINING_FLAGS, Command, deferred, run_program
from gaudi_vision.arguments import ClassifyArguments, PredictArguments

COMMANDS = {
    "classify": Command(
        "Fine-tune or evaluate an image classifier.",
        ClassifyArguments,
        deferred("gaudi_vision.commands.classify:classify"),
        {
            "model_name_or_path": "google/vit-base-patch16-224",
            "train_dir": "images/train",
            "do_train": True,
            "do_eval": True,
            "output_dir": "out",
        },
        ("validation_dir", *TRAINING_FLAGS, "class_weights"),
    ),
    "predict": Command(
        "Print one JSON line for each image, with its label.",
        PredictArguments,
        deferred("gaudi_vision.commands.predict:predict"),
        {"model_name_or_path": "out", "files": ["photos"]},
        ("top_k", "skip_bad_samples", "per_device_eval_batch_size", "device", "bf16"),
    ),
    "merge": Command(
        "Fold a LoRA adapter into its base model.",
        MergeArguments,
        deferred("gaudi_vision.commands.merge:merge"),
        {"model_name_or_path": "out", "output_dir": "merged"},
        ("base_model",),
    ),
    "demo": Command(
        "Train a tiny model on drawn patterns. Needs no download.",
        DemoArguments,
        deferred("gaudi_vision.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-vision", COMMANDS, words)

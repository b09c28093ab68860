"""The `gaudi-vision` command."""

from collections.abc import Sequence

from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.recipes.program import Command, deferred, run_program
from gaudi_vision.arguments import ClassifyArguments, PredictArguments

COMMANDS = {
    "classify": Command(
        "Fine-tune or evaluate an image classifier.",
        ClassifyArguments,
        deferred("gaudi_vision.commands.classify:classify"),
    ),
    "predict": Command(
        "Print one JSON line for each image, with its label.",
        PredictArguments,
        deferred("gaudi_vision.commands.predict:predict"),
    ),
    "merge": Command(
        "Fold a LoRA adapter into its base model.", MergeArguments, deferred("gaudi_vision.commands.merge:merge")
    ),
    "demo": Command(
        "Train a tiny model on drawn patterns. Needs no download.",
        DemoArguments,
        deferred("gaudi_vision.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-vision", COMMANDS, words)

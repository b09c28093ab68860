"""The `gaudi-audio` command."""

from collections.abc import Sequence

from gaudi_audio.arguments import AsrArguments, ClassifyArguments, PredictArguments
from gaudi_core.config.lora import MergeArguments
from gaudi_core.recipes.demo import DemoArguments
from gaudi_core.recipes.program import Command, deferred, run_program

COMMANDS = {
    "classify": Command(
        "Fine-tune or evaluate an audio classifier.",
        ClassifyArguments,
        deferred("gaudi_audio.commands.classify:classify"),
    ),
    "asr": Command(
        "Fine-tune or evaluate a speech recogniser: Whisper or a CTC model.",
        AsrArguments,
        deferred("gaudi_audio.commands.asr:recognize"),
    ),
    "predict": Command(
        "Print one JSON line for each audio file, with its label or its text.",
        PredictArguments,
        deferred("gaudi_audio.commands.predict:predict"),
    ),
    "merge": Command(
        "Fold a LoRA adapter into its base model.", MergeArguments, deferred("gaudi_audio.commands.merge:merge")
    ),
    "demo": Command(
        "Train a tiny model on synthetic sounds. Needs no download.",
        DemoArguments,
        deferred("gaudi_audio.commands.demo:demo"),
    ),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-audio", COMMANDS, words)

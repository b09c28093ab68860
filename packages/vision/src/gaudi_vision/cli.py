"""The `gaudi-vision` command.

Each command imports its recipe late: torch must not load before `start_runtime` has set the environment.
"""

from collections.abc import Sequence

from gaudi_core.cli import Command, run_program
from gaudi_core.demo import DemoArguments
from gaudi_core.output import check_output
from gaudi_core.runtime import start_runtime
from gaudi_vision.arguments import ClassifyArguments, PredictArguments


def _classify(args: ClassifyArguments) -> None:
    checkpoint = check_output(args)
    runtime = start_runtime(args)
    from gaudi_vision.recipe import classify

    classify(args, runtime, checkpoint)


def _predict(args: PredictArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_vision.predict import predict

    predict(args, runtime)


def _demo(args: DemoArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_vision.demo import demo

    demo(args, runtime)


COMMANDS = {
    "classify": Command("Fine-tune or evaluate an image classifier.", ClassifyArguments, _classify),
    "predict": Command("Print one JSON line for each image, with its label.", PredictArguments, _predict),
    "demo": Command("Train a tiny model on drawn patterns. Needs no download.", DemoArguments, _demo),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-vision", COMMANDS, words)

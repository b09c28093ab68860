"""The `gaudi-audio` command.

Each command imports its recipe late: torch must not load before `start_runtime` has set the environment.
"""

from collections.abc import Sequence

from gaudi_audio.arguments import AsrArguments, ClassifyArguments, PredictArguments
from gaudi_core.cli import Command, run_program
from gaudi_core.demo import DemoArguments
from gaudi_core.output import check_output
from gaudi_core.runtime import start_runtime


def _classify(args: ClassifyArguments) -> None:
    checkpoint = check_output(args)
    runtime = start_runtime(args)
    from gaudi_audio.classification.recipe import classify

    classify(args, runtime, checkpoint)


def _asr(args: AsrArguments) -> None:
    checkpoint = check_output(args)
    runtime = start_runtime(args)
    from gaudi_audio.recognition.recipe import recognize

    recognize(args, runtime, checkpoint)


def _predict(args: PredictArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_audio.predict import predict

    predict(args, runtime)


def _demo(args: DemoArguments) -> None:
    runtime = start_runtime(args)
    from gaudi_audio.demo import demo

    demo(args, runtime)


COMMANDS = {
    "classify": Command("Fine-tune or evaluate an audio classifier.", ClassifyArguments, _classify),
    "asr": Command("Fine-tune or evaluate a CTC speech recogniser.", AsrArguments, _asr),
    "predict": Command(
        "Print one JSON line for each audio file, with its label or its text.", PredictArguments, _predict
    ),
    "demo": Command("Train a tiny model on synthetic sounds. Needs no download.", DemoArguments, _demo),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-audio", COMMANDS, words)

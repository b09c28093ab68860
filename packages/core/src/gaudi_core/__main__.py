"""The `gaudi-core` command."""

import sys
from collections.abc import Sequence

from gaudi_core.arguments import DeviceArguments
from gaudi_core.cli import Command, run_program
from gaudi_core.doctor import doctor
from gaudi_core.upload import PushArguments, push

COMMANDS = {
    "doctor": Command(
        "Report versions, card, mode and variables, and check each kernel and each recipe's step.",
        DeviceArguments,
        doctor,
    ),
    "push": Command("Upload a finished run's model and results to the Hugging Face Hub.", PushArguments, push),
}


def main(words: Sequence[str] | None = None) -> int:
    return run_program("gaudi-core", COMMANDS, words)


if __name__ == "__main__":
    sys.exit(main())

"""The `gaudi-core` command."""

import sys
from collections.abc import Sequence

from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.recipes.doctor import doctor
from gaudi_core.recipes.program import Command, run_program
from gaudi_core.storage.upload import PushArguments, push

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

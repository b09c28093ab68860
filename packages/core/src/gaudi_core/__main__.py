"""The `gaudi-core` command."""

import sys
from collections.abc import Sequence

from gaudi_core.arguments import DeviceArguments
from gaudi_core.cli import Command, run_program
from gaudi_core.doctor import doctor


def main(words: Sequence[str] | None = None) -> int:
    summary = "Report versions, card, mode and variables, and check each kernel against its twin."
    return run_program("gaudi-core", {"doctor": Command(summary, DeviceArguments, doctor)}, words)


if __name__ == "__main__":
    sys.exit(main())

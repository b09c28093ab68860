"""The frame of every console script: pick a command, parse its flags, turn mistakes into exit code 2."""

import atexit
import gc
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from gaudi_core.console import say
from gaudi_core.errors import UserError, suggestion
from gaudi_core.flags import Arguments
from gaudi_core.parsing import parse


@dataclass(frozen=True)
class Command:
    summary: str
    arguments: type[Arguments]
    run: Callable[[Any], int | None]
    """Takes an instance of `arguments`, and may return an exit code."""


def run_program(program: str, commands: Mapping[str, Command], words: Sequence[str] | None = None) -> int:
    """Run the script `program`, which is also the name of its distribution. Returns the exit code."""
    if words is None:
        # Importing torch and transformers makes a million lasting objects, and searching them for garbage takes 2 s.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    name, *rest = (sys.argv[1:] if words is None else words) or [""]
    overview = f"usage: {program} COMMAND [flags]\n\n" + "\n".join(
        f"  {each:<10}{command.summary}" for each, command in commands.items()
    )
    try:
        if name in ("-h", "--help"):
            print(f"{overview}\n\n{program} COMMAND --help lists a command's flags.")
        elif name == "--version":
            print(program, metadata.version(program))
        elif name in commands:
            command = commands[name]
            arguments = parse(command.arguments, rest, f"{program} {name}", command.summary)
            arguments.announce_ignored()
            return command.run(arguments) or 0
        elif not name or name.startswith("-"):
            raise UserError(f"Name a command first.\n{overview}")
        else:
            raise UserError(f"Unknown command {name!r}.{suggestion(name, commands)}\n{overview}")
    except UserError as error:
        say(f"{program}: error: {error}")
        return 2
    except KeyboardInterrupt:
        say(f"{program}: interrupted")
        return 130
    return 0

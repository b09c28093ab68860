"""The frame of every console script: pick a command, parse its flags, turn mistakes into exit code 2."""

import atexit
import gc
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from itertools import dropwhile
from typing import Any

from gaudi_core.arguments import LaunchArguments
from gaudi_core.console import say
from gaudi_core.distributed.supervision import end_rank, launched_words
from gaudi_core.distributed.world import World, is_launched
from gaudi_core.errors import UserError, suggestion
from gaudi_core.flags import Arguments
from gaudi_core.parsing import parse
from gaudi_core.stopping import Stopped

__all__ = ["Command", "run_program"]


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
        words = launched_words() or sys.argv[1:]
    # DeepSpeed's launcher puts this before the command.
    name, *rest = list(dropwhile(lambda word: re.fullmatch(r"--local[_-]rank=\d+", word), words)) or [""]
    world = World()
    overview = f"usage: {program} COMMAND [flags]\n\n" + "\n".join(
        f"  {each:<10}{command.summary}" for each, command in commands.items()
    )
    try:
        world = World.from_environment()
        if name in ("-h", "--help"):
            print(f"{overview}\n\n{program} COMMAND --help lists a command's flags.")
        elif name == "--version":
            print(program, metadata.version(program))
        elif name in commands:
            command = commands[name]
            arguments = parse(command.arguments, rest, f"{program} {name}", command.summary)
            if isinstance(arguments, LaunchArguments) and arguments.starts_ranks and not is_launched():
                from gaudi_core.distributed.launch import launch

                return launch(program.replace("-", "_"), [name, *rest], arguments)
            arguments.announce_ignored()
            return command.run(arguments) or 0
        elif not name or name.startswith("-"):
            raise UserError(f"Name a command first.\n{overview}")
        else:
            raise UserError(f"Unknown command {name!r}.{suggestion(name, commands)}\n{overview}")
    except Exception as error:
        if world.size > 1:
            end_rank(program, world, error)
        if not isinstance(error, UserError):
            raise
        say(f"{program}: error: {error}")
        return 2
    except Stopped as stopped:
        return stopped.exit_code
    except KeyboardInterrupt:
        say(f"{program}: interrupted")
        return 130
    return 0

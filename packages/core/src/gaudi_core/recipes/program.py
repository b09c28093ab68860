"""The frame of every console script: pick a command, parse its flags, turn mistakes into exit code 2."""

import atexit
import gc
import pkgutil
import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib import metadata
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from gaudi_core.common.console import holding_notices, notice, say
from gaudi_core.common.errors import Stopped, UserError, first_line, is_out_of_memory, postponing, suggestion
from gaudi_core.common.signals import telling_where
from gaudi_core.config.arguments import DeviceArguments, LaunchArguments, TrainingArguments
from gaudi_core.config.flags import Arguments
from gaudi_core.config.parsing import all_help, parse, short_help
from gaudi_core.recipes.launch import launch, planned_world
from gaudi_core.recipes.supervision import end_rank, launched_words, tell_caller
from gaudi_core.runtime.start import admit_gaudi, start_dry_runtime, start_runtime
from gaudi_core.runtime.world import World, is_launched
from gaudi_core.storage.output import check_output

__all__ = ["TRAINING_FLAGS", "Command", "deferred", "run_program"]

TRAINING_FLAGS = ("num_train_epochs", "learning_rate", "per_device_train_batch_size", "bf16", "world_size", "dry_run")
"""The `common` flags of every recipe."""


@dataclass(frozen=True)
class Command:
    """One subcommand of a console script."""

    summary: str
    arguments: type[Arguments]
    run: Callable[[Any], int | dict[str, float] | None]
    """Takes an instance of `arguments`, and may return an exit code or metrics."""
    example: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Flags and operands by their names. With it, `--help` shows only these and the `common` ones."""
    common: Sequence[str] = ()

    def help(self, program: str, is_whole: bool) -> str:
        words, operands = [], {entry.name for entry in self.arguments.flags() if entry.info.positional}
        for name, value in self.example.items():
            values = [] if value is True else value if isinstance(value, list) else [value]
            words.append(shlex.join([*[f"--{name}"] * (name not in operands), *map(str, values)]).replace(" ", "\0"))
        lines = textwrap.wrap(" ".join([program, *words]), 76, break_on_hyphens=False, break_long_words=False)
        example = "\n\n  " + " \\\n    ".join(lines).replace("\0", " ")
        description = self.summary + f"\n\nFor example:{example}" * bool(self.example)
        if is_whole or not self.example:
            return all_help(self.arguments, program, description)
        return short_help(self.arguments, [*self.example, *self.common], program, description)


def deferred(function: str) -> Callable[[Any], dict[str, float] | None]:
    """A command's `run`, from `"module:function"`. The module loads torch, and so only once the environment is set.

    The function takes the arguments, a runtime if they name a device, and the checkpoint to resume if they train.
    """

    def run(args: Arguments) -> dict[str, float] | None:
        checkpoint = [check_output(args)] if isinstance(args, TrainingArguments) else []
        if isinstance(args, TrainingArguments) and getattr(args, "dry_run", False):
            if World.from_environment().is_main:
                with postponing():
                    runtime = start_dry_runtime(args, planned_world(args))
                    pkgutil.resolve_name(function)(args, runtime, *checkpoint)
            return None
        runtimes = [start_runtime(args)] if isinstance(args, DeviceArguments) else []
        try:
            result = pkgutil.resolve_name(function)(args, *runtimes, *checkpoint)
        except RuntimeError as error:
            if not (is_out_of_memory(error) and isinstance(args, TrainingArguments)):
                raise
            raise UserError(f"The device ran out of memory ({first_line(error)}). {args.memory_advice()}") from error
        return result if isinstance(result, dict) else None

    return run


def run_command(
    program: str, name: str, command: Command, words: Sequence[str], outcome: Path | None = None
) -> tuple[Arguments, int | dict[str, float] | None]:
    """For a console script and for Python alike. If ranks are launched, their results or error go to `outcome`."""
    with holding_notices() as notices:  # or the launcher and its first rank would both give them
        arguments = parse(command.arguments, words, f"{program} {name}", command.summary)
    needs_launch = not (is_launched() or getattr(arguments, "dry_run", False))
    if isinstance(arguments, LaunchArguments) and arguments.starts_ranks and needs_launch:
        return arguments, launch(program.replace("-", "_"), [name, *words], arguments, outcome)
    for message in notices:
        notice(message)
    arguments.announce_ignored()
    if outcome and isinstance(arguments, TrainingArguments) and getattr(arguments, "dry_run", False):
        admit_gaudi(arguments)  # for the caller's next run
    with telling_where() if isinstance(arguments, TrainingArguments) else nullcontext():
        return arguments, command.run(arguments)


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
            if asked := {"-h", "--help", "--help_all", "--help-all"} & set(takewhile("--".__ne__, rest)):
                print(commands[name].help(f"{program} {name}", is_whole=not asked <= {"-h", "--help"}), end="")
                return 0
            _, result = run_command(program, name, commands[name], rest)
            if isinstance(result, dict):
                tell_caller(metrics=result)
            return result if isinstance(result, int) else 0
        elif not name or name.startswith("-"):
            raise UserError(f"Name a command first.\n{overview}")
        else:
            raise UserError(f"Unknown command {name!r}.{suggestion(name, commands)}\n{overview}")
    except Exception as error:
        if world.size > 1:
            end_rank(program, world, error)
        if not isinstance(error, UserError):
            raise
        tell_caller(error=str(error))
        say(f"{program}: error: {error}")
        return 2
    except Stopped as stopped:
        return stopped.exit_code
    except KeyboardInterrupt:
        say(f"{program}: interrupted")
        return 130
    return 0

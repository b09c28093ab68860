"""A recipe as a Python function. It takes the command's own way, so the two cannot differ."""

import gc
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, Protocol, cast, get_type_hints

from gaudi_core.common.console import notice
from gaudi_core.common.errors import Stopped, UserError
from gaudi_core.common.files import read_json_object
from gaudi_core.common.signals import STOP_SIGNALS
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.flags import REQUIRED
from gaudi_core.config.parsing import spell_settings
from gaudi_core.recipes.program import Command, run_command
from gaudi_core.runtime.world import PLACE_VARIABLES

__all__ = ["Result", "as_function"]

Keywords = ParamSpec("Keywords")


@dataclass(frozen=True)
class Result:
    """What a recipe's function returns."""

    metrics: dict[str, float]
    """Of this call's training, evaluation and test. A dry run has none."""
    output_dir: Path


class Recipe(Protocol[Keywords]):
    def __call__(
        self, config: str | os.PathLike[str] | None = None, *args: Keywords.args, **keywords: Keywords.kwargs
    ) -> Result: ...


def as_function(
    program: str, name: str, commands: Mapping[str, Command], keywords_of: Callable[Keywords, TrainingArguments]
) -> Recipe[Keywords]:
    """`keywords_of` is the command's class of arguments, from which a type checker learns the keywords."""
    command, module = commands[name], program.replace("-", "_")
    flags = command.arguments.flags()

    def function(config: str | os.PathLike[str] | None = None, **keywords: Any) -> Result:
        if not isinstance(config, str | os.PathLike | None):
            raise UserError(f"config is a file's path, and no {type(config).__name__}. Give settings as keywords.")
        settings = json.dumps(keywords, default=_plain)
        spell_settings(json.loads(settings), flags, f"{program} {name}", f"{module}.{name}()")  # to name it in an error
        words = [*([] if config is None else [f"--config={os.fspath(config)}"]), f"--config={settings}"]
        unset = [each for each in (*PLACE_VARIABLES, "MASTER_ADDR", "MASTER_PORT") if each not in os.environ]
        try:
            return _call(program, name, command, words)
        finally:
            for each in unset:  # DeepSpeed needs them, and the next call would take this process for a rank
                os.environ.pop(each, None)
            _release()

    hints, active = get_type_hints(keywords_of), [entry for entry in flags if entry.info.kind == "active"]
    parameters = [
        inspect.Parameter(entry.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hints[entry.name])
        for entry in active
        for default in [None if entry.default is REQUIRED else entry.default]  # it may come from the file
    ]
    signature = inspect.signature(function)
    vars(function)["__signature__"] = signature.replace(parameters=[signature.parameters["config"], *parameters])
    function.__name__, function.__qualname__, function.__module__ = name, name, module
    example = "".join(f"    {key}={value!r},\n" for key, value in command.example.items())
    function.__doc__ = (
        f"{command.summary}\n\nresult = {module}.{name}(\n{example})\n\n"
        f"The keywords are the flags of `{program} {name}`, and win over those of the file `config`.\n"
        "Returns a `Result`, with `metrics` and `output_dir`. Bad input raises `gaudi_core.UserError`.\n\n"
    ) + "\n".join(f"{entry.name}: {entry.info.help}" for entry in active)
    return cast(Recipe[Keywords], function)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(
        f"A recipe takes text, numbers, paths, lists and dicts, and no {type(value).__name__}. "
        "Save it and give its path, or train it with gaudi_core.GaudiTrainer."
    )


def _call(program: str, name: str, command: Command, words: list[str]) -> Result:
    with tempfile.TemporaryDirectory(prefix="gaudi-outcome-") as folder:
        path = Path(folder, "outcome.json")
        arguments, result = run_command(program, name, command, words, path)
        outcome = read_json_object(path) if path.exists() else {}
    output = Path(cast(TrainingArguments, arguments).output_dir)
    if not isinstance(result, int):
        return Result(result or {}, output)
    if result == 2:
        raise UserError(outcome.get("error", "A rank on another machine has refused the run, and has said why."))
    if result > 128 and result - 128 in STOP_SIGNALS:
        raise Stopped(result - 128)
    if result:
        raise RuntimeError(f"A rank ended with exit code {result}.{outcome.get('error', '')}")
    if not outcome:
        notice(f"The first rank ran on another machine, so the metrics are only in {output} there.")
    return Result(outcome.get("metrics", {}), output)


def _release() -> None:
    """So that the next call finds the device's memory free, and does not count on towards the recompile limit."""
    if torch := sys.modules.get("torch"):
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

"""The model that a tuned one began as."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from gaudi_core.common.console import say
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object
from gaudi_llm.arguments import SourceArguments
from gaudi_llm.models.loading import Source

_CURE = "Name it with --base_model."


def open_base(args: SourceArguments, tuned: Source) -> Source:
    """It reads the tuned model's tokens. Call it before any weights are loaded, which changes a config."""
    if tuned.adapter:
        return replace(tuned, adapter=None, config=copy.deepcopy(tuned.config))
    folder = Path(args.model_name_or_path)
    name, revision = (args.base_model, "main") if args.base_model else _recorded_base(folder)
    if Path(name).resolve() == folder.resolve():
        raise UserError(f"{folder} cannot be its own base model. {_CURE}")
    own: dict[str, Any] = {
        "base_model": None,
        "config_name": None,
        "tokenizer_name": args.tokenizer_name or args.model_name_or_path,
    }
    try:
        base = Source.open(replace(args, model_name_or_path=name, model_revision=revision, **own))
    except UserError as error:
        raise UserError(f"{error}\nIt is the base model of {folder}. --base_model says where it is now.") from None
    ours, theirs = (each.config.get_text_config().vocab_size for each in (tuned, base))
    if ours != theirs:
        raise UserError(f"{name} has {theirs} tokens and {folder} has {ours}, so it is not its base model. {_CURE}")
    say(f"The base model is {name}")
    return base


def _recorded_base(folder: Path) -> tuple[str, str]:
    """Its name and revision."""
    record = (folder.resolve().parent if folder.resolve().name.startswith("checkpoint-") else folder) / "run.json"
    arguments = read_json_object(record).get("arguments") if record.is_file() else None
    if not (isinstance(arguments, dict) and arguments.get("do_train")):
        raise UserError(
            f"--compare_base needs the base model of {folder}, which is no adapter and has no run.json of its "
            f"training. {_CURE}"
        )
    if not (name := arguments.get("model_name_or_path")):
        raise UserError(f"{folder} began with random weights, so --compare_base has no base model. Remove the flag.")
    return str(name), str(arguments.get("model_revision") or "main")

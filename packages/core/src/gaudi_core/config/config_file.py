"""`--config`: flags from a YAML or JSON file, or from the `run.json` of an earlier run."""

# A Path raises for a name that is too long, and for the home of an unknown user.
# ruff: noqa: PTH110, PTH111, PTH112

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.common.files import read_json_object
from gaudi_core.config.flags import Flag

SUFFIXES = (".json", ".yaml", ".yml")
_MOST_BYTES = 2**20
_ONCE = """overwrite_output_dir resume_from_checkpoint push_to_hub hub_model_id trust_remote_code
local_rank""".split()  # noqa: SIM905
"""Consent to destroy, publish or run code is given for one run, and does not pass on to the next."""


def read_settings(source: str, flags: Sequence[Flag]) -> dict[str, Any]:
    """`source` is a file, or a JSON object itself. The keys are as the user wrote them."""
    if source.startswith("{"):
        try:
            return dict(json.loads(source))
        except (ValueError, RecursionError) as error:
            raise UserError(f"--config is not valid JSON: {error}. Mend it, or name a file.") from error
    path = Path(os.path.expanduser(source))
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a YAML or JSON file of flags.") from error
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES >> 20} MB, and so is no file of flags. Name another.")
    settings = _from_json(content, path) if path.suffix.lower() == ".json" else _from_yaml(content, path)
    is_record = "format_version" in settings and isinstance(settings.get("arguments"), dict)
    return _from_record(settings, flags, path) if is_record else settings


def names_a_model_config(source: str) -> bool:
    """`--config` is also short for `--config_name`, which takes a folder, a Hub id or a model's config.json."""
    path = Path(os.path.expanduser(source))
    if source.startswith("{"):
        return False
    if path.suffix.lower() not in SUFFIXES:
        return os.path.isdir(path) or not os.path.exists(path)
    with suppress(UserError, OSError):
        keys = read_json_object(path) if path.stat().st_size < 2**26 else {}
        return "model_type" in keys and bool({"architectures", "transformers_version", "hidden_size"} & set(keys))
    return False


def _from_record(record: Mapping[str, Any], flags: Sequence[Flag], path: Path) -> dict[str, Any]:
    """Only what its user chose: some defaults depend on the model, and a flag that is given overrides them."""
    defaults, given = {entry.name: entry.default for entry in flags}, record.get("given")
    given = given if isinstance(given, list) else []
    if foreign := [name for name in record["arguments"] if name not in defaults]:
        raise UserError(
            f"{path} is the record of another command, or of a newer release: this one lacks {listing(foreign, 3)}."
        )
    settings = {name: value for name, value in record["arguments"].items() if value != defaults[name] or name in given}
    secrets = [entry.name for entry in flags if entry.info.secret]
    settings |= {name: True for name in secrets if name in given}  # a record says only that there was one
    if once := [f"--{name}" for name in (*_ONCE, *secrets) if settings.pop(name, None)]:
        notice(f"Not taken over from {path}: {', '.join(once)}. Give what this run needs too.")
    if (ranks := record.get("world_size", 1)) != 1 and not settings.keys() & {"world_size", "hostfile"}:
        notice(f"A launcher started the {ranks} processes of {path}. For the same updates, this run needs as many.")
    return settings


def _from_json(content: bytes, path: Path) -> dict[str, Any]:
    settings = read_json_object(path)
    for key, count in Counter(key for key, _ in json.loads(content, object_pairs_hook=list)).items():
        if count > 1:
            notice(f"{path}: {key} is given twice, and the later value counts.")
    return settings


def _from_yaml(content: bytes, path: Path) -> dict[str, Any]:
    """Values stay text, for their flags to read. YAML's own types take `no` for false, and `5e-5` for a word."""
    import yaml

    seen: set[int] = set()

    def read(node: Any, depth: int, is_item: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            with suppress(ValueError):
                if depth > 2 and node.style is None:  # the settings within a flag, which are JSON's
                    return json.loads(node.value.lower())
            return None if node.tag.endswith(":null") and not is_item else node.value
        if id(node) in seen:
            raise UserError(f"{path}, line {node.start_mark.line + 1}: an alias repeats this. Write it out.")
        seen.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            return [read(item, depth, is_item=True) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if str(key.value) in mapping:
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one.")
            mapping[str(key.value)] = read(value, depth + 1)
        return mapping

    try:
        # A last line of --- opens a document that is empty.
        roots = [each for each in yaml.compose_all(content, yaml.SafeLoader) if each.value != ""]
        if len(roots) > 1:
            raise UserError(f"{path} holds {len(roots)} documents, parted by ---. Give each run its own file.")
        if not (roots and isinstance(roots[0], yaml.MappingNode)):
            raise UserError(f"{path} must have a line for each flag, such as `learning_rate: 1e-4`.")
        return dict(read(roots[0], 1))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line} is not valid YAML: {error.problem}. Mend it.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {first_line(error)}. Save it again.") from error

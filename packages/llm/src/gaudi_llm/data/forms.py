"""The forms that a row can have, and the prompts that are built from them."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object, write_json
from gaudi_llm.arguments import FormName

Cells = Mapping[str, Any]
"""A row's `form`, with its `messages`, its `text`, or its `prompt`, `input` and `answer`.

A chat may also have `system`, `history` and `tools`.
"""

CHAT_FORMS = ("chat", "messages")  # those that use the chat template
FORMAT_VERSION = 1
_FILE_NAME = "prompt_form.json"

# The Stanford Alpaca format (Taori and others, 2023), to the letter: models and published figures depend on it.
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_WITH_INPUT = ", paired with an input that provides further context"
_ALPACA_REQUEST = ". Write a response that appropriately completes the request."
_SQL_PREAMBLE = "Write the SQL query that answers the question. The context describes the tables."


def prompt_text(cells: Cells) -> str:
    """What comes before the answer, in the forms that need no chat template."""
    prompt, extra = cells["prompt"], cells["input"]
    if cells["form"] == "alpaca":
        preamble = _ALPACA_TASK + _ALPACA_WITH_INPUT * bool(extra) + _ALPACA_REQUEST
        sections = [f"### Instruction:\n{prompt}", *([f"### Input:\n{extra}"] if extra else [])]
    elif cells["form"] == "sql":
        preamble, sections = _SQL_PREAMBLE, [f"### Question:\n{prompt}", f"### Context:\n{extra}"]
    else:
        return str(prompt)
    return "\n\n".join([preamble, *sections, "### Response:"])


def prompt_messages(cells: Cells) -> list[dict[str, str]]:
    """What comes before the answer, in the forms that use the chat template."""
    prompt, extra = cells["prompt"], cells["input"]
    if cells["form"] == "chat":
        return [{"role": "user", "content": f"{prompt}\n\n{extra}" if extra else prompt}]
    return [*([{"role": "system", "content": extra}] if extra else []), {"role": "user", "content": prompt}]


def save_form(folder: Path, form: FormName, now: datetime | None = None) -> None:
    """`now` is the time that the chat template was told, if it asked."""
    time = {"time": now.isoformat()} if now else {}
    write_json(folder / _FILE_NAME, {"format_version": FORMAT_VERSION, "form": form, **time})


def read_time(folder: Path) -> datetime | None:
    path = folder / _FILE_NAME
    saved = read_json_object(path).get("time") if path.is_file() else None
    try:
        return None if saved is None else datetime.fromisoformat(saved)
    except (TypeError, ValueError):
        raise UserError(f"{path} is damaged: its time is {saved!r}. Resume from another checkpoint.") from None


def read_form(folder: Path) -> FormName | None:
    """The form that the model in `folder` was trained on, if it says."""
    path = folder / _FILE_NAME
    if not path.is_file():
        return None
    saved = read_json_object(path)
    if saved.get("format_version") != FORMAT_VERSION or saved.get("form") not in get_args(FormName):
        raise UserError(f"{path} is damaged, or from a newer gaudi-llm. Upgrade, or delete it and name the form.")
    form: FormName = saved["form"]
    return form

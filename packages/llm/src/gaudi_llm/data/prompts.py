"""The prompts of `generate`: from the command line, a text file, a table or standard input."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.inputs import STANDARD_INPUT, has_table_name, read_text_inputs
from gaudi_core.data.rows import Column, Row, Sheet, Split
from gaudi_llm.arguments import FormName, GenerateArguments
from gaudi_llm.data.forms import Cells
from gaudi_llm.data.messages import RowError, holds_messages, read_messages, without_nulls
from gaudi_llm.data.reading import read_cell

_ONE_WORD = re.compile(r"\S+")
_WITH_EXTENSION = re.compile(r"[\w./~-]*\w\.[a-z]{2,5}")
_OF_CHATS = ("system", "history", "tools")
# The first that a table has holds its prompts. As in training, a text wins over the chat that it was made from.
_PROMPTS = ("instruction", "prompt", "question", "messages", "text", "conversations", "conversation", "chosen")
_CHATS = ("messages", "conversations", "conversation", "chosen")
_ANSWERS = ("output", "response", "completion", "answer", "chosen")


def prompt_source(args: GenerateArguments) -> str | None:
    """The file that holds the prompts, unless they are on the command line."""
    if args.prompt_file is not None:
        return args.prompt_file
    if args.prompts == [STANDARD_INPUT] or not (args.prompts or sys.stdin is None or sys.stdin.isatty()):
        return STANDARD_INPUT
    if not args.prompts:
        raise UserError("There is no prompt. Give some after the flags, in a --prompt_file, or on standard input.")
    for prompt in args.prompts:
        is_file = os.path.isfile(prompt)  # noqa: PTH113 (a Path raises for a long prompt)
        if has_table_name(prompt) and (is_file or _ONE_WORD.fullmatch(prompt)):
            raise UserError(
                f"The prompt {prompt!r} {'is' if is_file else 'looks like'} the name of a file. To read prompts from "
                "it, put --prompt_file before it. To have these very words answered, give them on standard input."
            )
        if is_file or _WITH_EXTENSION.fullmatch(prompt):
            notice(f"The prompt is the text {prompt!r}, and no file of that name is read. --prompt_file reads one.")
    for name in sorted(args.given_names() & {"instruction_column_name", "input_column_name", "encoding"}):
        notice(f"--{name} has no effect on prompts on the command line.")
    return None


def read_prompts(args: GenerateArguments, source: str | None) -> list[Row]:
    """Each row's `load` gives its `prompt` or its `messages`, and what else the table has of it."""
    if source is None:
        return [Row(f"Prompt {number}", {"prompt": each}.copy, "") for number, each in enumerate(args.prompts or (), 1)]
    if not (rows := read_text_inputs(source, _PromptReader(args), args.cache_dir, args.encoding)):
        name = "Standard input" if source == STANDARD_INPUT else source
        raise UserError(f"{name} holds no prompt. Give one on each line, or after the flags.")
    return rows


def in_form(cells: Cells, form: FormName, given_input: str) -> dict[str, Any]:
    """A row's cells as the encoder takes them. `given_input` is `--input`. Raises `RowError`."""
    own = cells.get("input")
    if "messages" in cells or form == "messages":
        if own and "messages" in cells:
            raise RowError("its input has no place among its messages")
        # A row's input is part of its question, and the flag is the system message.
        has_system = "messages" in cells and cells["messages"][0]["role"] == "system"
        system = cells.get("system") or ("" if has_system else given_input)
        return {**cells, "form": "messages" if "messages" in cells else "chat", "input": own or "", "system": system}
    if form != "chat" and (unused := [name for name in _OF_CHATS if cells.get(name)]):
        raise RowError(f"its {unused[0]} has no place in the {form} form, and needs --prompt_form chat")
    if own and form in ("text", "completion"):
        raise RowError(f"its input has no place in the {form} form, and needs another --prompt_form")
    return {**cells, "form": form, "input": own or given_input}


class _PromptReader:
    """The `Reader` for prompts. It takes the tables that training takes, with or without their answers."""

    layout = None

    def __init__(self, args: GenerateArguments) -> None:
        self._columns = {
            "prompt": Column.named(args.instruction_column_name, _PROMPTS, "--instruction_column_name"),
            "input": Column.named(args.input_column_name, ("input", "context"), "--input_column_name"),
            "answer": Column(_ANSWERS, ""),
        } | {name: Column((name,), "") for name in _OF_CHATS}

    def is_header(self, cells: Sequence[str]) -> bool:
        return bool(self._columns["prompt"].find(cells))

    def read_sheet(self, sheet: Sheet) -> Split:
        columns: dict[str, str] = {}
        for role, column in self._columns.items():
            spare = [name for name in sheet.columns if name not in columns.values()]
            if role == "prompt" or column.is_given or column.find(spare):
                columns[role] = column.require(spare, sheet.source)
        if unread := [repr(name) for name in sheet.columns if name not in columns.values()]:
            notice(f"The prompts are in {columns['prompt']!r}. Not read in {sheet.source}: {listing(unread)}.")
        rows, read = [], {role: sheet.read(name) for role, name in columns.items()}
        for index, (place, fault) in enumerate(zip(sheet.places, sheet.faults, strict=True)):
            values = {role: column[index] for role, column in read.items()}
            cells: dict[str, Any] = {}
            try:
                cells = _cells(values if sheet.arrow is None else without_nulls(values), columns)
            except RowError as error:
                fault = fault or str(error)
            if not (fault or "messages" in cells or cells["prompt"].strip()):
                if list(columns.values()) == ["text"]:  # a blank line
                    continue
                fault = f"its {columns['prompt']} is empty"
            rows.append(Row(f"{sheet.source}, {place}", cells.copy, "", fault))
        return Split(rows)


def _cells(values: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Raises `RowError`."""
    prompt, answer = values.get("prompt"), values.get("answer")
    cells = {
        role: read_cell(role, columns[role], values.get(role)) for role in ("input", *_OF_CHATS) if role in columns
    }
    with suppress(RowError):
        answer = read_messages(answer)[-1]["content"] if holds_messages(answer) else answer
    if holds_messages(prompt) or (Column(_CHATS, "").find([columns["prompt"]]) and prompt is not None):
        messages = read_messages(prompt)
        if messages[-1]["role"] == "assistant":  # the model is to give this one
            answer = messages.pop()["content"]
        if not messages:
            raise RowError("it has no message before its answer")
        cells |= {"messages": messages, "prompt": messages[-1]["content"]}
    else:
        cells["prompt"] = read_cell("prompt", columns["prompt"], prompt)
    # An answer is only shown, so a row may lack one.
    is_shown = isinstance(answer, str | int | float) and answer == answer and answer != ""
    return cells | ({"reference": read_cell("answer", "answer", answer)} if is_shown else {})

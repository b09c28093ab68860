"""Rows of text from tables, text files and data sets. Each row's `load` gives its `Cells`."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.rows import Column, Row, Split
from gaudi_core.data.tables import (
    JSON,
    MOST_CELL_CHARACTERS,
    PARQUET,
    Record,
    read_parquet,
    read_table,
    read_text,
    require_file,
)
from gaudi_llm.arguments import FormName, LoraArguments

_TEXT_FILES = (".txt", ".text")
_EXTENSIONS = (*JSON, ".csv", ".tsv", PARQUET, *_TEXT_FILES)
_KNOWN_COLUMNS = """These are read:
  instruction and output, with an optional input (--instruction_column_name and its like name others)
  prompt and completion
  messages
  question, context and answer, with --sql_prompt
  text (--text_column_name names another)"""


class TextReader:
    def __init__(self, args: LoraArguments) -> None:
        self._args = args
        self._forms = _candidate_forms(args)

    def read_file(self, path: Path) -> Split:
        require_file(path, _EXTENSIONS)
        if path.suffix.lower() == PARQUET:
            return self.read_arrow(read_parquet(path, self._args.cache_dir), str(path), path.parent)
        if path.suffix.lower() in _TEXT_FILES:
            lines = enumerate(io.StringIO(read_text(path), newline=None), 1)
            ending = "\n" * self._args.keep_linebreaks
            records = (Record(f"line {number}", {"text": line.rstrip("\n") + ending}) for number, line in lines)
            return self._rows(str(path), ["text"], records)
        table = read_table(path, lambda cells: self._find_form(cells) is not None, keep_spaces=True)
        return self._rows(str(path), table.columns, table.records)

    def read_folder(self, folder: Path) -> Split:
        raise UserError(f"{folder} holds images or audio. Give --dataset_name a data set of text.")

    def read_arrow(self, dataset: Any, source: str, folder: Path) -> Split:
        _, columns = self._choose_columns(source, dataset.column_names)
        table = dataset.with_format("arrow")[:].select(sorted(set(columns.values())))
        records = (Record(f"row {number}", values) for number, values in enumerate(table.to_pylist(), 1))
        return self._rows(source, dataset.column_names, records)

    def _find_form(self, names: Sequence[str]) -> FormName | None:
        for form, columns in self._forms.items():
            if all(column.find(names) for role, column in columns.items() if role != "input"):
                return form
        return None

    def _choose_columns(self, source: str, names: Sequence[str]) -> tuple[FormName, dict[str, str]]:
        form = next(iter(self._forms)) if len(self._forms) == 1 else self._find_form(names)
        if form is None:
            found = listing(list(map(repr, names)))
            raise UserError(f"{source} has the columns {found}, which make no known form. {_KNOWN_COLUMNS}")
        needs_input = form == "sql" or self._args.input_column_name
        columns = self._forms[form].items()
        return form, {
            role: column.require(names, source)
            for role, column in columns
            if role != "input" or needs_input or column.find(names)
        }

    def _rows(self, source: str, names: Sequence[str], records: Iterable[Record]) -> Split:
        form, columns = self._choose_columns(source, names)
        if form == "messages" and "tools" in names:
            notice(f"The tools column of {source} is not read. Put what the model needs of it in a system message.")
        rows = []
        for record in records:
            cells: dict[str, Any] = {"form": form, "input": ""}
            fault = record.fault
            try:
                cells |= {role: _cell(role, name, record.values) for role, name in columns.items()}
            except ValueError as error:
                fault = fault or str(error)
            if fault or form != "text" or cells["text"].strip():  # a blank line is no example
                rows.append(Row(f"{source}, {record.place}", cells.copy, form, fault))
        return Split(rows)


def _candidate_forms(args: LoraArguments) -> dict[FormName, dict[str, Column]]:
    """The forms that the flags allow, the first choice first, each with its columns by their roles."""

    def columns(prompt: str, extra: tuple[str, ...], answer: tuple[str, ...]) -> dict[str, Column]:
        return {
            "prompt": Column.named(args.instruction_column_name, (prompt,), "--instruction_column_name"),
            "input": Column.named(args.input_column_name, extra, "--input_column_name"),
            "answer": Column.named(args.output_column_name, answer, "--output_column_name"),
        }

    alpaca = columns("instruction", ("input", "context"), ("output", "response"))
    text = {"text": Column.named(args.text_column_name, ("text",), "--text_column_name")}
    if args.text_column_name:
        return {"text": text}
    if args.chat_prompt:
        return {"chat": alpaca}
    if args.sql_prompt:
        return {"sql": columns("question", ("context",), ("answer",))}
    if args.instruction_column_name or args.input_column_name or args.output_column_name:
        return {"alpaca": alpaca}
    return {
        "alpaca": alpaca,
        "completion": {"prompt": Column(("prompt",), "its header"), "answer": Column(("completion",), "its header")},
        "messages": {"messages": Column(("messages",), "its header")},
        "text": text,
    }


def _cell(role: str, name: str, values: Mapping[str, Any]) -> Any:
    """Raises ValueError with the row's fault."""
    value = values.get(name)
    if value is None or value != value:  # NaN is how some writers mark a missing value
        if role == "input":
            return ""
        raise ValueError(f"it has no {name}")
    if role == "messages":
        return _messages(value)
    if not isinstance(value, str | int | float):
        raise ValueError(f"its {name} is not text")
    return _encodable(str(value), name)


def _messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):  # in a CSV
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("its messages are not JSON") from None
    if not (value and isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise ValueError("its messages are not a list of objects")
    for number, message in enumerate(value, 1):
        if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
            raise ValueError(f"its message {number} needs a role and a content that are text")
        _encodable(message["content"], f"message {number}")
    # Arrow gives every message the keys of all, and templates ask whether a key is there.
    return [{key: item for key, item in message.items() if item is not None} for message in value]


def _encodable(text: str, name: str) -> str:
    if len(text) > MOST_CELL_CHARACTERS:
        raise ValueError(f"its {name} has over {MOST_CELL_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"its {name} holds half of a surrogate pair, which is no character") from None
    return text

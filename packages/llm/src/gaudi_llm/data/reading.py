"""Rows of text from tables, text files and data sets. Each row's `load` gives its `Cells`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.rows import Column, Row, Sheet, Split
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.data.messages import (
    RowError,
    checked_text,
    holds_messages,
    read_history,
    read_messages,
    read_objects,
    without_nulls,
)
from gaudi_llm.data.pairs import SIDES, pair_cells
from gaudi_llm.data.tokens import COLUMNS, token_cells
from gaudi_llm.trl_arguments import DpoArguments

_KNOWN_COLUMNS = """These are read:
  instruction and output, with an optional input
    (--instruction_column_name, --output_column_name and --input_column_name name others)
  prompt and completion, as text or as messages
  messages or conversations
  question, context and answer, with --sql_prompt
  text (--text_column_name names another)
  input_ids, with optional labels and attention_mask
  chosen and rejected, by gaudi-llm dpo"""
_OPTIONAL = ("input", "system", "history", "tools", "labels", "attention_mask", "opening")
_Layouts = list[tuple[str, dict[str, Column]]]
_NESTED: dict[str, Callable[[Any], Any]] = {
    "messages": read_messages,
    "history": read_history,
    "tools": partial(read_objects, name="tools"),
}


class TextReader:
    """The `Reader` for text."""

    layout = None

    def __init__(self, args: TuningArguments) -> None:
        self._args = args
        self._forms = _candidate_forms(args)

    def is_header(self, cells: Sequence[str]) -> bool:
        return self._find_form(cells) is not None

    def _find_form(self, names: Sequence[str]) -> tuple[str, dict[str, Column]] | None:
        for form, columns in self._forms:
            if all(column.find(names) for role, column in columns.items() if role not in _OPTIONAL):
                return form, columns
        return None

    def _choose_columns(self, source: str, names: Sequence[str]) -> tuple[str, dict[str, str]]:
        layout = self._forms[0] if len(self._forms) == 1 else self._find_form(names)
        if layout is None:
            found = listing(list(map(repr, names)))
            raise UserError(f"{source} has the columns {found}, which make no known form. {_KNOWN_COLUMNS}")
        form, columns = layout
        named = {"input": form == "sql" or self._args.input_column_name, "opening": self._args.instruction_column_name}
        return form, {
            role: column.require(names, source)
            for role, column in columns.items()
            if role not in _OPTIONAL or named.get(role) or column.find(names)
        }

    def read_sheet(self, sheet: Sheet) -> Split:
        source, names = sheet.source, sheet.columns
        form, columns = self._choose_columns(source, names)
        if unread := [name for name in names if name not in columns.values()]:
            cure = " --chat_prompt reads system and history." * (
                form == "alpaca" and bool({"system", "history"} & {*unread})
            )
            sheet.notice(
                f"The {form} form does not read these columns of {source}: {listing(list(map(repr, unread)))}.{cure}"
            )
        rows = []
        read = {name: sheet.read(name) for name in set(columns.values())}
        for index, (place, fault) in enumerate(zip(sheet.places, sheet.faults, strict=True)):
            values = {name: column[index] for name, column in read.items()}
            values = values if sheet.arrow is None else without_nulls(values)
            cells: dict[str, Any] = {"form": form, "input": "", "runs_on": self._args.runs_text_on}
            try:
                cells |= _cells(form, columns, values, self._args.chat_prompt)
            except RowError as error:
                fault = fault or str(error)
            # A blank line is no example.
            if fault or form != "text" or (cells["text"] if cells["runs_on"] else cells["text"].strip()):
                rows.append(Row(f"{source}, {place}", cells.copy, cells["form"], fault))
        return Split(rows)


def _candidate_forms(args: TuningArguments) -> _Layouts:
    """The forms that the flags allow, the first choice first, each with its columns by their roles."""

    def columns(prompt: str, extra: tuple[str, ...], answer: tuple[str, ...]) -> dict[str, Column]:
        return {
            "prompt": Column.named(args.instruction_column_name, (prompt,), "--instruction_column_name"),
            "input": Column.named(args.input_column_name, extra, "--input_column_name"),
            "answer": Column.named(args.output_column_name, answer, "--output_column_name"),
        }

    alpaca = columns("instruction", ("input", "context"), ("output", "response"))
    text = {"text": Column.named(args.text_column_name, ("text",), "--text_column_name")}
    around = _by_header("system", "history", "tools")
    if isinstance(args, DpoArguments):
        usual = "prompt", "question", "instruction"
        opening = Column.named(args.instruction_column_name, usual, "--instruction_column_name")
        return [("pair", {"opening": opening} | _by_header(*SIDES) | around)]
    if args.text_column_name:
        return [("text", text)]
    if args.chat_prompt:
        return [("chat", alpaca | around)]
    if args.sql_prompt:
        return [("sql", columns("question", ("context",), ("answer",)))]
    if args.instruction_column_name or args.input_column_name or args.output_column_name:
        return [("alpaca", alpaca)]
    return [
        ("alpaca", alpaca),
        ("completion", _by_header("prompt") | {"answer": Column(("completion",), "")}),
        ("messages", _by_header("messages") | around),
        ("text", text),  # beside a text, "conversation" may be an id, or the chat that the text was made from
        ("messages", {"messages": Column(("conversations", "conversation"), "")} | around),
        ("tokens", _by_header(*COLUMNS)),
    ]


def _by_header(*names: str) -> dict[str, Column]:
    return {name: Column((name,), "") for name in names}


def _cells(form: str, columns: Mapping[str, str], values: Mapping[str, Any], as_chat: bool) -> dict[str, Any]:
    """Raises `RowError`."""
    if form == "tokens":
        return token_cells({role: values.get(name) for role, name in columns.items()})
    turns = [role for role in ("prompt", "answer", "opening", *SIDES) if form in ("completion", "pair")]
    chats = {role: read_messages(each) for role in turns if holds_messages(each := values.get(columns.get(role, "")))}
    if form == "completion" and len(chats) == 2:
        prompt = [each | {"is_prompt": True} for each in chats["prompt"]]
        return {"form": "messages", "messages": prompt + chats["answer"]}
    chats = chats if form == "pair" else {}
    cells = {role: chats.get(role) or read_cell(role, name, values.get(name)) for role, name in columns.items()}
    return pair_cells(cells, as_chat) if form == "pair" else cells


def read_cell(role: str, name: str, value: Any) -> Any:
    # NaN is how some writers mark a missing value.
    if value is None or value != value or (role in _OPTIONAL and value in ("", [])):
        if role in _OPTIONAL:
            return ""
        raise RowError(f"it has no {name}")
    if role in _NESTED:
        return _NESTED[role](value)
    if not isinstance(value, str | int | float):
        raise RowError(f"its {name} is not text")
    return checked_text(str(value), name)

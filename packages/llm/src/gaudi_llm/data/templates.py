"""What a chat template makes of a chat: its text, where the answers lie in it, and what it has left out.

Templates are programs. They may drop or move parts, and may write a turn differently once another follows it.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import dropwhile, takewhile
from os.path import commonprefix
from typing import Any

import jinja2

from gaudi_core.common.errors import UserError, first_line
from gaudi_llm.data.messages import Message, RowError

Span = tuple[int, int]
"""Of characters."""

_MARK = "\ue000"  # of private use, and so in no text
_REASONING = ("reasoning_content", "reasoning", "thinking")
_LABEL = "zq{}qz"  # survives JSON
_TAG = re.compile(r"(<[^<>\s]*>|\[/?[A-Z_]+\])")
_HALF_TAG = re.compile(r"<[^<>]*\Z")
_PROBE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
# Hides transformers' clock. A template is given data and no functions. One line, so that errors keep their line.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set clock = namespace(text=format) %}{% for code, value in clock_codes %}"
    "{% set clock.text = clock.text.replace(code, value) %}{% endfor %}{{ clock.text }}{% endmacro %}{{ '' }}"
)


@dataclass
class Template:
    tokenizer: Any
    stop_ids: set[int]
    now: datetime
    """Some templates write the date. It must stay the same through a run and its resumes."""

    def apply(self, messages: Sequence[Message], tools: Any = None, opens_answer: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"Chat needs a chat template, and the tokenizer of {self.tokenizer.name_or_path} has none. "
                "Use the model's instruction-tuned version, or name a template with --chat_template."
            )
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
        except ValueError as error:
            raise UserError("None of the tokenizer's chat templates is its default. Give --chat_template.") from error
        clock = {"chat_template": _CLOCK + source, "clock_codes": self._codes} if "strftime_now" in source else {}
        options = {"tools": tools, "add_generation_prompt": opens_answer, "tokenize": False, **clock}
        try:
            with suppress(TypeError):  # a few join the arguments of a call to their text
                return str(self.tokenizer.apply_chat_template(list(messages), **options))
            as_text = [_with_calls(each, arguments=partial(json.dumps, ensure_ascii=False)) for each in messages]
            return str(self.tokenizer.apply_chat_template(as_text, **options))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is faulty in line {error.lineno}: {first_line(error)}") from error
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowError(f"the chat template refuses it ({first_line(error)})") from error

    @cached_property
    def _codes(self) -> list[tuple[str, str]]:
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFGhHIjmMpSTuUVwWxXyYzZ"]
        return [(code, self.now.strftime(code)) for code in codes]

    @cached_property
    def turn_ends(self) -> set[int]:
        """The ids at which an answer is over. A base model may declare no other than the end of a document."""
        try:
            tail = self.apply(_PROBE).partition(_MARK)[2] if self.tokenizer.chat_template else ""
        except RowError:
            tail = ""
        ids = self.tokenizer(tail, add_special_tokens=False)["input_ids"]
        added = [each for each in ids if each in self.tokenizer.added_tokens_decoder and self._text(each).strip()]
        return self.stop_ids | set(added[:1] if self.stop_ids.isdisjoint(ids) else ())

    def _text(self, token: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token))

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What opens an answer and what closes it, where more turns follow."""
        with suppress(RowError):
            asked, opened = self.apply(_PROBE[:1]), self.apply(_PROBE[:1], opens_answer=True)
            before, _, after = self.apply([*_PROBE, _PROBE[0]]).partition(_MARK)
            opening = _common(opened, before)[len(_common(asked, opened)) :]
            closing = _common(after, self.apply(_PROBE).partition(_MARK)[2])
            # A last turn may end in another tag than the others.
            closing = _HALF_TAG.sub("", closing).rstrip() or (closing.strip() and "".join(after.partition(">")[:2]))
            return _HALF_TAG.sub("", opening), closing
        return "", ""

    def answer_spans(self, text: str, messages: Sequence[Message], tools: Any) -> Iterator[tuple[Message, Span]]:
        """Each answer, from after its heading through the end of its turn. A tool's result may cut it in two."""
        end = 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                span = self._as_last_turn(text, messages[: index + 1], tools)
                start, end = span or self._by_change(text, messages, index, tools, end)
                results = takewhile(lambda at: messages[at]["role"] == "tool", range(index + 1, len(messages)))
                for first, last in sorted(self._place(text, messages, at, tools) for at in results):
                    if start <= first < end:
                        yield message, (start, first)
                        start = min(last, end)
                yield message, (start, end)

    def _as_last_turn(self, text: str, messages: Sequence[Message], tools: Any) -> Span | None:
        """If the chat up to there is written as the start of the whole."""
        with suppress(RowError):
            before = self.apply(messages[:-1], tools, opens_answer=True) if messages[:-1] else ""
            through = self.apply(messages, tools).rstrip()
            if before and through.startswith(before.rstrip()) and text.startswith(through):
                return len(before), len(through)
        return None

    def _by_change(self, text: str, messages: Sequence[Message], index: int, tools: Any, earliest: int) -> Span:
        """The answer is what changes when it is changed, with the frame round that."""
        start, end = self._place(text, messages, index, tools)
        if start == end or start < earliest:
            raise RowError(f"the chat template gives its message {index + 1} no place of its own")
        opening, closing = self._frame
        limit = self._place(text, messages, index + 1, tools)[0] if messages[index + 1 :] else len(text)
        if opening and (found := text.rfind(opening, earliest, start)) >= 0:
            start = found + len(opening)
        elif messages[index].get("tool_calls"):  # they begin where a plain answer would
            later = dropwhile(lambda each: each["role"] != "user", messages[index:])
            plain = self.apply([*messages[:index], _PROBE[1], *later], tools)
            asked = self._place(text, messages, index - 1, tools)[1] if index else 0
            if max(earliest, asked) <= (begins := len(_HALF_TAG.sub("", _common(text, plain)))):
                start = min(start, begins)
        closers = filter(None, [closing, *map(self._text, self.turn_ends)])
        if ends := [at + len(each) for each in closers if (at := text.find(each, end, limit)) >= 0]:
            return start, min(ends)
        # Some turns have no end of their own, such as a call whose result follows in the same turn.
        through = self.apply(messages[: index + 1], tools)
        tail = through[self._place(through, messages[: index + 1], index, tools)[1] :]
        return start, end + len(_HALF_TAG.sub("", _common(text[end:], tail)).rstrip())

    def _place(self, text: str, messages: Sequence[Message], index: int, tools: Any) -> Span:
        other = self.apply([*messages[:index], _changed(messages[index]), *messages[index + 1 :]], tools)
        text, other = text.rstrip(), other.rstrip()
        start = len(_common(text, other))
        return start, len(text) - len(_common(text[start:][::-1], other[start:][::-1]))

    def losses(self, messages: Sequence[Message], tools: Any) -> Iterator[str]:
        """What of a chat is missing from its text. Raises `RowError` for an answer of which nothing is there."""
        parts: list[tuple[int, str]] = []  # each is labelled with its number, as its words may be elsewhere too

        def label(index: int, name: str, text: str) -> str:
            pieces = _TAG.split(text)
            reasons_until = max((at for at, each in enumerate(pieces) if each == "</think>"), default=0)
            for at in range(0, len(pieces), 2):
                pieces[at], found = re.subn(r"(?=\w)", _LABEL.format(len(parts)), pieces[at], count=1)
                parts.extend([(index, "the reasoning" if at < reasons_until else name)] * found)
            answer = "".join(pieces[reasons_until + bool(reasons_until) :])
            if answer.strip() and not re.search(_LABEL.format(r"\d+"), answer):  # only tags or symbols
                pieces.append(_LABEL.format(len(parts)))
                parts.append((index, name))
            return "".join(pieces)

        labelled = []
        for index, message in enumerate(messages):
            texts = {key: message[key] for key in ("content", *_REASONING) if isinstance(message.get(key), str)}
            texts = {
                key: label(index, "the text" if key == "content" else "the reasoning", texts[key]) for key in texts
            }
            labelled.append(_with_calls(message, name=partial(label, index, "the tool calls")) | texts)
        text = self.apply(labelled, tools)
        kept = {int(number) for number in re.findall(_LABEL.format(r"(\d+)"), text, re.IGNORECASE)}
        shown = {index for number, (index, _) in enumerate(parts) if number in kept}
        for index, name in dict.fromkeys(part for number, part in enumerate(parts) if number not in kept):
            if (role := messages[index]["role"]) == "assistant" and index not in shown:
                raise RowError(f"the chat template leaves out {name} of its message {index + 1}, which is an answer")
            yield f"{name} of a message with the role {role!r}"
        if tools and self.apply(labelled, [*tools, *tools]) == text:
            yield "the list of tools"


def _common(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def _marked(text: str) -> str:
    return _MARK + text


def _changed(message: Message) -> Message:
    """A message of the same build, with no text in common."""
    changed = _with_calls(message, name=_marked, arguments=lambda _: {_MARK: _MARK})
    changed = changed | {key: _MARK for key in ("content", *_REASONING) if message.get(key)}
    return changed if changed != message else message | {"content": _MARK}


def _with_calls(message: Message, **changes: Callable[[Any], Any]) -> Message:
    calls = [
        each | {"function": each["function"] | {key: change(each["function"][key]) for key, change in changes.items()}}
        for each in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message

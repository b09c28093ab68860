"""Chats as people store them, brought into the one form that chat templates take. All raise a row's `RowError`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gaudi_core.data.tables import MOST_CELL_CHARACTERS

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_SAME_ROLES = ("system", "user", "assistant", "tool")


class RowError(ValueError):
    """What is wrong with one row."""


def checked_text(text: str, name: str) -> str:
    if len(text) > MOST_CELL_CHARACTERS:
        raise RowError(f"its {name} has over {MOST_CELL_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(f"its {name} holds half of a surrogate pair, which is no character") from None
    return text


def without_nulls(value: Any) -> Any:
    """For a table's structs, which Arrow gives the keys of all others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def parsed(value: Any, name: str) -> Any:
    """CSV cells and some Parquet columns hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError(f"its {name} are not JSON") from None


def read_objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value, name)
    objects: list[Any] = [parsed(each, name) for each in value] if isinstance(value, list) else [None]
    if not all(isinstance(each, dict) for each in objects):
        raise RowError(f"its {name} are not a list of objects")
    checked_text(json.dumps(objects, ensure_ascii=False, default=str), f"list of {name}")
    return objects


def read_messages(value: Any) -> list[Message]:
    if not (objects := read_objects(value, "messages")):
        raise RowError("its messages are not a list of objects")
    return [_message(each, f"message {number}") for number, each in enumerate(objects, 1)]


def holds_messages(value: Any) -> bool:
    with suppress(RowError):
        return isinstance(value, list) or ('"role"' in str(value) and bool(read_messages(value)))
    return False


def read_history(value: Any) -> list[Message]:
    """Earlier turns, as pairs of a question and its answer, or as messages."""
    turns = parsed(value, "earlier turns")
    if not (isinstance(turns, list) and all(isinstance(each, list) and len(each) == 2 for each in turns)):
        return read_messages(turns)
    pairs = [
        {"role": role, "content": text}
        for each in turns
        for role, text in zip(("user", "assistant"), each, strict=True)
    ]
    return read_messages(pairs) if pairs else []


def _message(given: Mapping[str, Any], name: str) -> Message:
    # Templates ask whether a key is there.
    message = {
        key if _KEYS.get(key) in given else _KEYS.get(key, key): item for key, item in given.items() if item is not None
    }
    role = message.get("role")
    if role == "function_call":
        calls = parsed(message.pop("content", None), f"{name}'s calls")
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if single := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [single]
    if calls := message.pop("tool_calls", None):
        message = {"content": ""} | message | {"tool_calls": list(map(_call, read_objects(calls, f"{name}'s calls")))}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "".join(_part_text(each, name) for each in parts)
    if not (isinstance(role, str) and isinstance(message.get("content"), str)):
        raise RowError(f"its {name} needs a role and a content that are text")
    if message.get("weight", 1) not in (0, 1):
        raise RowError(f"its {name} has the weight {message['weight']!r}, and only 0 and 1 are known")
    return message | {"role": _ROLES.get(role.lower(), role.lower() if role.lower() in _SAME_ROLES else role)}


def _part_text(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise RowError(f"its {name} has a part of type {kind!r}, and only text is trained on")
    return text


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's files hold the arguments as JSON text, which most templates would quote a second time."""
    if "function" not in call:
        ids = {"id": call["id"]} if "id" in call else {}
        call = ids | {"type": "function", "function": call}
    if not (isinstance(function := call["function"], dict) and isinstance(function.get("name"), str)):
        raise RowError("one of its tool calls has no name")
    arguments = parsed(next(filter(None, map(function.get, _ARGUMENTS)), {}), "call's arguments")
    checked_text(json.dumps(arguments, ensure_ascii=False, default=str), "tool call")
    others = {key: item for key, item in function.items() if key not in _ARGUMENTS}
    return call | {"function": others | {"arguments": arguments}}

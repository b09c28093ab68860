"""Typed arguments: dataclass fields that carry their own help, limits and old spellings."""

import math
import types
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from gaudi_core.common.console import keep_secret, notice
from gaudi_core.common.errors import UserError

__all__ = ["REQUIRED", "Arguments", "flag", "ignored", "refused", "with_default"]

REQUIRED: Any = MISSING
TYPED_ATTRIBUTE = "_typed"
_ACCEPTED_TYPES: dict[type, type] = {bool: bool, int: Integral, float: Real, str: str}


@dataclass(frozen=True)
class FlagInfo:
    help: str
    aliases: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    positional: bool = False
    secret: bool = False
    hpu_only: bool = False
    kind: Literal["active", "ignored", "refused"] = "active"


class _Help(str):
    """Carries a `FlagInfo` under the one metadata key that transformers' `HfArgumentParser` also accepts."""

    info: FlagInfo


def flag(default: Any, help: str, **info: Any) -> Any:
    """A field of an `Arguments` class. `info` takes the fields of `FlagInfo`."""
    text = _Help(help.replace("%", "%%"))
    text.info = FlagInfo(help, **info)
    return field(default=default, metadata={"help": text}, repr=not text.info.secret)


def with_default(owner: type["Arguments"], name: str, default: Any) -> Any:
    """The flag `name` of `owner`, for a subclass in which it has another default."""
    return field(default=default, metadata=owner.__dataclass_fields__[name].metadata)


def ignored(reason: str, **info: Any) -> Any:
    """A flag that is accepted for old commands' sake, and announced as having no effect."""
    return flag(None, reason, kind="ignored", **info)


def refused(default: Any, reason: str, **info: Any) -> Any:
    """A flag that would change the result and is not supported, so only its default is accepted."""
    return flag(default, reason, kind="refused", **info)


@dataclass(frozen=True)
class Flag:
    """One field, as the parser and the checks see it."""

    name: str
    default: Any
    info: FlagInfo
    type: type
    choices: tuple[str, ...]
    is_list: bool
    group: str

    def check(self, value: Any) -> None:
        if value is None or value == self.default:
            return
        if self.info.kind == "refused":
            if value != "" and value != [""]:
                raise UserError(f"--{self.name} is not supported: {self.info.help}. Remove the flag.")
        elif not self.is_list and not isinstance(value, _ACCEPTED_TYPES.get(self.type, object)):
            raise UserError(f"--{self.name} must be of type {self.type.__name__}, got {value!r}.")
        elif self.choices and value not in self.choices:
            raise UserError(f"--{self.name} must be one of {', '.join(self.choices)}, got {value!r}.")
        elif self.type is float and not math.isfinite(value):
            raise UserError(f"--{self.name} must be a finite number, got {value}.")
        elif self.info.minimum is not None and value < self.info.minimum:
            raise UserError(f"--{self.name} must be at least {self.info.minimum}, got {value}.")
        elif self.info.maximum is not None and value > self.info.maximum:
            raise UserError(f"--{self.name} must be at most {self.info.maximum}, got {value}.")


@dataclass(kw_only=True)
class Arguments:
    """The base of all argument classes. Each subclass is a group in `--help`, titled by its docstring."""

    def __post_init__(self) -> None:
        for entry in self.flags():
            if entry.info.secret:
                keep_secret(str(getattr(self, entry.name)))
            entry.check(self._value(entry.name))

    def _value(self, name: str) -> Any:
        """A flag as it was given, where reading the attribute would do more."""
        return getattr(self, name)

    @classmethod
    def flags(cls) -> list[Flag]:
        hints = get_type_hints(cls)
        declared = {entry.name: entry for entry in fields(cls)}
        found: dict[str, Flag] = {}
        for owner in cls.__mro__:
            for name in vars(owner).get("__annotations__", {}):
                if name in declared and name not in found:
                    entry, title = declared[name], (owner.__doc__ or "").partition("\n")[0].rstrip(".")
                    text = entry.metadata.get("help", "")  # a user's subclass may have plain fields
                    info = text.info if isinstance(text, _Help) else FlagInfo(text)
                    found[name] = Flag(name, entry.default, info, *_unwrap(hints[name]), title)
        return list(found.values())

    def changed_flags(self) -> list[Flag]:
        return [entry for entry in self.flags() if self._value(entry.name) != entry.default]

    def given_names(self) -> set[str]:
        """The flags that the user gave, also at their defaults."""
        return {entry.name for entry in self.changed_flags()} | set(getattr(self, TYPED_ATTRIBUTE, ()))

    def announce_ignored(self) -> None:
        for entry in self.changed_flags():
            if entry.info.kind == "ignored":
                notice(f"--{entry.name} has no effect: {entry.info.help}.")

    def to_dict(self) -> dict[str, Any]:
        """Every value but the secret ones."""
        return {entry.name: self._value(entry.name) for entry in self.flags() if not entry.info.secret}


def _unwrap(hint: Any) -> tuple[type, tuple[str, ...], bool]:
    """The type of one value, its choices, and whether the flag takes several values."""
    if get_origin(hint) in (Union, types.UnionType):
        hint = get_args(hint)[0]
    if get_origin(hint) is Literal:
        return str, get_args(hint), False
    if get_origin(hint) is list:
        return get_args(hint)[0], (), True
    return get_origin(hint) or hint, (), False

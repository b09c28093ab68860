"""Fitting our flags to transformers' `HfArgumentParser`, which reads a class's dataclass fields."""

import copy
import inspect
from collections.abc import Collection
from dataclasses import Field
from types import MappingProxyType
from typing import Any

from gaudi_core.config.flags import Arguments


class _Yielding(Field):  # type: ignore[type-arg]
    """A field that the parser passes over when another of its dataclasses has one of that name.

    The parser fails on such a pair, and tells a field nothing about itself, so it is found among the callers.
    """

    __slots__ = ()

    @property
    def init(self) -> bool:
        frame: Any = inspect.currentframe()
        for _ in range(2):  # before Python 3.12, a comprehension has a frame of its own
            frame = frame.f_back or frame
            if frame.f_globals.get("__name__") == "transformers.hf_argparser" and "self" in frame.f_locals:
                kinds = frame.f_locals["self"].dataclass_types
                return all(isinstance(kind.__dataclass_fields__.get(self.name, self), _Yielding) for kind in kinds)
        return True

    @init.setter
    def init(self, value: bool) -> None:
        pass


def fit_to_parser(kind: type[Arguments], yielding: Collection[str]) -> None:
    """The `yielding` flags, and those without an effect, give way to a script's own."""
    for entry in kind.flags():
        field = copy.copy(kind.__dataclass_fields__[entry.name])  # the commands' classes share it
        options: dict[str, Any] = {"aliases": [f"--{alias}" for alias in entry.info.aliases]}
        if entry.type is bool:  # it would demand a value for a switch whose default is None
            options |= {"nargs": "?", "const": True}
        # A copy of the options goes to the switch's --no_ form, which takes none of these.
        if field.default is not True:
            field.metadata = MappingProxyType({**field.metadata, **options})
        if entry.name in yielding or entry.info.kind != "active":
            field.__class__ = _Yielding
        kind.__dataclass_fields__[entry.name] = field

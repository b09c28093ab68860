"""From a command line in optimum-habana's syntax to an `Arguments` instance."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from gaudi_core.common.errors import UserError, listing, suggestion
from gaudi_core.common.files import read_json_object
from gaudi_core.config.flags import REQUIRED, TYPED_ATTRIBUTE, Arguments, Flag

ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_KIND_TITLES = {"ignored": "Accepted, with no effect", "refused": "Not supported"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def parse(kind: type[ArgumentsT], words: Sequence[str], program: str, description: str = "") -> ArgumentsT:
    flags = kind.flags()
    if len(words) == 1 and words[0].lower().endswith(".json") and not words[0].startswith("-"):
        words = _words_from_json(Path(words[0]))
    parser = _build_parser(flags, program, description)
    typed = vars(parser.parse_intermixed_args(_spell_out(words, flags, program)))
    arguments = kind(**typed)
    setattr(arguments, TYPED_ATTRIBUTE, set(typed))
    return arguments


def _boolean(word: str) -> bool:
    if word.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, got {word!r}")
    return _BOOLEANS[word.lower()]


def _build_parser(flags: list[Flag], program: str, description: str) -> _Parser:
    operands = "".join(f" {entry.name.upper()}..." for entry in flags if entry.info.positional)
    parser = _Parser(
        prog=program,
        usage=f"{program} [flags]{operands}",
        description=description,
        epilog="A switch takes an optional true or false, and has a --no_ form. Hyphens may replace underscores, "
        "and a unique prefix is enough. One .json file may stand for all the flags.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    groups: dict[str, Any] = {}
    for entry in sorted(flags, key=lambda entry: entry.info.kind):
        title = _KIND_TITLES.get(entry.info.kind, entry.group)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        options: dict[str, Any] = {"help": _help(entry), "type": entry.type, "nargs": "+" if entry.is_list else None}
        if entry.info.positional:
            groups[title].add_argument(entry.name, **options | ({} if entry.default is REQUIRED else {"nargs": "*"}))
            continue
        if entry.type is bool:
            options |= {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
        elif entry.is_list:  # see _spell_out
            options |= {"type": json.loads, "nargs": None, "metavar": "TEXT..."}
        else:
            options["type"] = str.lower if entry.choices else str if entry.type is dict else entry.type
            options["metavar"] = "|".join(entry.choices) or {int: "N", float: "X"}.get(entry.type, "TEXT")
        groups[title].add_argument(f"--{entry.name}", required=entry.default is REQUIRED, **options)
    return parser


def _help(entry: Flag) -> str:
    text = entry.info.help
    if entry.info.kind == "active" and entry.default not in (None, REQUIRED) and entry.default is not False:
        text += f" (default: {entry.default})"
    if entry.info.aliases:
        text += f" (also {', '.join(f'--{alias}' for alias in entry.info.aliases)})"
    return text.replace("%", "%%")


def _spell_out(words: Sequence[str], flags: list[Flag], program: str) -> list[str]:
    """Replace hyphenated names, old spellings, prefixes and `--no_` forms with each flag's own name."""
    named = [entry for entry in flags if not entry.info.positional]
    names = {name: entry for entry in named for name in (entry.name, *entry.info.aliases)}
    negated = {f"no_{name}": entry for name, entry in names.items() if entry.type is bool}
    spelled: list[str] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            return [*spelled, word, *rest]
        if not word.startswith("--") or word == "--help":
            spelled.append(word)
            continue
        typed, equals, value = word[2:].partition("=")
        name = _full_name(typed.replace("-", "_"), negated | names, program)
        following = rest[0].lower() if rest else ""
        if name not in names:
            if equals:
                raise UserError(f"--{name} takes no value. Write --{negated[name].name} true or false.")
            spelled.append(f"--{negated[name].name}=false")
        elif names[name].is_list:
            # As one word, because argparse would take an item such as "-;" for a flag.
            items = [value] if equals else []
            while rest and not re.match(r"--\w", rest[0]):
                items.append(rest.pop(0))
            if not items:
                raise UserError(f"--{name} needs at least one value.")
            spelled.append(f"--{names[name].name}={json.dumps(items)}")
        elif names[name].type is bool and not equals and len(named) < len(flags) and following not in _BOOLEANS:
            spelled.append(f"--{names[name].name}=true")  # the next word is an operand, not this switch's value
        else:
            spelled.append(f"--{names[name].name}{equals}{value}")
    return spelled


def _full_name(typed: str, known: dict[str, Flag], program: str) -> str:
    if typed in known:
        return typed
    matches = {known[name].name: name for name in known if name.startswith(typed)}
    # A flag that is known only to be refused does not take a prefix away.
    matches = {own: name for own, name in matches.items() if known[name].info.kind != "refused"} or matches
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        raise UserError(f"--{typed} is ambiguous. Write one of {listing([f'--{name}' for name in matches.values()])}.")
    raise UserError(f"Unknown flag --{typed}.{suggestion(typed, known, '--') or f' See {program} --help.'}")


def _words_from_json(path: Path) -> list[str]:
    words = []
    for name, value in read_json_object(path).items():
        if isinstance(value, float) and value.is_integer():
            words.append(f"--{name}={int(value)}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            words.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
    return words

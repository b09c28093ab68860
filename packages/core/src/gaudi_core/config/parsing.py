"""From a command line in optimum-habana's syntax to an `Arguments` instance."""

import argparse
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing, suggestion
from gaudi_core.config.config_file import SUFFIXES, names_a_model_config, read_settings
from gaudi_core.config.flags import REQUIRED, TYPED_ATTRIBUTE, Arguments, Flag

ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_KIND_TITLES = {"ignored": "Accepted, with no effect", "refused": "Not supported"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help_all.")


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """An example keeps its lines."""
        fill = super()._fill_text
        return "\n\n".join(each if each.startswith(" ") else fill(each, width, indent) for each in text.split("\n\n"))


def parse(kind: type[ArgumentsT], words: Sequence[str], program: str, description: str = "") -> ArgumentsT:
    flags = kind.flags()
    has_operands = any(entry.info.positional for entry in flags)
    if words and words[0].lower().endswith(SUFFIXES) and words[0][0] != "-" and (len(words) == 1 or not has_operands):
        words = ["--config", *words]
    spelled, sources = _spell_out(words, flags, program)
    settings = {name: word for source in sources for name, word in _spell_file(source, flags, program).items()}
    from_files = filter(None, settings.values())
    # Of a flag that stands twice, the later value counts.
    typed = vars(_build_parser(flags, program, description).parse_intermixed_args([*from_files, *spelled]))
    arguments = kind(**typed)
    setattr(arguments, TYPED_ATTRIBUTE, set(typed))
    return arguments


def _spell_file(source: str, flags: list[Flag], program: str) -> dict[str, str]:
    origin = "--config" if source.startswith("{") else source
    return spell_settings(read_settings(source, flags), flags, program, origin)


def spell_settings(settings: Mapping[str, Any], flags: list[Flag], program: str, origin: str) -> dict[str, str]:
    """Each flag's word, as `_spell_out` would give it, or "" for its default. A mistake is told with its `origin`."""
    names = _names(flags)
    parser = _build_parser([replace(entry, default=None) for entry in flags if not entry.info.positional], program, "")
    is_lenient = origin.lower().endswith(".json")  # such files have always run with these flaws
    words: dict[str, str] = {}
    for key, value in settings.items():
        name, is_empty = key.removeprefix("--").replace("-", "_"), value is None or value == []
        if name not in names and is_empty and is_lenient:
            notice(f"{origin}: {key} has no value and is no flag, so it has no effect.")
            continue
        if not any(each.startswith(name) for each in names):
            raise UserError(f"{origin} has the unknown key {key}.{suggestion(name, names) or _see_all(program)}")
        try:
            entry = names[_full_name(name, names, program)]
            if is_empty:
                words.setdefault(entry.name, "")
                continue
            values = [_as_word(each) for each in (value if isinstance(value, list) else [value])]
            if len(values) > 1 and not entry.is_list:
                raise UserError(f"{key} takes one value, and has {len(values)}. To try several, run once for each.")
            if words.get(entry.name):
                if not is_lenient:
                    raise UserError(f"{key} sets {entry.name} a second time. Keep one.")
                notice(f"{origin}: {key} sets {entry.name} a second time, and this later value counts.")
            words[entry.name] = f"--{entry.name}={json.dumps(values) if entry.is_list else _at_home(values[0])}"
            parser.parse_args([words[entry.name]])
        except UserError as error:
            raise UserError(f"{origin}: {error}") from error
    return words


def _at_home(word: str) -> str:
    """What a shell does to a flag's value. A run that has made a folder named ~ goes on in it."""
    return os.path.expanduser(word) if word.startswith("~/") and not os.path.exists(word) else word  # noqa: PTH110, PTH111


def _as_word(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def _names(flags: list[Flag]) -> dict[str, Flag]:
    return {name: entry for entry in flags if not entry.info.positional for name in (entry.name, *entry.info.aliases)}


def _see_all(program: str) -> str:
    return f" See {program} --help_all."


def all_help(kind: type[Arguments], program: str, description: str) -> str:
    return _build_parser(kind.flags(), program, description).format_help()


def short_help(kind: type[Arguments], names: Sequence[str], program: str, description: str) -> str:
    """Of the operands, and of the flags in `names`."""
    flags = {entry.name: replace(entry, group="Common flags") for entry in kind.flags()}
    shown = [*(name for name, entry in flags.items() if entry.info.positional), *names]
    parser = _build_parser([flags[name] for name in dict.fromkeys(shown)], program, description)
    parser.epilog = "--config FILE takes flags from YAML or JSON. --help_all lists every flag."
    return parser.format_help()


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
        "and a unique prefix is enough. --config FILE takes flags from YAML, JSON or a run.json; typed flags win.",
        formatter_class=_Formatter,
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


def _spell_out(words: Sequence[str], flags: list[Flag], program: str) -> tuple[list[str], list[str]]:
    """Replace hyphenated names, old spellings, prefixes and `--no_` forms with each flag's own name.

    The values of `--config` come apart.
    """
    named, names = [entry for entry in flags if not entry.info.positional], _names(flags)
    negated = {f"no_{name}": entry for name, entry in names.items() if entry.type is bool}
    spelled: list[str] = []
    sources: list[str] = []
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if word == "--":
            return [*spelled, word, *rest], sources
        if not word.startswith("--") or word == "--help":
            spelled.append(word)
            continue
        typed, equals, value = word[2:].partition("=")
        if typed == "config" and typed not in names:
            if not (source := value if equals else rest.pop(0) if rest else "") or source.startswith("--"):
                raise UserError("--config needs a YAML or JSON file.")
            if "config_name" in names and names_a_model_config(source):
                notice(f"{source} is no YAML or JSON file of flags, so --config is taken for --config_name.")
                spelled.append(f"--config_name={source}")
            else:
                sources.append(source)
            continue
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
    return spelled, sources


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
    active = dict.fromkeys(each.name for each in known.values() if each.info.kind == "active")  # no negated names
    endings = [f"--{name}" for name in active if name.endswith(f"_{typed}")]
    hint = f" Did you mean {listing(endings, separator=' or ')}?" if endings else suggestion(typed, known, "--")
    raise UserError(f"Unknown flag --{typed}.{hint or _see_all(program)}")

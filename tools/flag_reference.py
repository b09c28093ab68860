"""Writes docs/flags.md from the arguments of every command. `make docs` runs it."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from gaudi_audio.cli import COMMANDS as AUDIO
from gaudi_core.__main__ import COMMANDS as CORE
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.flags import REQUIRED, Flag
from gaudi_llm.cli import COMMANDS as LLM
from gaudi_report.cli import build_parser as report_parser
from gaudi_sim.cli import build_parser as sim_parser
from gaudi_vision.cli import COMMANDS as VISION

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
COMMANDS = {
    f"gaudi-{package} {name}": command.arguments
    for package, commands in {"audio": AUDIO, "vision": VISION, "llm": LLM, "core": CORE}.items()
    for name, command in commands.items()
}
_TRAINING = [name for name, kind in COMMANDS.items() if issubclass(kind, TrainingArguments)]
_FAMILIES = {
    "all training commands": _TRAINING,
    "`gaudi-llm`'s training commands": [name for name in _TRAINING if name.startswith("gaudi-llm")],
    **{f"every `{verb}`": [name for name in COMMANDS if name.endswith(verb)] for verb in ("predict", "merge", "demo")},
}
# Groups of `--help_all` whose titles would mislead on a page about all commands.
_TITLES = {
    "Training a language model": "Language model",
    "Audio classification": "Classification",
    "Labels": "Classification",
}
_INTRODUCTION = """# Flags

<!-- Written by tools/flag_reference.py. Change the help in the source, and run `make docs`. -->

This page lists the flags of every command. `--help` shows the usual flags of one command, and `--help_all` all of them.
The training commands are {training}.

- Turn a switch on with `--bf16` or `--bf16 true`. Turn it off with `--bf16 false` or `--no_bf16`.
- Hyphens may replace underscores. The start of a name is enough if no other flag starts that way.
- A flag that is marked `...` takes several values, with spaces between them.
- `--config FILE` reads flags from [a YAML or JSON file](configuration.md#config-files).
- An empty Default means that the flag is unset.
- Each flag stands here once. Its row says where a command gives it another meaning or default.

`gaudi-report` and `gaudi-sim` have a plain syntax of their own, to which these rules do not apply.
"""
_COMPATIBILITY = {
    "ignored": ("Accepted, with no effect", "Old commands may keep these flags. The run says why each has no effect."),
    "refused": ("Not supported", "These flags would change the result, so any value but the default stops the run."),
}

Variants = dict[Flag, list[str]]
"""The forms of one flag, each with the commands that have it."""


def _variants(kind: str) -> dict[str, Variants]:
    found: dict[str, Variants] = defaultdict(dict)
    for command, arguments in COMMANDS.items():
        for entry in arguments.flags():
            if entry.info.kind == kind:
                variants = found[entry.name]
                same = (each for each in variants if (each.default, each.info) == (entry.default, entry.info))
                variants.setdefault(next(same, entry), []).append(command)
    return found


def _commands(variants: Variants) -> tuple[str, ...]:
    return tuple(name for name in COMMANDS if any(name in each for each in variants.values()))


def _in_words(commands: Iterable[str]) -> str:
    rest, words = list(commands), []
    for family, members in _FAMILIES.items():
        if set(members) <= set(rest):
            words.append(family)
            rest = [name for name in rest if name not in members]
    return ", ".join([*words, *(f"`{name}`" for name in rest)])


def _sentence(text: str) -> str:
    """Help as Markdown. Its first word may be a value, such as `auto`, and so keeps its case."""
    return re.sub(r"(`[^`]*`)|(--\w+)", lambda found: found[1] or f"`{found[2]}`", text) + "."


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _table(*titles: str) -> list[str]:
    return [_row(*titles), "|---" * len(titles) + "|"]


def _default(entry: Flag) -> str:
    if entry.default is REQUIRED:
        return "required"
    if entry.default in (None, ""):
        return ""
    return f"`{str(entry.default).lower() if entry.type is bool else entry.default}`"


def _meaning(entry: Flag) -> list[str]:
    parts = [_sentence(entry.info.help)]
    parts += [f"One of {', '.join(f'`{each}`' for each in entry.choices)}."] * bool(entry.choices)
    parts += [f"Also spelt `--{alias}`." for alias in entry.info.aliases]
    return parts + ["Only on a Gaudi."] * entry.info.hpu_only


def _flag_row(variants: Variants, usual_commands: tuple[str, ...]) -> str:
    main, *others = sorted(variants, key=lambda each: -len(variants[each]))
    lines = [" ".join(_meaning(main))]
    if (commands := _commands(variants)) != usual_commands:
        lines.append(f"Taken by {_in_words(commands)}.")
    for other in others:
        parts = [part for part in _meaning(other) if part not in _meaning(main)]
        if (default := _default(other)) != _default(main):
            parts.append({"required": "Required.", "": "Unset by default."}.get(default, f"Default {default}."))
        lines += [f"In {_in_words(variants[other])}: {' '.join(parts)}"] * bool(parts)
    name = main.name.upper() if main.info.positional else f"--{main.name}"
    return _row(f"`{name}{' ...' * main.is_list}`", _default(main), "<br>".join(lines))


def _active_sections() -> Iterator[tuple[str, list[str]]]:
    groups: dict[str, list[Variants]] = defaultdict(list)
    for variants in _variants("active").values():
        group = next(iter(variants)).group
        groups[_TITLES.get(group, group)].append(variants)
    usual = {title: Counter(map(_commands, flags)).most_common(1)[0][0] for title, flags in groups.items()}
    place = {title: (not set(_TRAINING) <= set(each), [*COMMANDS].index(each[0])) for title, each in usual.items()}
    for title in sorted(groups, key=place.__getitem__):
        rows = [_flag_row(variants, usual[title]) for variants in groups[title]]
        yield title, [f"Taken by {_in_words(usual[title])}.", "", *_table("Flag", "Default", "Meaning"), *rows]


def _parser_sections(parser: argparse.ArgumentParser) -> Iterator[tuple[str, list[str]]]:
    rows = []
    for action in parser._actions:
        if isinstance(action.choices, Mapping):
            for each in action.choices.values():
                yield from _parser_sections(each)
        elif action.dest != "help":
            value = action.metavar or "|".join(action.choices or ())
            words = " ".join([*action.option_strings[:1], str(value)])
            rows.append(_row(f"`{words}`", _sentence(action.help or "")))
    if rows:
        yield parser.prog, [*_table("Argument", "Meaning"), *rows]


def _compatibility_sections() -> Iterator[tuple[str, list[str]]]:
    for kind, (title, text) in _COMPATIBILITY.items():
        names: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for variants in _variants(kind).values():
            spellings = (name for entry in variants for name in (entry.name, *entry.info.aliases))
            names[_commands(variants)] += [f"`--{name}`" for name in dict.fromkeys(spellings)]
        rows = [_row(_in_words(commands), ", ".join(flags)) for commands, flags in names.items()]
        yield title, [text, "", *_table("In", "Flags"), *rows]


def render() -> str:
    tools = [section for parser in (report_parser(), sim_parser()) for section in _parser_sections(parser)]
    sections = [*_active_sections(), *tools, *_compatibility_sections()]
    introduction = _INTRODUCTION.format(training=", ".join(f"`{name}`" for name in _TRAINING))
    anchors = {title: re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title, _ in sections}
    introduction += f"\nSections: {' | '.join(f'[{title}](#{anchor})' for title, anchor in anchors.items())}\n"
    return "\n".join([introduction, *("\n".join([f"## {title}", "", *lines, ""]) for title, lines in sections)])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

"""The names, signatures and flags that users and the task packages rely on. `make api` records new ones.

An entry is a line of `tests/api/<package>.txt`. A parameter with a default ends in `=`.
"""

import argparse
import ast
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

from gaudi_core.aliases import OLD_MODULES
from gaudi_core.config.flags import REQUIRED, Arguments

ROOT = Path(__file__).parents[1]
SOURCES = {path.name: path for path in sorted(ROOT.glob("[pt]*/*/src/gaudi_*"))}
TASK_PACKAGES = [
    name for name, path in SOURCES.items() if path.is_relative_to(ROOT / "packages") and name != "gaudi_core"
]


def commands(package):
    """Each command's arguments: a class of ours, or an argparse parser."""
    program = package.replace("_", "-")
    cli = importlib.import_module(f"{package}.{'__main__' if package == 'gaudi_core' else 'cli'}")
    if hasattr(cli, "COMMANDS"):
        return {f"{program} {name}": command.arguments for name, command in cli.COMMANDS.items()}
    parser = cli.build_parser()
    groups = [action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return {f"{program} {name}": each for name, each in groups[0].items()} if groups else {program: parser}


def _flags(arguments):
    """Each flag's spellings and choices, and whether it must be given."""
    if isinstance(arguments, argparse.ArgumentParser):
        return [(each.option_strings or [each.dest], each.choices or (), each.required) for each in arguments._actions]
    return [
        (["--" * (not each.info.positional) + name for name in (each.name, *each.info.aliases)], each.choices, required)
        for each in arguments.flags()
        for required in [each.default is REQUIRED]
        if each.info.kind != "refused"
    ]


def _command_entries(command, arguments):
    flags = _flags(arguments)
    needed = [(names[0], required) for names, _, required in flags if required or not names[0].startswith("-")]
    yield command, ["*", *(name + "=" * (not required) for name, required in needed)]
    for names, choices, _ in flags:
        yield from ((f"{command} {words}", None) for words in (*names, *(f"{names[0]} {each}" for each in choices)))


def parameters(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception class
        return None
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return re.findall(r"[*\w]+=?", str(inspect.Signature(bare)).replace("=0", "="))


def _members(kind):
    for owner in kind.__mro__:
        if owner.__module__.startswith("gaudi_"):
            assigned = re.findall(r"self\.(\w+)(?=[^=\n(]* = )", inspect.getsource(owner))
            names = {*vars(owner), *vars(owner).get("__annotations__", ()), *assigned}
            yield from (name for name in names if not name.startswith("_"))


@cache
def _words_of_task_packages():
    sources = (file.read_text() for package in TASK_PACKAGES for file in SOURCES[package].rglob("*.py"))
    return {word for source in sources for word in re.findall(r"(?:\.|def |^    (?!def ))(\w+)", source, re.MULTILINE)}


def _name_entries(module, promised_only):
    for name in module.__all__:
        value, title = getattr(module, name), f"{module.__name__}.{name}"
        is_class = inspect.isclass(value) and value.__module__.startswith("gaudi_")
        has_signature = inspect.isfunction(value) or (is_class and not issubclass(value, Arguments))
        yield title, parameters(value) if has_signature else None
        for member in _members(value) if is_class else ():
            # Of a submodule's class, only what a task package uses is promised.
            if not promised_only or "." not in module.__name__ or member in _words_of_task_packages():
                found = getattr(value, member, None)
                yield f"{title}.{member}", parameters(found) if inspect.isroutine(found) else None


def entries(package, promised_only=False):
    found = {}
    for file in SOURCES[package].rglob("*.py"):
        if re.search(r"^__all__", file.read_text(), re.MULTILINE):
            parts = file.relative_to(SOURCES[package].parent).with_suffix("").parts
            found |= _name_entries(importlib.import_module(".".join(parts).removesuffix(".__init__")), promised_only)
    for old in OLD_MODULES if package == "gaudi_core" and not promised_only else ():
        found |= _name_entries(importlib.import_module(f"gaudi_core.{old}"), promised_only)
    for command, arguments in commands(package).items():
        found |= _command_entries(command, arguments)
    return found


def recorded(package):
    lines = (line.partition("(") for line in _file(package).read_text().splitlines())
    return {name: re.findall(r"[^, )]+", rest) if bracket else None for name, bracket, rest in lines}


def _file(package):
    return ROOT / "tests" / "api" / f"{package}.txt"


def accepts_every_call(old, new):
    def positional(names):
        end = next((index for index, name in enumerate(names) if name.startswith("*")), len(names))
        return [name.rstrip("=") for name in names[:end]]

    def required(names):
        return {name for name in names if not name.startswith("*") and not name.endswith("=")}

    kept = {name.rstrip("=") for name in old} - {"*"} <= {name.rstrip("=") for name in new}
    return kept and positional(new)[: len(positional(old))] == positional(old) and required(new) <= required(old)


def breaks(old, new):
    return [
        name
        for name, before in old.items()
        if name not in new or (before is not None and (new[name] is None or not accepts_every_call(before, new[name])))
    ]


def imports(package):
    """Each module that `package` imports, with each name that it takes from it."""
    for file in SOURCES[package].rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((node.module, each.name) for each in node.names)
            elif isinstance(node, ast.Import):
                yield from ((each.name, None) for each in node.names)


if __name__ == "__main__":
    for package in SOURCES:
        _file(package).touch()
        current = entries(package)
        if broken := breaks(recorded(package), current):
            sys.exit(f"Programs that use these would break. Bring them back: {', '.join(broken)}")
        names = sorted({*recorded(package), *entries(package, promised_only=True)})
        lines = (name if current[name] is None else f"{name}({', '.join(current[name])})" for name in names)
        _file(package).write_text("\n".join(lines) + "\n")

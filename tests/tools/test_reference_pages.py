"""The flag reference and the troubleshooting page keep up with the source."""

import ast
import re

import flag_reference
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.training.direction import _LOWER_IS_BETTER
from tests import public_api
from tests.public_api import ROOT, SOURCES


def test_the_flag_reference_is_up_to_date():
    assert flag_reference.PAGE.read_text(encoding="utf-8") == flag_reference.render(), "Run `make docs`."


def test_the_flag_reference_has_every_flag_and_one_row_for_each():
    page = flag_reference.render()
    for package in SOURCES:
        for command, arguments in public_api.commands(package).items():
            if hasattr(arguments, "flags"):
                assert flag_reference.COMMANDS[command] is arguments
                names = {name for each in arguments.flags() if not each.info.positional for name in _spellings(each)}
                assert names <= set(re.findall(r"`--(\w+)", page))
            else:
                assert f"## {command}\n" in page
    rows = re.findall(r"^\| `(--\w+)(?: \.\.\.)?` \|", page, re.MULTILINE)
    assert len(rows) == len(set(rows))
    assert "| `--learning_rate` | `5e-05` | peak learning rate. |" in page
    assert re.search(r"`--eval_split_name` \| `validation` .*In `gaudi-audio asr`: Default `test`", page)


def test_no_help_leans_on_its_neighbour_or_gives_only_a_default():
    leaning = re.compile(r"(the same|and|its|their|of|on|in a|default:) |the same,|.*\blikewise")
    flags = [each for arguments in flag_reference.COMMANDS.values() for each in arguments.flags()]
    assert {each.name for each in flags if each.info.kind == "active" and leaning.match(each.info.help)} == set()


def test_the_help_names_each_metric_of_which_less_is_better():
    (entry,) = (each for each in TrainingArguments.flags() if each.name == "greater_is_better")
    assert set(_LOWER_IS_BETTER) <= set(re.findall(r"\w+", entry.info.help))


def test_no_message_advises_installing_our_packages_by_name():
    """They are not on PyPI."""
    files = ROOT.glob("packages/*/src/**/*.py")
    assert [file for file in files if re.search(r"pip install.*gaudi[-_]", file.read_text(encoding="utf-8"))] == []


def _spellings(entry):
    return entry.name, *entry.info.aliases


def texts(node):
    """The strings in a piece of source but its docstrings, with … for each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(each.value if isinstance(each, ast.Constant) else "…" for each in node.values)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def test_every_message_of_the_troubleshooting_page_is_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (?!Message )(.*?) \|", page, re.MULTILINE)
    files = ROOT.glob("packages/*/src/**/*.py")
    source = "\0".join(text for file in files for text in texts(ast.parse(file.read_text(encoding="utf-8"))))
    assert len(cells) >= 25
    assert [cell for cell in cells if cell.strip("`") not in source] == []

"""Every command in the manual goes through the real parsers, and runs if it needs no card and no download."""

import argparse
import importlib
import re
import shlex
import shutil
import subprocess
from functools import cache
from itertools import dropwhile
from pathlib import Path

import pytest

from bench.__main__ import build_parser as bench_parser
from bench.hardware import build_parser as hardware_parser
from gaudi_core import UserError
from gaudi_core.config.parsing import parse
from release.__main__ import build_parser as release_parser
from tests import public_api
from tests.launching import write_json
from tests.public_api import ROOT, SOURCES
from tests.simulation import Running
from tests.support import Output, write_recognizer
from tests.whispers import write_whisper

PAGES = [str(page.relative_to(ROOT)) for each in ("*.md", "docs/*.md", "[pt]*/*/README.md") for page in ROOT.glob(each)]
COMMANDS = {name: each for package in SOURCES for name, each in public_api.commands(package).items()}
# What the tests do not have: a card, a Hub data set, or a Hub account.
OUT_OF_REACH = re.compile(r"--use_habana|--world_size|--dataset_name|gaudi-core push|check/")
ON_THE_SIMULATOR = ("docs/simulator.md", "docs/performance.md")


@cache
def public_names():
    return {name for package in SOURCES for name in public_api.entries(package)}


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_config_files(page):
    for block in blocks_of(page, "yaml"):
        Path(block.split()[1]).write_text(block)  # its first line is a comment with its name


def commands_of(page):
    lines = (line for block in blocks_of(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [words for line in lines if (words := list(dropwhile(lambda word: "=" in word, shlex.split(line, True))))]


def check(words):
    program, *rest = words
    if program == "gaudi-sim":
        inner = COMMANDS[program].parse_args(rest).command
        check(inner[inner[0] == "--" :])
    elif program.startswith("gaudi-"):
        arguments = COMMANDS[f"{program} {rest[0]}"]
        if isinstance(arguments, argparse.ArgumentParser):
            arguments.parse_args(rest[1:])
        else:
            parse(arguments, rest[1:], program)
    elif program == "make":
        recipe = subprocess.check_output([*words, "--dry-run"], cwd=ROOT, text=True)
        for tool, flags in re.findall(r"python -m (bench|bench\.hardware|release) (.*)", recipe):
            parsers = {"bench": bench_parser, "bench.hardware": hardware_parser, "release": release_parser}
            parsers[tool]().parse_args(shlex.split(flags))
    elif words[:2] == ["python", "gaudi_spawn.py"]:
        check(["gaudi-vision", "classify", *(word for word in rest[1:] if word != "run_image_classification.py")])
    elif program == "pip":
        assert all((ROOT / each.rpartition("=")[2] / "pyproject.toml").exists() for each in rest[1:])
    else:
        assert program in ("source", "git") or words == ["python", "train.py"]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_parse_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config_files(page)
    write_json(tmp_path / "sweep/high/run.json", {"format_version": 1, "arguments": {"model_name_or_path": "m"}})
    text, flags = (ROOT / page).read_text(), public_names()
    for words in commands_of(page):
        check(words)
    for command, rest in re.findall(r"`(gaudi-\w+ [a-z]+)\b([^`]*)`", text):
        assert {command, *(f"{command} {flag}" for flag in re.findall(r"--\w+", rest))} <= flags
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        headings = re.findall(r"^#+ (.*)", ((ROOT / page).parent / path).read_text() if path else text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    "line", ["gaudi-sim -- gaudi-audio demo --bf17", "gaudi-report html", "make bench DATA=. ARGS=-x"]
)
def test_a_wrong_command_is_caught(line):
    with pytest.raises((UserError, SystemExit)):
        check(line.split())


def runnable(page):
    ours = [words for words in commands_of(page) if words[0].startswith("gaudi-")]
    simulated = [
        words for words in ours if words[0] == "gaudi-sim" and words[words.index("--") + 1].startswith("gaudi-")
    ]
    return simulated + [words for words in ours if words[0] != "gaudi-sim" and not OUT_OF_REACH.search(" ".join(words))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.thorough] * (page in ON_THE_SIMULATOR))
        for page in sorted(PAGES)
        if runnable(page)
    ],
)
def test_commands_run(
    page, sounds, speech, images, instructions, pairs, tiny_model, tiny_vit, tiny_llama, tmp_path, monkeypatch
):
    """Tiny models stand in for the Hub's, under the same names."""
    monkeypatch.chdir(tmp_path)
    stand_ins = {
        "clips": sounds,
        "DIR/spoken-digits": sounds,
        "images": images,
        "rows.json": instructions / "train.json",
        "pairs.json": pairs / "train.json",
    }
    stand_ins |= {"clip.wav": sounds / "test/low/0.wav", "photo.jpg": next(images.glob("test/*/*")), "TINY": tiny_model}
    stand_ins |= {"google/vit-base-patch16-224": tiny_vit, "HuggingFaceTB/SmolLM2-135M": tiny_llama}
    stand_ins |= dict.fromkeys(("digits/validation", "new-clips"), sounds / "test")
    stand_ins |= {"digits/test": sounds / "train"}
    shutil.copytree(sounds / "train", "digits/train", ignore=lambda at, names: names[2:] * at.endswith("low"))
    write_config_files(page)
    Path("prompts.txt").write_text("red cat\nblue dog\n")
    for name, source in stand_ins.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(source)
    write_recognizer(tmp_path / "facebook" / "wav2vec2-base-960h", "ДОМ")
    write_whisper(tmp_path / "openai" / "whisper-small")
    shutil.copytree(speech / "train", tmp_path, dirs_exist_ok=True)
    for name in ("train.csv", "test.csv"):
        shutil.copy("metadata.csv", name)
    for name in ("slow", "baseline", "out") if page.startswith("tools/report") else ():
        write_json(tmp_path / name / "all_results.json", {"eval_loss": 1.0})

    for name, source in {"recogniser": "facebook/wav2vec2-base-960h", "classifier": tiny_vit}.items():
        Path(name).symlink_to(source)

    for program, *words in runnable(page):
        if program == "gaudi-sim":
            assert Running(tmp_path, words[words.index("--") + 1 :]).result().report["steps"]
        else:
            module = "gaudi_core.__main__" if program == "gaudi-core" else f"{program.replace('-', '_')}.cli"
            assert importlib.import_module(module).main(words) == 0, words
    if page == "docs/experiments.md":
        exec(*blocks_of(page, "python"), {})
        assert {"eval_macro_f1", "test_macro_f1"} <= set(Output(Path("sweep/high")).results)
        assert Output(Path("unweighted")).run["arguments"]["class_weights"] == "none"

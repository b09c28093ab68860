"""A model card's snippet runs as it stands, and says what our own command says."""

import ast
import importlib
import json
import re
import shlex
import shutil

import pytest

from tests.support import thorough

TRAIN = ["--do_train", "--max_steps=2"]
LORA = ["--lora_rank=2"]


def call(line, capsys):
    program, *words = shlex.split(line)
    capsys.readouterr()
    assert importlib.import_module(f"{program.replace('-', '_')}.cli").main(words) == 0
    return capsys.readouterr().out


def follow(output, monkeypatch, capsys):
    """What the snippet prints, and the card."""
    monkeypatch.chdir(output.path)
    card = (output.path / "README.md").read_text()
    for line in re.findall(r"```sh\n(.*)", card):
        call(line, capsys)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    return capsys.readouterr().out.removesuffix("\n"), card


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], thorough(LORA)])
@pytest.mark.parametrize("recipe", ["classify", "classify_images"])
def test_of_a_classifier(recipe, flags, request, sounds, images, monkeypatch, capsys):
    output, is_audio = request.getfixturevalue(recipe)(*TRAIN, *flags), recipe == "classify"
    data, file, program = (sounds, "clip.wav", "gaudi-audio") if is_audio else (images, "photo.jpg", "gaudi-vision")
    shutil.copy(min(data.glob("test/*/*")), output.path / file)
    printed, card = follow(output, monkeypatch, capsys)
    ours = json.loads(call(f"{program} predict --model_name_or_path . --device cpu {file}", capsys))
    assert ast.literal_eval(printed)[0] == {"label": ours["label"], "score": pytest.approx(ours["score"], abs=1e-4)}
    assert json.loads(re.search(r"```json\n(.*)", card)[1]) == sorted(each.name for each in data.glob("train/*"))
    assert ("padding of a batch changes its results" in card) == is_audio


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["asr", thorough("whisper")])
def test_of_a_recogniser(recipe, request, speech, monkeypatch, capsys):
    output = request.getfixturevalue(recipe)(*TRAIN, *["--language=ru"] * (recipe == "whisper"))
    shutil.copy(min(speech.glob("test/*.wav")), output.path / "clip.wav")
    printed, _ = follow(output, monkeypatch, capsys)
    ours = json.loads(call("gaudi-audio predict --model_name_or_path . --device cpu clip.wav", capsys))
    assert printed.split() == ours["text"].split()


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "flags"), [("lora", []), ("sft", ["--chat_prompt"])])
def test_of_a_language_model(recipe, flags, request, monkeypatch, capsys):
    printed, _ = follow(request.getfixturevalue(recipe)(*TRAIN, *flags), monkeypatch, capsys)
    line = "gaudi-llm generate --model_name_or_path . --device cpu --max_new_tokens 50 --json 'Name three rivers.'"
    assert printed == json.loads(call(line, capsys))["text"] != ""

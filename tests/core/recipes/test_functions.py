"""The recipes as Python functions, and what a run says of its settings."""

import inspect
import os

import numpy as np
import pytest

import gaudi_audio
import gaudi_llm
import gaudi_vision
from gaudi_core import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.recipes.function import as_function
from gaudi_core.recipes.program import Command
from gaudi_core.runtime.world import World, is_launched
from tests.support import Output, assert_identical, thorough

FUNCTIONS = {
    "classify": gaudi_audio.classify,
    "asr": gaudi_audio.asr,
    "classify_images": gaudi_vision.classify,
    "lora": gaudi_llm.lora,
    "sft": gaudi_llm.sft,
    "dpo": gaudi_llm.dpo,
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["classify", "classify_images", "lora", *map(thorough, ("asr", "sft", "dpo"))])
def test_two_calls_in_one_process_give_the_weights_of_the_command(recipe, request, tmp_path):
    command = request.getfixturevalue(recipe)("--do_train", "--do_eval", "--max_steps=3")
    keywords = {name: command.run["arguments"][name] for name in command.run["given"]}
    keywords |= {"max_steps": np.int64(3), "report_to": "none"}
    for name in ("first", "second"):
        result = FUNCTIONS[recipe](**keywords | {"output_dir": tmp_path / name})
        assert (result.output_dir, result.metrics) == (tmp_path / name, Output(result.output_dir).results)
        assert result.metrics["eval_loss"] == command.results["eval_loss"]
        assert_identical(Output(result.output_dir), command)


@pytest.fixture
def config(tiny_model, sounds, tmp_path):
    text = f"model_name_or_path: {tiny_model}\ntrain_dir: {sounds}/train\ndo_train: true\nmax_steps: 2\ndevice: cpu"
    (tmp_path / "base.yaml").write_text(f"{text}\nreport_to: none\noutput_dir: {tmp_path}/out")
    return tmp_path / "base.yaml"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lerning_rate": 1}, r"gaudi_audio.classify\(\) has the unknown key lerning_rate. Did you mean learning_rate"),
        ({"learning_rate": -1}, "at least 0"),
        ({"model_name_or_path": object()}, "and no object"),
        ({"train_dir": "nowhere"}, "nowhere"),
    ],
)
def test_a_mistake_raises(config, keywords, message):
    with pytest.raises(UserError, match=message):
        gaudi_audio.classify(config, **keywords)


def test_settings_in_place_of_a_file_are_a_mistake():
    with pytest.raises(UserError, match="Give settings as keywords"):
        gaudi_audio.classify({"seed": 1})


def test_a_call_does_not_leave_the_process_a_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    command = Command("As under DeepSpeed.", TrainingArguments, lambda _: World().export(1))
    as_function("gaudi-core", "train", {"train": command}, TrainingArguments)()
    assert not is_launched()


def test_a_dry_run_leaves_the_process_as_it_was(config):
    before = dict(os.environ)
    assert gaudi_audio.classify(config=config, dry_run=True).metrics == {}
    assert os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == before.get("TORCH_DEVICE_BACKEND_AUTOLOAD")


def test_the_keywords_are_documented_with_their_types():
    rate = inspect.signature(gaudi_llm.lora).parameters["learning_rate"]
    assert (rate.annotation, rate.default, rate.kind) == (float, 5e-5, rate.KEYWORD_ONLY)
    assert "learning_rate: peak learning rate" in gaudi_llm.lora.__doc__


@pytest.mark.thorough
def test_ranks_hand_back_their_metrics_and_their_error(config):
    result = gaudi_audio.classify(config, world_size=2)
    assert (result.metrics, Output(result.output_dir).run["world_size"]) == (Output(result.output_dir).results, 2)
    with pytest.raises(UserError, match="nowhere"):
        gaudi_audio.classify(config, world_size=2, train_dir="nowhere")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--warmup_steps=100"], "Warm-up takes 100 steps and the run has 2, so the rate only reaches 1% of"),
        (["--learning_rate=0"], "can learn nothing: in 2 steps at --learning_rate 0,"),
        (["--learning_rate=1e-9"], "no weight moves by more than about 2e-09"),
        (["--max_steps=1", "--warmup_ratio=0.1"], "can learn nothing"),
        (["--layerdrop=1"], "With --layerdrop 1 the model can learn next to nothing"),
        (["--warmup_steps=1"], None),
    ],
)
def test_settings_that_learn_nothing_are_named(classify, capsys, flags, message):
    classify("--do_train", "--max_steps=2", *flags)
    said = capsys.readouterr().err
    assert message in said if message else "learn " not in said and "Warm-up" not in said


def test_a_short_run_gets_a_loss_curve_and_no_more_evaluations(classify):
    flags = ["--do_train", "--max_steps=21", "--eval_strategy=steps", "--per_device_train_batch_size=1"]
    output = classify(*flags)
    assert (len(output.logged("loss")), len(output.logged("eval_loss"))) == (10, 1)
    assert classify("--do_train", "--max_steps=2", "--logging_steps=500", out="asked").logged("loss") == []

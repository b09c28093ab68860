import json
import subprocess
import sys

import pytest

from gaudi_audio.arguments import ClassifyArguments, PredictArguments
from gaudi_core import UserError
from gaudi_core.config.parsing import parse


def flags(line):
    return parse(ClassifyArguments, line.split(), "test")


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--bf16", "bf16", True),
        ("--bf16 True --seed 1", "bf16", True),
        ("--bf16 --bf16 nO", "bf16", False),
        ("--bf16=1", "bf16", True),
        ("--no_freeze_feature_encoder", "freeze_feature_encoder", False),
        ("--no-attention-mask", "attention_mask", False),
        ("--freeze_feature_extractor f", "freeze_feature_encoder", False),
        ("--learning-rate=3e-4", "learning_rate", 3e-4),
        ("--seed 1 --seed 2", "seed", 2),
        ("--max_steps -1", "max_steps", -1),
        ("--max_length_sec 8", "max_length_seconds", 8),
        ("--evaluation_strategy epoch", "eval_strategy", "epoch"),
        ("--eval_strategy steps", "do_eval", True),
        ("--eval_file a-b.csv", "validation_file", "a-b.csv"),
        ("--report_to tensorboard none --bf16", "report_to", ["tensorboard", "none"]),
        ("--local_rank=0", "local_rank", 0),
        ("--fp16 False --world_size 1", "fp16", False),
        ("", "adam_epsilon", 1e-6),
    ],
)
def test_syntax(line, name, value):
    assert getattr(flags(line), name) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epochs 2", "Unknown flag --epochs. Did you mean --num_train_epochs"),
        ("--checkpointing", r"Did you mean --gradient_checkpointing\?"),
        ("--lerning_rate 1", "Unknown flag --lerning_rate. Did you mean --learning_rate"),
        ("--per_device 4", "ambiguous.*--per_device_train_batch_size"),
        ("--bf16 maybe", "--bf16: expected true or false"),
        ("--seed x", "--seed: invalid int"),
        ("--per_device_train_batch_size 0", "at least 1, got 0"),
        ("--warmup_ratio 10", "at most 1"),
        ("--learning_rate nan", "finite"),
        ("--logging_steps 2.5", "whole number"),
        ("--optim sdg", "one of adamw_torch"),
        ("--context_parallel_size 2", "--context_parallel_size is not supported"),
        ("--flash_attention_fp8", "not supported"),
        ("--use_lazy_mode --torch_compile", "does not work in lazy mode"),
        ("--use_hpu_graphs_for_training --use_lazy_mode False", "need lazy mode"),
        ("stray", "unrecognized arguments: stray"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(UserError, match=message):
        flags(line)


def test_a_json_file_stands_for_the_flags(tmp_path):
    content = {"bf16": True, "do_eval": False, "seed": 7.0, "report_to": ["none"], "token": None, "output_dir": "-o"}
    (tmp_path / "run.JSON").write_text(json.dumps(content))
    assert flags(str(tmp_path / "run.JSON")) == flags("--bf16 --seed 7 --report_to none --output_dir=-o")


def test_a_switch_does_not_swallow_an_operand():
    args = parse(PredictArguments, ["a.wav", "--model_name_or_path", "m", "--bf16", "b.wav"], "test")
    assert (args.bf16, args.files) == (True, ["a.wav", "b.wav"])


def test_flags_without_effect_are_announced(capsys):
    flags("--attention_mask False --use_hpu_graphs --bf16").announce_ignored()
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(" has no effect")[0] for line in lines] == ["note: --attention_mask", "note: --use_hpu_graphs"]


def test_the_token_is_not_recorded():
    assert "hf_secret" not in json.dumps(flags("--token hf_secret").to_dict())


@pytest.mark.slow
def test_help_is_grouped_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gaudi_audio", "classify", "--help_all"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "gaudi_core.config.parsing" in imported
    assert not imported & {"torch", "transformers", "numpy", "datasets", "rich", "huggingface_hub"}
    assert {"Audio classification:", "Data:", "Device and precision:"} <= set(result.stdout.splitlines())

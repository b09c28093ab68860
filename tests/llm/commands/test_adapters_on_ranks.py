"""PEFT's other methods and 4-bit weights on two ranks."""

import sys

import pytest

from tests import warm
from tests.launching import run, run_here, run_ranks, write_json
from tests.support import Output, assert_same_run

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

ADALORA = ["--peft_type=adalora", "--adalora_tinit=1", "--adalora_tfinal=1", "--adalora_delta_t=2", "--lora_dropout=0"]
DORA, LN_TUNING = ["--use_dora", "--lora_dropout=0"], ["--peft_type=ln_tuning"]


@pytest.fixture
def command(tiny_llama, instructions):
    """The rows do not fill the last update, so that one rank has none."""
    words = ["gaudi-llm", "lora", "--model_name_or_path", tiny_llama, "--train_file", instructions / "train.json"]
    words += ["--device=cpu", "--report_to=none", "--do_train", "--max_train_samples=9", "--max_steps=5"]
    return [*words, "--learning_rate=1e-3", "--adam_epsilon=1e-4"]


def test_two_ranks_end_where_one_does(command, tmp_path):
    stage_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    zero2, zero3 = ["--deepspeed=zero2"], ["--deepspeed", write_json(tmp_path / "zero3.json", stage_3)]
    runs = {
        "adalora": (ADALORA, []),
        "dora": (DORA, zero2),
        "ln_tuning": (LN_TUNING, zero2),
        "nf4": (["--load_in_4bit", "--lora_dropout=0", "--modules_to_save=lm_head"], zero3),
        "ia3": (["--peft_type=ia3"], zero3),
        "vera": (["--peft_type=vera"], zero3),
    }
    halved = [*command, "--per_device_train_batch_size=2"]
    run_ranks(tmp_path, {name: [*halved, *flags, *strategy] for name, (flags, strategy) in runs.items()})
    for name, (flags, _) in runs.items():
        run_here([*command, *flags, "--per_device_train_batch_size=4"], tmp_path / f"{name}-alone")
        assert_same_run(Output(tmp_path / name), Output(tmp_path / f"{name}-alone"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (ADALORA, "does not train under --deepspeed"),
        (DORA, "not work with ZeRO-3"),
        (LN_TUNING, "not work with ZeRO-3"),
    ],
)
def test_what_cannot_be_sharded_is_refused(command, tmp_path, flags, cause):
    words = [sys.executable, "-m", "gaudi_llm", *command[1:], *flags, "--deepspeed=zero3", "--output_dir=out"]
    assert cause in run(warm.command(words), tmp_path, code=2).stderr

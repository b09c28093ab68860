"""The audio recipes on a CUDA device."""

import shutil

import pytest

from gaudi_core.__main__ import main as core_main
from tests.support import LEARNS, NO_DROPOUT, assert_same_run

TWENTY_STEPS = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--learning_rate=1e-4"]


@pytest.mark.parametrize("shapes", [[], ["--max_shapes=3"]])
@pytest.mark.parametrize("recipe", ["classify", "asr"])
def test_losses_are_the_cpus(request, recipe, shapes):
    run, flags = request.getfixturevalue(recipe), [*TWENTY_STEPS, *NO_DROPOUT, "--layerdrop=0.2", *shapes]
    on_gpu, on_cpu = run(*flags, "--device=cuda", out="gpu"), run(*flags)
    assert (on_gpu.run["device"], on_gpu.run["fallbacks"]) == ("cuda", [])
    assert on_gpu.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)


def test_it_learns_in_bf16_without_waiting_for_the_device(classify, no_waiting):
    output = classify(*LEARNS, "--device=cuda", "--bf16")
    assert output.run["precision"] == "bf16"
    assert output.results["eval_accuracy"] > 0.8


def test_a_resumed_run_draws_the_same_dropout(classify):
    flags = [*TWENTY_STEPS, "--device=cuda", "--save_steps=10"]
    whole = classify(*flags)
    shutil.copytree(whole.path / "checkpoint-10", whole.path.parent / "resumed" / "checkpoint-10")
    assert_same_run(classify(*flags, out="resumed"), whole)


@pytest.mark.parametrize("precision", [[], ["--bf16"]])
def test_the_doctor_finds_nothing(precision):
    assert core_main(["doctor", "--device=cuda", *precision]) == 0

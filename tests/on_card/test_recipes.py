"""The recipes on the card, in the mode that the process started in. Nothing here knows of the simulator."""

import habana_frameworks.torch as htorch
import pytest

from gaudi_core.__main__ import main
from tests.support import NO_DROPOUT

LAZY = htorch.utils.internal.is_lazy()
MODE = ["--device=hpu", "--use_lazy_mode" if LAZY else "--torch_compile"]
TEN_STEPS = ["--do_train", "--max_steps=10", "--logging_steps=1", "--max_shapes=1", "--learning_rate=1e-3"]


def test_doctor_finds_nothing(capsys):
    assert main(["doctor", *MODE, "--bf16"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("classify", NO_DROPOUT), ("asr", []), ("classify_images", []), ("lora", ["--lora_dropout=0"])],
)
def test_losses_are_the_cpus_and_the_card_settles(request, recipe, flags):
    run, flags = request.getfixturevalue(recipe), [*TEN_STEPS, *flags, "--adam_epsilon=1e-12"]
    on_card, on_cpu = run(*flags, *MODE, *["--use_hpu_graphs_for_training"] * LAZY, out="hpu"), run(*flags)
    assert on_card.run["fallbacks"] == []
    assert on_card.logged("loss") == pytest.approx(on_cpu.logged("loss"), rel=2e-3)  # the kernels' own tolerance
    counts = on_card.run["bridge"]
    assert counts["compilations_after_warmup"] == counts["cpu_fallbacks_after_warmup"] == 0


def test_a_resumed_run_draws_the_same_dropout(lora):
    flags = [*TEN_STEPS, *MODE, "--lora_dropout=0.5", "--learning_rate=1e-2", "--save_steps=5"]
    whole = lora(*flags)
    resumed = lora(*flags, "--resume_from_checkpoint", whole.path / "checkpoint-5", out="resumed")
    assert resumed.logged("grad_norm") == pytest.approx(whole.logged("grad_norm"), rel=2e-3)

import pytest
import torch

from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.training import compiling
from tests.support import NO_DROPOUT, assert_same_run, thorough

FLAGS = ["--do_train", "--max_steps=3", "--torch_compile_backend=aot_eager", "--save_strategy=no"]


@pytest.fixture
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(compiling, "_SECONDS_TO_REPAY", 1e-12)
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def test_a_longer_run_plans_more_shapes():
    minutes = [0, 31, 32, 60, 200, 10**9]
    assert [compiling.shapes_for(60 * each) for each in minutes] == [4, 4, 5, 6, 11, 17]


@pytest.mark.parametrize(
    ("flags", "shapes"),
    [
        ([], 3),
        (["--max_steps=1000"], 10),
        (["--max_steps=1000", "--max_shapes=3"], 2),
        (["--max_steps=1000", "--use_hpu_graphs_for_training"], 3),
    ],
)
def test_the_plan_follows_the_length_unless_it_is_given_or_replayed(lora, capsys, monkeypatch, flags, shapes):
    monkeypatch.setattr(compiling, "_ACCELERATOR_RATE", 1e6)
    monkeypatch.setattr(compiling, "_MOST_SHAPES", 10)
    lora("--do_train", "--do_eval", "--dry_run", "--card=gaudi2", "--max_steps=20", *flags)
    assert capsys.readouterr().out.count("tokens in up to") == shapes


def test_a_short_run_does_not_compile(classify_images):
    assert classify_images(*FLAGS).run["mode"] == "eager"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("classify", NO_DROPOUT), thorough("lora", ["--lora_dropout=0"]), thorough("classify_images", [])],
)
def test_a_long_run_compiles_to_the_same_result_unless_told_not_to(request, every_run_is_long, capsys, recipe, flags):
    run, flags = request.getfixturevalue(recipe), [*FLAGS, *flags, "--per_device_train_batch_size=64"]
    compiled = run(*flags)
    assert "long enough to gain from compiling" in capsys.readouterr().err
    plain = run(*flags, "--torch_compile=False", out="plain")
    assert (compiled.run["mode"], compiled.run["kernels"]["graphs"]) == ("compile", "one for each block")
    assert (plain.run["mode"], compiled.run["fallbacks"]) == ("eager", [])
    assert_same_run(plain, compiled)


def test_without_a_compiler_a_long_run_says_so_and_goes_on(classify_images, every_run_is_long, monkeypatch):
    def backend(graph, inputs):
        raise RuntimeError("No working C++ compiler")

    monkeypatch.setattr(CpuRuntime, "compile_backend", lambda _: backend)
    run = classify_images(*FLAGS).run
    assert (run["mode"], run["fallbacks"][0]["wanted"]) == ("eager", "compile mode")
    assert "No working C++ compiler" in run["fallbacks"][0]["reason"]

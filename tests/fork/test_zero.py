"""Intel's fork of DeepSpeed, which DEEPSPEED_FORK names and which is first on the path. See `make test-fork`."""

import os
import re
from pathlib import Path

import pytest
import transformers

from tests.launching import launcher, listed, run, write_json, zero_file
from tests.llamas import make_llama, write_llama
from tests.recomputing import assert_same_adapters, with_and_without
from tests.simulation import MODES, Running, simulated
from tests.support import NO_DROPOUT, Output, assert_identical, assert_same_run

FORK = os.environ.get("DEEPSPEED_FORK")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FORK, reason="DEEPSPEED_FORK names no checkout of the fork")]

RANK = """
import runpy, sys
runpy.run_module(sys.argv[1], run_name="__main__")
with open("imported.txt", "w") as file:
    file.write(sys.modules["deepspeed"].__file__)
"""


def two_ranks(folder, commands):
    (folder / "rank.py").write_text(RANK)
    return [*launcher("torchrun", 2), "rank", *listed(folder, commands)]


def assert_fork_ran(folder):
    imported = Path((folder / "imported.txt").read_text()).resolve()
    assert imported == Path(FORK).resolve() / "deepspeed" / "__init__.py"
    assert (imported.parent / "runtime" / "hpu_utils.py").is_file(), "this is not Intel's fork"


@pytest.fixture
def recipes(tiny_model, tiny_vit, tiny_llama, speech, images, instructions, tmp_path):
    lora = ["gaudi-llm", "lora", "--model_name", tiny_llama, "--train_file", instructions / "train.json"]
    lora += ["--validation_file", instructions / "test.json", "--do_eval", "--lora_dropout=0"]
    qwen = write_llama(tmp_path / "qwen", make_llama(transformers.Qwen3Config, head_dim=8))
    commands = {
        "lora": lora,
        "fp8": [*lora, "--fp8", "--gradient_checkpointing"],
        "qwen3": [*lora, "--fp8", "--gradient_checkpointing", "--model_name", qwen, "--tokenizer_name", tiny_llama],
        "asr": ["gaudi-audio", "asr", "--model_name", tiny_model, "--train_dir", speech / "train", *NO_DROPOUT],
        "vit": ["gaudi-vision", "classify", "--model_name", tiny_vit, "--train_dir", images / "train"],
    }
    commands["asr"] += ["--final_dropout=0", "--layerdrop=0.3"]
    common = ["--do_train", "--max_steps=4", "--logging_steps=1", "--learning_rate=1e-3", "--adam_epsilon=1e-4"]
    common += ["--report_to=none", "--per_device_train_batch_size=2", "--max_grad_norm=0.5"]
    return {name: [*command, *common] for name, command in commands.items()}


def under_each(ways, recipes, *flags):
    return {
        f"{way}-{name}": [*words, *flags, f"--deepspeed={file}"]
        for way, file in ({"ddp": ""} | ways).items()
        for name, words in recipes.items()
    }


def beside_ddp(folder, commands):
    for key in (key for key in commands if not key.startswith("ddp-")):
        print(key)
        yield Output(folder / key), Output(folder / f"ddp-{key.partition('-')[2]}")


def test_on_the_cpu_each_stage_ends_where_ddp_does_and_resumes(recipes, tmp_path):
    commands = under_each({"zero2": "zero2", "zero3": "zero3"}, recipes, "--device=cpu", "--save_steps=2")
    resumed = {
        f"{key}-resumed": [*commands[key], "--resume_from_checkpoint", tmp_path / key / "checkpoint-2"]
        for key in ("zero2-fp8", "zero3-fp8")
    }
    run(two_ranks(tmp_path, commands | resumed), tmp_path)
    assert_fork_ran(tmp_path)
    for sharded, plain in beside_ddp(tmp_path, commands):
        assert_same_run(sharded, plain)
        assert sharded.logged("grad_norm") == pytest.approx(plain.logged("grad_norm"), rel=1e-3)
    for key in resumed:
        assert_identical(Output(tmp_path / key), Output(tmp_path / key.removesuffix("-resumed")))


@simulated[1]
@pytest.mark.parametrize("mode", ["lazy", "compile"])
def test_on_the_simulator_each_stage_follows_ddp_and_stays_on_the_card(recipes, tmp_path, mode):
    flags = ["--use_habana", "--bf16", "--max_shapes=1", *MODES[mode]]
    chosen = {name: recipes[name] for name in (("fp8", "qwen3") if mode == "compile" else recipes)}
    commands = under_each({"zero2": "zero2", "zero3": "zero3"}, chosen, *flags)
    for kind in ("W2", "W3") if mode == "lazy" else ():  # with offload, the norm is taken in the backward pass
        offloaded = write_json(tmp_path / f"{kind}.json", zero_file(kind) | {"scheduler": {}})
        commands |= under_each({kind: offloaded}, {"fp8": recipes["fp8"]}, *flags)
    simulation = Running(tmp_path, two_ranks(tmp_path, commands), cold=True, TORCH_LOGS="trace_source").result()
    assert_fork_ran(tmp_path)
    report = simulation.report
    assert (report["missing_mark_steps"], report["cpu_fallbacks"], report["doubts"]) == ([], 0, [])
    for sharded, plain in beside_ddp(tmp_path, commands):
        assert sharded.logged("loss") == pytest.approx(plain.logged("loss"), rel=0.02)
        assert sharded.logged("grad_norm") == pytest.approx(plain.logged("grad_norm"), rel=0.1)
    traced = set(map(Path, re.findall(r"TRACE starts_line (\S+\.py):", simulation.stderr)))
    assert {each.name for each in traced} >= (
        {"modeling_llama.py", "modeling_qwen3.py"} if mode == "compile" else set()
    )
    assert [each for each in traced if "deepspeed" in each.parts] == []


@simulated[1]
def test_under_zero_3_a_compiled_block_recomputes_with_the_same_masks(tiny_llama, instructions, tmp_path):
    words = two_ranks(tmp_path, with_and_without(tiny_llama, instructions))
    assert_same_adapters(tmp_path, Running(tmp_path, words, cold=True).result())
    assert_fork_ran(tmp_path)

"""`--streaming` on two ranks."""

import subprocess
import sys

import pyarrow.parquet
import pytest
import torch

from gaudi_core.runtime.world import World, free_port
from tests import warm
from tests.launching import environment, run_here, run_ranks
from tests.llamas import make_rows, write_rows
from tests.support import CLOSE, Output, assert_identical

pytestmark = pytest.mark.slow

FLAGS = ["--do_train", "--streaming", "--shuffle_buffer=7", "--device=cpu", "--report_to=none", "--learning_rate=1e-3"]
FLAGS += ["--per_device_train_batch_size=2", "--max_steps=14", "--max_shapes=2"]
DRIVER = """
import importlib, os, signal, sys
from gaudi_core.training.step import Step

def watched(self, update, original=Step.update):
    if update.number == {step}:
        {action}
    original(self, update)

Step.update = watched
sys.exit(importlib.import_module(sys.argv[1].replace("-", "_") + ".cli").main(sys.argv[2:]))
"""


def run_until(step, action, words, folder):
    """Each rank's exit code, and the first one's messages."""
    command = warm.command([sys.executable, "-c", DRIVER.format(step=step, action=action), *map(str, words)])
    port, options = str(free_port()), {"cwd": folder, "stderr": subprocess.PIPE, "text": True}
    places = [World(rank, 2, rank, 2).variables() for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment(MASTER_PORT=port, **place), **options) for place in places]
    said = [rank.communicate(timeout=300)[1] for rank in ranks]
    return [rank.returncode for rank in ranks], said[0]


@pytest.fixture
def commands(tiny_llama, tiny_model, tiny_vit, pairs, speech, images, tmp_path):
    rows = make_rows(40, seed=0)
    rows[9]["output"], rows[33]["output"], rows[17]["output"] = None, None, " cat" * 60
    llm = ["--model_name", tiny_llama, "--train_file"]
    return {
        "lora": ["gaudi-llm", "lora", *llm, write_rows(tmp_path / "rows.jsonl", rows), "--skip_bad_samples"],
        "blocks": ["gaudi-llm", "sft", *llm, tmp_path / "rows.jsonl", "--skip_bad_samples", "--block_size=200"],
        "dpo": ["gaudi-llm", "dpo", *llm, pairs / "train.json"],
        "asr": ["gaudi-audio", "asr", "--model_name", tiny_model, "--train_dir", speech / "train"],
        "images": ["gaudi-vision", "classify", "--model_name", tiny_vit, "--train_dir", images / "train"],
    }


@pytest.mark.parametrize(
    "name", ["lora", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("blocks", "dpo", "asr", "images"))]
)
def test_a_killed_run_ends_bit_identical(commands, tmp_path, name):
    words = [*commands[name], *FLAGS, "--save_steps=4"]
    codes, _ = run_until(7, "os.kill(os.getpid(), signal.SIGKILL)", [*words, "--output_dir=out"], tmp_path)
    assert (0 in codes, Output(tmp_path / "out").checkpoints) == (False, [4])
    run_ranks(tmp_path, {"out": words, "unbroken": words})
    resumed, unbroken = Output(tmp_path / "out"), Output(tmp_path / "unbroken")
    assert_identical(resumed, unbroken)
    for key in ("skipped_samples", "train_samples", "train_unplanned_batches", "epoch"):
        assert resumed.results[key] == unbroken.results[key]
    if name == "lora":
        assert [each["row"].split()[-1] for each in resumed.table("skipped.csv")] == ["10", "34"]
        assert resumed.results["train_unplanned_batches"] > 0


@pytest.mark.thorough
def test_two_ranks_train_what_one_does(commands, tmp_path):
    steady = {"lora": ["--lora_dropout=0"], "dpo": [], "asr": [], "images": []}
    words = {name: [*commands[name], *FLAGS, *own, "--optim=sgd"] for name, own in steady.items()}
    run_ranks(tmp_path, words)
    for name, each in words.items():
        run_here([*each, "--per_device_train_batch_size=4"], tmp_path / "one" / name)
        one, two = Output(tmp_path / "one" / name), Output(tmp_path / name)
        torch.testing.assert_close(two.weights, one.weights, **CLOSE[torch.float32])
        assert two.results["train_loss"] == pytest.approx(one.results["train_loss"], rel=1e-4)


@pytest.mark.thorough
def test_a_faulty_row_in_one_ranks_share_stops_both_with_a_checkpoint(commands, tmp_path):
    words = [
        *commands["lora"][:-1],
        *FLAGS,
        "--shuffle_buffer=20",
        "--output_dir=out",
        "--per_device_train_batch_size=1",
    ]
    rows = make_rows(40, seed=0)
    rows[33]["output"] = None
    write_rows(tmp_path / "rows.jsonl", rows)
    codes, said = run_until(0, "pass", words, tmp_path)
    assert codes == [2, 2]
    assert "rows.jsonl, line 34: it has no output" in said
    assert Output(tmp_path / "out").checkpoints


@pytest.mark.thorough
def test_a_batch_that_one_rank_cannot_build_stops_both_with_a_checkpoint(commands, tmp_path):
    """A window to each step, so that the failure meets one."""
    words = [*commands["images"], *FLAGS, "--shuffle_buffer=4", "--output_dir=out"]
    fail = "from gaudi_vision.data.images import LabelledImages; "
    fail += "os.environ['RANK'] == '1' and setattr(LabelledImages, 'collate', lambda *_: open('gone'))"
    codes, _ = run_until(2, fail, words, tmp_path)
    assert 0 not in codes
    assert Output(tmp_path / "out").checkpoints


@pytest.mark.thorough
def test_clips_within_a_table_and_sharded_weights(commands, tiny_model, sounds, tmp_path):
    files = sorted((sounds / "train").glob("*/*"), key=lambda path: path.name)
    cells = [{"audio": {"bytes": each.read_bytes(), "path": None}, "label": each.parent.name} for each in files]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), tmp_path / "clips.parquet")
    words = {
        "clips": ["gaudi-audio", "classify", "--model_name", tiny_model, "--train_file", tmp_path / "clips.parquet"],
        "zero": [*commands["dpo"], "--use_peft=False", "--deepspeed=zero3", "--gradient_accumulation_steps=3"],
    }
    words = {name: [*each, *FLAGS, "--max_steps=8", "--save_steps=4"] for name, each in words.items()}
    again = {
        f"{name}-again": [*each, "--resume_from_checkpoint", f"{name}/checkpoint-4"] for name, each in words.items()
    }
    run_ranks(tmp_path, words | again)
    for name in words:
        assert_identical(Output(tmp_path / f"{name}-again"), Output(tmp_path / name))

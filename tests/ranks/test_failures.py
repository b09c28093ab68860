"""One rank's failure, after which all save; and DeepSpeed's shards, which run no code."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gaudi_core.runtime.world import World, free_port
from tests import warm
from tests.accidents import advised_flags
from tests.launching import environment, run, write_json
from tests.support import NO_RANDOMNESS, STORED, Output, assert_identical, thorough, write_saws

pytestmark = pytest.mark.slow


def on_two_ranks(words, folder):
    """Each rank's result."""
    command, port = warm.command([sys.executable, *map(str, words)]), str(free_port())

    def start(rank):
        variables = environment(MASTER_PORT=port, **World(rank, 2, rank, 2).variables())
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, range(2)))


@pytest.mark.parametrize("way", ["ddp", thorough("zero3"), thorough("fsdp")])
def test_all_ranks_save_when_one_fails(tmp_path, way):
    places = ["batch", "evaluation batch", "metric", "callback"]
    for result in on_two_ranks(["-m", "tests.accidents", tmp_path, way, "unbroken", *places, "full disk"], tmp_path):
        assert result.returncode == 0, result.stderr[-5000:]
    for place in [*places, "full disk"]:
        output = Output(tmp_path / place)
        assert output.checkpoints == {"callback": [4], "full disk": []}.get(place, [3])
        torch.testing.assert_close(output.weights, Output(tmp_path / "unbroken").weights, rtol=0, atol=0, msg=place)
        assert place == "full disk" or len(output.logged("eval_loss")) == 2


@pytest.mark.thorough
def test_a_rank_that_fails_within_a_step_saves_alone(tmp_path):
    _, failed = on_two_ranks(["-m", "tests.accidents", tmp_path, "ddp", "forward pass"], tmp_path)
    assert "The run is saved up to step 3" in failed.stderr
    settings = Output(tmp_path / "forward pass").json("checkpoint-3/checkpoint.json")["settings"]
    assert settings["--world_size"] == 2
    script = "import sys, tests.accidents as a; a.failing_trainer(sys.argv[1], None).train(True)"
    first, second = on_two_ranks(["-c", script, tmp_path / "forward pass"], tmp_path)
    assert (first.returncode, second.returncode, "after step 3 of 6" in first.stderr) == (0, 0, True), first.stderr


@pytest.mark.thorough
def test_a_file_that_vanishes_under_one_rank_ends_the_job_with_a_checkpoint(tiny_vit, images, tmp_path):
    data = shutil.copytree(images / "train", tmp_path / "data")
    words = ["gaudi-vision", "classify", "--model_name_or_path", tiny_vit, "--train_dir", data, "--do_train"]
    words += ["--device=cpu", "--report_to=none", "--world_size=2", "--logging_steps=1", "--max_steps=150"]
    words = list(map(str, [*words, "--per_device_train_batch_size=2", "--overwrite_output_dir", "--output_dir=out"]))
    file = min(data.glob("*/*"))
    with subprocess.Popen(words, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True) as leader:
        assert any(line.startswith("step 2/") for line in leader.stderr)
        file.rename(tmp_path / "away")
        messages = leader.stderr.read()
    assert (leader.returncode, messages.count("error"), file.name in messages) == (2, 1, True), messages
    (tmp_path / "away").rename(file)
    assert "Resuming from" in run([*words, *advised_flags(messages)], tmp_path).stderr
    run([*words, "--output_dir=unbroken"], tmp_path)
    assert_identical(Output(tmp_path / "out"), Output(tmp_path / "unbroken"))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("stage", "kind"), [("zero2", "optim"), thorough("zero2", "model"), thorough("zero3", "optim")]
)
def test_deepspeeds_shards_run_no_code(tmp_path, stage, kind):
    folder = shutil.copytree(STORED / f"format-1-{stage}" / "checkpoint-2", tmp_path / "checkpoint-2")
    for file in folder.glob(f"deepspeed/*{kind}_states.pt"):
        torch.save({"module": MakesAFolder(tmp_path / "ran")}, file)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    write_json(folder / "checkpoint.json", manifest | {"checksums": {}})
    words = ["-m", "gaudi_audio", "classify", "--device=cpu", "--report_to=none", *NO_RANDOMNESS, "--output_dir=out"]
    words += [*write_saws(tmp_path / "saws"), "--deepspeed", stage, "--model_name_or_path", folder]
    first, _ = on_two_ranks([*words, "--resume_from_checkpoint", folder], tmp_path)
    assert not (tmp_path / "ran").exists()
    assert (first.returncode, "mkdir, which could run code" in first.stderr) == (2, True), first.stderr


RESUMES = """
import sys, numpy, torch, tests.accidents as a
for steps, resumes in ((4, None), (6, True)):
    trainer = a.small_trainer(sys.argv[1], deepspeed=sys.argv[2], max_steps=steps, save_strategy="steps")
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, numpy.cos)
    trainer.train(resumes)
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("stage", "precision"), [(1, "fp16"), (2, "bf16"), (3, "fp16")])
def test_shards_with_a_loss_scale_and_numpys_rates_resume(tmp_path, stage, precision):
    scale = {"initial_scale_power": 2} if precision == "fp16" else {}
    file = write_json(
        tmp_path / "z.json", {"zero_optimization": {"stage": stage}, precision: {"enabled": True, **scale}}
    )
    first, _ = on_two_ranks(["-c", RESUMES, tmp_path / "out", file], tmp_path)
    assert (first.returncode, Output(tmp_path / "out").checkpoints) == (0, [4, 6]), first.stderr[-3000:]
    assert not list((tmp_path / "out").rglob("*.py"))

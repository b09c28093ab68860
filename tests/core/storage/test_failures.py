"""A failure costs no work that could have been saved, and the advice that comes with it works."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import transformers

from gaudi_core import UserError
from tests import warm
from tests.accidents import (
    PLACES,
    advised_flags,
    before_update,
    fail_and_resume,
    failing_trainer,
    no_space,
    small_trainer,
)
from tests.launching import environment
from tests.support import Output, assert_identical, assert_same_run, thorough

TRAIN = ["--do_train", "--max_steps=7", "--per_device_train_batch_size=5"]
OPTIMIZER_WRITER = "gaudi_core.storage.nested.save_file"


@pytest.mark.parametrize("place", PLACES)
def test_a_scripts_failure_saves_the_run_and_no_evaluation_is_lost(tmp_path, capsys, place):
    (unbroken := failing_trainer(tmp_path / "unbroken", None)).train()
    unbroken.save_model()
    fail_and_resume(tmp_path / "out", place)
    output = Output(tmp_path / "out")
    assert "checkpoint-3. To go on, call train(resume_from_checkpoint=True)." in capsys.readouterr().err
    assert (output.checkpoints, len(output.logged("eval_loss"))) == ([3], 2)
    if place != "forward pass":  # which had drawn dropout masks
        torch.testing.assert_close(output.weights, Output(tmp_path / "unbroken").weights, rtol=0, atol=0)


def test_a_failure_within_the_optimizers_step_saves_nothing(tmp_path):
    class Failing(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, *_, **__):
            assert state.global_step < 2

    (trainer := small_trainer(tmp_path)).add_callback(Failing())
    with pytest.raises(AssertionError):
        trainer.train()
    assert Output(tmp_path).checkpoints == []


@pytest.mark.parametrize("flags", [["--overwrite_output_dir"], thorough([])])
def test_data_that_vanishes_ends_the_run_with_a_checkpoint(
    classify_images, images, tmp_path, monkeypatch, capsys, flags
):
    data = shutil.copytree(images / "train", tmp_path / "data")
    flags = [*TRAIN, *flags, "--train_dir", data, "--save_strategy=no"]
    unbroken = classify_images(*flags, out="unbroken")
    before_update(monkeypatch, 2, lambda: data.rename(tmp_path / "away"))
    assert len(classify_images(*flags, code=2).checkpoints) == 1
    (tmp_path / "away").rename(data)
    assert_identical(classify_images(*flags, *advised_flags(capsys.readouterr().err)), unbroken)
    assert "Resuming from" in capsys.readouterr().err


def test_a_lack_of_memory_saves_and_the_smaller_batches_resume(classify_images, monkeypatch, capsys):
    def run_out():
        raise RuntimeError("CUDA out of memory")

    flags = [*TRAIN, "--per_device_train_batch_size=4"]
    unbroken = classify_images(*flags, out="unbroken")
    before_update(monkeypatch, 3, run_out)
    assert classify_images(*flags, code=2).checkpoints == [2]
    flags += [*advised_flags(capsys.readouterr().err), "--per_device_train_batch_size=2"]
    classify_images(*flags, code=2)
    assert_same_run(classify_images(*flags, "--gradient_accumulation_steps=2"), unbroken)


@pytest.mark.parametrize(
    ("flags", "resumes"),
    [(["--overwrite_output_dir"], True), thorough([], True), thorough(["--save_only_model"], False)],
)
def test_the_advice_after_a_full_disk_keeps_what_was_saved(classify_images, monkeypatch, capsys, flags, resumes):
    flags = [*TRAIN, "--save_steps=2", *flags]
    with monkeypatch.context() as patch:
        before_update(patch, 3, lambda: patch.setattr(os, "fsync", no_space))
        assert classify_images(*flags, code=2).checkpoints == [2]
    advised = advised_flags(capsys.readouterr().err)
    output = classify_images(*flags, *advised or [], out="another" if advised is None else "out")
    assert (output.checkpoints, "after step 2 of 7" in capsys.readouterr().err) == ([2, 4, 6, 7], resumes)


def test_the_advice_after_a_full_disk_works_without_checkpoints(classify_images, monkeypatch, capsys):
    flags = [*TRAIN, "--save_strategy=no"]
    with monkeypatch.context() as patch:
        patch.setattr("gaudi_core.storage.results.save_metrics", no_space)
        output = classify_images(*flags, code=2)
    assert output.weights
    messages = capsys.readouterr().err
    assert "The trained model is saved in" in messages
    assert "same command" not in messages


def test_a_last_checkpoint_without_room_does_not_cost_the_model(classify_images, monkeypatch, capsys):
    flags = [*TRAIN, "--eval_strategy=steps", "--eval_steps=7", "--load_best_model_at_end"]
    unbroken = classify_images(*flags, out="unbroken")
    monkeypatch.setattr(OPTIMIZER_WRITER, no_space)
    assert_identical(output := classify_images(*flags), unbroken)
    assert output.checkpoints == []
    assert capsys.readouterr().err.count("no room for the checkpoint of step 7") == 1


def test_an_earlier_checkpoint_without_room_leaves_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(OPTIMIZER_WRITER, no_space)
    trainer = small_trainer(tmp_path, save_strategy="steps", save_steps=2)
    with pytest.raises(UserError, match="Only the weights of step 2 had room"):
        trainer.train()
    torch.testing.assert_close(Output(tmp_path / "weights-2").weights, trainer.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saving", ["no", thorough("steps")])
def test_weights_that_are_not_finite_are_no_success(classify_images, capsys, saving):
    output = classify_images(*TRAIN, "--max_steps=2", "--learning_rate=1e39", f"--save_strategy={saving}", code=2)
    assert "not finite, so these weights are not saved" in capsys.readouterr().err
    assert not list(output.path.rglob("*.safetensors"))
    assert classify_images(*TRAIN, "--max_steps=2").weights


def test_a_script_cannot_save_weights_that_are_not_finite(tmp_path):
    (trainer := small_trainer(tmp_path, learning_rate=1e39, max_steps=2)).train()
    with pytest.raises(UserError, match="not finite"):
        trainer.save_model()
    assert not list(tmp_path.iterdir())


def test_a_hung_step_says_where_it_is_and_still_saves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gaudi_core.common.signals._SECONDS_TO_HEED", 0.05)
    messages = []

    def wait_for_a_card():
        threading.Timer(0, os.kill, (os.getpid(), signal.SIGTERM)).start()
        while "has not stopped" not in "".join(messages):
            assert len(messages) < 500
            time.sleep(0.02)
            messages.append(capsys.readouterr().err)

    before_update(monkeypatch, 2, wait_for_a_card)
    with pytest.raises(KeyboardInterrupt):
        small_trainer(tmp_path).train()
    assert "in wait_for_a_card" in "".join(messages)
    assert Output(tmp_path).checkpoints == [2]


def test_a_signal_while_the_model_is_written_waits_for_it(classify_images, monkeypatch):
    fsync = os.fsync
    before_update(monkeypatch, 7, lambda: monkeypatch.setattr(os, "fsync", signalled))

    def signalled(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        signal.raise_signal(signal.SIGINT)

    assert classify_images(*TRAIN, "--save_strategy=no", code=130).weights


@pytest.fixture
def job(tiny_vit, images):
    words = ["classify", "--model_name_or_path", tiny_vit, "--train_dir", images / "train", "--do_train"]
    return [*map(str, words), "--device=cpu", "--report_to=none", "--logging_steps=1", "--output_dir=out"]


def started(program, words, folder):
    """The process, with both streams in one pipe, and the id to signal."""
    driver = f"import os, sys; print(os.getpid(), flush=True); {program}; import gaudi_vision.cli as cli"
    command = warm.command([sys.executable, "-c", f"{driver}; sys.exit(cli.main(sys.argv[1:]))", *words])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, cwd=folder, env=environment(), text=True, **pipes)
    return process, int(process.stdout.readline())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "number"), [(1, signal.SIGINT), thorough(1, signal.SIGHUP), thorough(2, signal.SIGINT)]
)
def test_a_signal_that_has_ended_the_reader_of_the_output_saves(job, tmp_path, ranks, number):
    process, pid = started(
        "pass", [*job, "--max_steps=100000", "--save_strategy=no", f"--world_size={ranks}"], tmp_path
    )
    with process:
        assert any(line.startswith("step 2/") for line in process.stdout)
        process.stdout.close()
        time.sleep(0.3)  # the next line meets the broken pipe first
        os.kill(pid, number)
    assert (process.returncode, len(Output(tmp_path / "out").checkpoints)) == (128 + number, 1)


@pytest.mark.slow
def test_a_run_that_hangs_before_training_says_where(job, tmp_path):
    hang = (
        "import time, gaudi_core.recipes.run as run; run.place = lambda *_: (print('hung', flush=True), time.sleep(99))"
    )
    process, pid = started(hang, job, tmp_path)
    with process:
        assert "hung\n" in process.stdout
        os.kill(pid, signal.SIGTERM)
        assert " in run_task" in process.stdout.read()
    assert process.returncode != 0

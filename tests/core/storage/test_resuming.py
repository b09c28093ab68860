"""Stops, kills, damage and a full disk cost only the steps since the last checkpoint."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from gaudi_core.common import files
from gaudi_core.recipes import run as recipe
from gaudi_core.recipes.classification import Classifier
from gaudi_core.storage.output import locked
from tests import warm
from tests.accidents import before_update, files_of_at_most
from tests.launching import environment, run_here
from tests.support import STORED, Output, assert_identical, snapshot, thorough, tiny_config, write_model, write_saws

SEVEN_STEPS = ["--do_train", "--max_steps=7", "--per_device_train_batch_size=5", "--logging_steps=2"]


@pytest.mark.parametrize(("workers", "number"), [(0, signal.SIGTERM), (2, signal.SIGINT)])
@pytest.mark.parametrize("name", ["classify", "asr", "classify_images", "lora"])
def test_a_signal_saves_and_the_same_command_ends_bit_identical(
    request, tiny_swin, monkeypatch, capsys, name, workers, number
):
    random_parts = {"classify": ["--max_length_seconds=0.3"], "asr": ["--hidden_dropout=0.1", "--layerdrop=0.3"]}
    random_parts["classify_images"] = ["--model_name_or_path", tiny_swin]
    train = request.getfixturevalue(name)
    flags = [*SEVEN_STEPS, f"--dataloader_num_workers={workers}", *random_parts.get(name, [])]
    unbroken, handler = train(*flags, out="unbroken"), signal.getsignal(number)
    before_update(monkeypatch, 3, lambda: signal.raise_signal(number))
    stopped = train(*flags, code=128 + number)
    assert (stopped.checkpoints, signal.getsignal(number)) == ([3], handler)
    assert "checkpoint-3. To go on, run the same command again." in capsys.readouterr().err
    assert_identical(train(*flags), unbroken)


def test_a_stop_can_be_resumed_whatever_the_flags_say_and_a_second_ctrl_c_does_not_wait(lora, monkeypatch, capsys):
    flags = [*SEVEN_STEPS, "--save_only_model", "--save_steps=1", "--overwrite_output_dir"]
    unbroken = lora(*flags, out="unbroken")
    before_update(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    lora(*flags, code=143)
    assert_identical(lora(*flags, *capsys.readouterr().err.strip().removesuffix(".").split()[-2:]), unbroken)
    before_update(monkeypatch, 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert lora(*SEVEN_STEPS, out="hasty", code=130).checkpoints == []


def test_signals_are_still_caught_while_the_profiler_closes(lora, monkeypatch):
    handlers, handler = [], signal.getsignal(signal.SIGTERM)

    def note_handler(_):
        handlers.append(signal.getsignal(signal.SIGTERM))

    monkeypatch.setattr(torch.profiler, "tensorboard_trace_handler", lambda folder: note_handler)
    lora("--do_train", "--max_steps=3", "--profiling_warmup_steps=1", "--profiling_steps=5")
    assert len(handlers) == 1
    assert handlers[0] != handler


@pytest.mark.slow
@pytest.mark.parametrize("kills", [4, thorough(20)])
def test_kills_change_nothing(tiny_model, sounds, tmp_path, kills):
    words = ["classify", "--model_name_or_path", tiny_model, "--train_dir", sounds / "train", "--do_train"]
    words += [
        "--device=cpu",
        "--report_to=none",
        f"--max_steps={6 * kills + 10}",
        "--per_device_train_batch_size=2",
        "--logging_steps=1",
    ]
    driver = "import os, sys; print(os.getpid(), file=sys.stderr); from gaudi_audio.cli import main; main(sys.argv[1:])"
    saving = [*map(str, words), "--save_steps=1", "--save_total_limit=1", "--output_dir=out"]
    rng, first_steps = random.Random(0), []
    for _ in range(kills):
        command = warm.command([sys.executable, "-c", driver, *saving])
        with subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True) as client:
            process, lines, times = int(client.stderr.readline()), [], []
            while len(times) < 2:
                lines.append(line := client.stderr.readline())
                assert line, lines
                times += [time.monotonic()] * line.startswith("step ")
            time.sleep(rng.uniform(0, 1.5) * min(times[1] - times[0], 0.1))  # anywhere in a step and its checkpoint
            os.kill(process, signal.SIGKILL)
        assert not any("damaged" in line for line in lines)
        first_steps.append(next(int(line.split()[1].split("/")[0]) for line in lines if line.startswith("step ")))
        assert len(Output(tmp_path / "out").checkpoints) in (1, 2)
    assert first_steps == sorted(set(first_steps))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the killed processes
    try:
        run_here(["gaudi-audio", *saving], tmp_path / "out")
        run_here(["gaudi-audio", *words], tmp_path / "unbroken")
    finally:
        torch.set_num_threads(threads)
    assert_identical(Output(tmp_path / "out"), Output(tmp_path / "unbroken"))
    assert not list((tmp_path / "out").glob(".*"))


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "gone": None,
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", "cut"),
        ("optimizer.safetensors", "flipped"),
        ("rng_state.safetensors", "gone"),
        ("trainer_state.json", "gone"),
        ("checkpoint.json", "cut"),
        ("checkpoint.json", "gone"),
        ("config.json", "cut"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(classify_images, tmp_path, capsys, name, damage):
    unbroken = classify_images(*SEVEN_STEPS, "--save_steps=3", out="unbroken")
    for step in (3, 6):
        shutil.copytree(unbroken.path / f"checkpoint-{step}", tmp_path / "out" / f"checkpoint-{step}")
    file = tmp_path / "out" / "checkpoint-6" / name
    file.write_bytes(DAMAGE[damage](file.read_bytes())) if DAMAGE[damage] else file.unlink()
    classify_images(*SEVEN_STEPS, "--resume_from_checkpoint", file.parent, code=2)
    assert_identical(classify_images(*SEVEN_STEPS, "--save_steps=3"), unbroken)
    messages = capsys.readouterr().err
    assert f"checkpoint-6, which is damaged: {name} is" in messages
    assert "checkpoint-3, after step 3" in messages


@pytest.mark.parametrize("where", ["checkpoint", "final model", "flush"])
def test_a_full_disk_is_named_and_leaves_what_was_saved(classify_images, monkeypatch, capsys, where):
    flags = [*SEVEN_STEPS, "--save_total_limit=1", *["--save_strategy=no"] * (where == "final model")]
    earlier = classify_images(*SEVEN_STEPS, "--max_steps=2")
    before = {path: content for path, content in snapshot(earlier.path).items() if path.name != "train_results.json"}

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, files_of_at_most(2**40 if where == "flush" else 30_000):
        if where == "flush":
            patch.setattr(os, "fsync", no_space)
        classify_images(*flags, code=2)
    assert "the disk is full" in capsys.readouterr().err
    assert snapshot(earlier.path) == before
    assert classify_images(*flags).json("trainer_state.json")["global_step"] == 7


def test_a_model_whose_files_were_half_moved_is_completed(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("old")
    replace = Path.replace

    def move_one_and_die(*arguments):
        replace(*arguments)
        raise SystemExit

    monkeypatch.setattr(Path, "replace", move_one_and_die)
    with pytest.raises(SystemExit), files.replacing_files(tmp_path) as staging:
        [(staging / name).write_text("new") for name in "ab"]
    monkeypatch.undo()
    with locked(tmp_path):
        assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "new", "b": "new"}


def test_two_runs_cannot_share_a_folder(lora, monkeypatch, capsys):
    before_update(monkeypatch, 2, lambda: lora(*SEVEN_STEPS, "--overwrite_output_dir", code=2))
    assert lora(*SEVEN_STEPS, "--save_steps=1").checkpoints == [1, 2, 3, 4, 5, 6, 7]
    assert "Another run is using" in capsys.readouterr().err


def test_a_run_that_came_and_went_during_loading_is_kept(lora, monkeypatch, capsys):
    place = recipe.place

    def place_late(*arguments):
        monkeypatch.undo()
        lora(*SEVEN_STEPS, "--max_steps=2")
        place(*arguments)

    monkeypatch.setattr(recipe, "place", place_late)
    assert lora(*SEVEN_STEPS, code=2).checkpoints == [2]
    assert "Another run wrote to" in capsys.readouterr().err


def test_another_learning_rate_resumes_only_from_a_named_checkpoint(lora, capsys):
    folder = lora(*SEVEN_STEPS, "--max_steps=2").path / "checkpoint-2"
    lora(*SEVEN_STEPS, "--learning_rate=0.5", code=2)
    assert "--learning_rate has changed from 0.01 to 0.5" in capsys.readouterr().err
    assert lora(*SEVEN_STEPS, "--learning_rate=0.5", "--resume_from_checkpoint", folder).checkpoints == [2, 7]


def test_a_planted_nan_never_reaches_the_weights(classify_images, monkeypatch, capsys):
    forward, calls = Classifier.forward, []

    def poisoned(*arguments):
        calls.append(1)
        outputs = forward(*arguments)
        outputs["logits"].register_hook(lambda gradient: gradient * (torch.nan if len(calls) == 2 else 1))
        return outputs

    flags = [*SEVEN_STEPS, "--adam_beta1=0", "--save_steps=1"]
    monkeypatch.setattr(Classifier, "forward", poisoned)
    output = classify_images(*flags)
    first, second, third = (Output(output.path / f"checkpoint-{step}").weights for step in (1, 2, 3))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert not torch.equal(third["classifier.weight"], second["classifier.weight"])
    assert all(weight.isfinite().all() for weight in output.weights.values())
    assert output.logged("discarded_steps") == [1]
    assert "not finite in 1 of the latest updates up to step 2" in capsys.readouterr().err


def draw_as_the_stored_run(seed, count, rate):
    words = np.random.SFC64(seed.item()).random_raw(count)
    return torch.from_numpy((words.view(np.uint16)[:count] >= round(rate * 2**16)).view(np.uint8))


def test_a_stored_checkpoint_of_format_1_resumes(classify, tmp_path, monkeypatch):
    # Which masks a generator's state gives is no part of the format, so they are cut as they were for these weights.
    monkeypatch.setattr("gaudi_core.kernels.dropout._draw_kept", draw_as_the_stored_run)
    monkeypatch.setattr("gaudi_audio.data.batches.SCORES_PER_CALL", 0)
    folder, flags = STORED / "format-1" / "checkpoint-2", write_saws(tmp_path / "saws")
    output = classify(*flags, "--model_name_or_path", folder, "--resume_from_checkpoint", folder, data=False)
    torch.testing.assert_close(output.weights, Output(STORED / "format-1").weights, rtol=1e-3, atol=1e-4)


def test_an_optimum_habana_folder_is_a_starting_model_and_its_pickles_never_run(classify, tiny_model, tmp_path, capsys):
    theirs = shutil.copytree(tiny_model, tmp_path / "theirs" / "checkpoint-500")
    for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (theirs / name).write_bytes(b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran"))
    (theirs / "trainer_state.json").write_text(json.dumps({"global_step": 500}))
    (theirs / "gaudi_config.json").write_text(json.dumps({"use_fused_adam": True, "optimum_version": "1.26.1"}))
    flags = [*SEVEN_STEPS, "--model_name_or_path", theirs, "--gaudi_config_name", theirs]
    classify(*flags, out="theirs", code=2)
    assert "give it as --model_name_or_path with another --output_dir" in capsys.readouterr().err
    assert_identical(classify(*flags), classify(*SEVEN_STEPS, out="plain"))
    assert not (tmp_path / "ran").exists()


def test_a_stock_model_that_draws_from_numpy_resumes_exactly(classify, tmp_path, monkeypatch):
    monkeypatch.setattr("gaudi_audio.models.task.check_fitted_forward", lambda *_: "the test says so")
    model = write_model(tmp_path / "model", tiny_config(transformers.Wav2Vec2ConformerConfig, mask_time_length=2))
    flags = [*SEVEN_STEPS, "--model_name_or_path", model, "--mask_time_prob=0.3", "--save_steps=3"]
    unbroken = classify(*flags, out="unbroken")
    assert_identical(classify(*flags, "--resume_from_checkpoint", unbroken.path / "checkpoint-3"), unbroken)

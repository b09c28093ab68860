"""The loop, through the `classify` command."""

import shutil
import threading

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForAudioClassification

from gaudi_audio.data import cache
from gaudi_audio.models import encoder, task
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.recipes.classification import Classifier
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.training.batching import TrainingOrder
from gaudi_core.training.step import Step
from gaudi_core.training.updates import PlannedUpdates
from tests.support import (
    CLOSE,
    FAMILIES,
    NO_DROPOUT,
    NO_RANDOMNESS,
    Output,
    assert_same_run,
    stock_inputs,
    tiny_config,
    write_model,
)

pytestmark = pytest.mark.model


def spy(monkeypatch, owner, name, before):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        before(*args, **kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


def interrupt_at(monkeypatch, step):
    calls = []

    def count(*_):
        calls.append(1)
        if len(calls) == step:
            raise KeyboardInterrupt

    spy(monkeypatch, Step, "update", count)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_twenty_steps_match_a_plain_loop(classify, sounds, tmp_path, family, frozen):
    folder = write_model(tmp_path / "model", tiny_config(**FAMILIES[family]))
    shared = [f"--model_name_or_path={folder}", "--do_train", f"--freeze_feature_encoder={frozen}", *NO_RANDOMNESS]
    start = classify(*shared, "--max_steps=1", "--learning_rate=0", out="start")
    flags = ["--max_steps=20", "--warmup_steps=4", "--weight_decay=0.1", "--max_grad_norm=0.1", "--logging_steps=1"]
    ours = classify(*shared, *flags, "--per_device_train_batch_size=5")

    model = AutoModelForAudioClassification.from_pretrained(start.path).train()
    if frozen:
        model.freeze_feature_encoder()
    exempt = {name: "bias" in name or "layer_norm" in name for name, _ in model.named_parameters()}
    groups = [
        {"params": [weight for name, weight in model.named_parameters() if exempt[name] == key], "weight_decay": decay}
        for key, decay in ((False, 0.1), (True, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20)
    paths = sorted(sounds.glob("train/*/*.wav"))
    order = TrainingOrder(np.ones(len(paths), int), TrainingArguments(per_device_train_batch_size=5, max_steps=20))
    losses, norms = [], []
    for update in order.updates():
        batch = [paths[row] for row in update.batches[0]]
        labels = torch.tensor([model.config.label2id[path.parent.name] for path in batch])
        loss = torch.nn.functional.cross_entropy(
            torch.cat([model(stock_inputs(path)).logits for path in batch]), labels
        )
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    assert max(norms) > 0.1, "clipping never acted"
    assert ours.logged("loss") == pytest.approx(losses, abs=1e-5)
    assert ours.logged("grad_norm") == pytest.approx(norms, rel=1e-3)
    assert ours.results["train_loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    trained = AutoModelForAudioClassification.from_pretrained(ours.path)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), **CLOSE[torch.float32])


def test_batch_8_equals_batch_2_with_accumulation_4(classify):
    # 21 rows leave each epoch a short last update. SpecAugment, LayerDrop and random crops are on.
    flags = ["--do_train", "--do_eval", "--max_train_samples=21", "--max_length_seconds=0.4", *NO_DROPOUT]
    flags += ["--layerdrop=0.3"]
    whole = classify(*flags, "--per_device_train_batch_size=8", out="whole")
    split = classify(
        *flags, "--per_device_train_batch_size=2", "--gradient_accumulation_steps=4", "--per_device_eval_batch_size=1"
    )
    assert_same_run(whole, split)
    assert split.results["train_samples_per_second"] * split.results["train_runtime"] == pytest.approx(63, rel=0.01)


@pytest.mark.parametrize("seconds", [20, 0.4], ids=["whole clips", "some cropped"])
def test_cache_on_equals_cache_off(classify, seconds):
    flags = ["--do_train", "--eval_strategy=epoch", f"--max_length_seconds={seconds}"]
    on, off = classify(*flags, out="on"), classify(*flags, "--no_encoder_cache", out="off")
    assert (on.run["kernels"].get("encoder"), off.run["kernels"].get("encoder")) == ("cached", None)
    assert_same_run(on, off)
    assert not (on.path / ".scratch").exists()


def test_the_frozen_encoder_runs_once_for_each_clip(classify, monkeypatch):
    clips = []
    spy(monkeypatch, encoder.PackedEncoder, "forward", lambda _, inputs: clips.append(count_clips(inputs)))
    monkeypatch.setattr(task, "check_static_forward", lambda *_: None)
    classify("--do_train", "--num_train_epochs=4", "--eval_strategy=epoch")
    assert sum(clips) == 24 + 9


def count_clips(inputs):
    return len(inputs["slot_owner"][inputs["slot_counts"] > 1].unique())


def test_a_single_epoch_fills_no_cache_and_a_full_disk_is_announced(classify, monkeypatch):
    assert "encoder" not in classify("--do_train", "--num_train_epochs=1", out="once").run["kernels"]
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "free disk" in classify("--do_train").run["fallbacks"][0]["reason"]


@pytest.mark.parametrize("seconds", [20, 0.56, 0.4], ids=["whole clips", "cropped in some batches", "some cropped"])
def test_planned_shapes_are_few_and_change_nothing(classify, monkeypatch, seconds):
    flags = ["--do_train", "--do_eval", "--per_device_train_batch_size=5", "--layerdrop=0.5", "--weight_decay=0.1"]
    flags += [*NO_DROPOUT, f"--max_length_seconds={seconds}"]
    exact = classify(*flags, out="exact")
    shapes = set()

    def note_shapes(_, inputs):
        shapes.add(tuple(getattr(each, "shape", each) for each in torch.utils._pytree.tree_leaves(inputs)))

    spy(monkeypatch, Classifier, "forward", note_shapes)
    monkeypatch.setattr(CpuRuntime, "compiles_all", True)  # as a card does, so that the waveform is padded too
    planned = classify(*flags, "--max_shapes=4")
    assert len(shapes) == 4
    assert exact.results["train_padding_fraction"] == 0 < planned.results["train_padding_fraction"] < 0.2
    assert_same_run(exact, planned)


def test_gradient_checkpointing_changes_nothing(classify):
    flags = ["--do_train", "--no_freeze_feature_encoder"]
    assert_same_run(classify(*flags, out="plain"), classify(*flags, "--gradient_checkpointing"))


@pytest.mark.slow
def test_compiled_blocks_change_nothing(classify):
    flags = ["--do_train", "--max_steps=4", *NO_DROPOUT, "--max_shapes=1"]
    compiled = classify(*flags, "--torch_compile", "--torch_compile_backend=aot_eager")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert_same_run(classify(*flags, out="plain"), compiled)


def test_bf16_trains_close_to_fp32_and_a_cpu_without_it_says_so(classify, monkeypatch):
    flags = ["--do_train", "--do_eval", "--bf16", *NO_RANDOMNESS]
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: False)
    wide = classify(*flags, out="wide")
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)
    narrow, uncached = classify(*flags), classify(*flags, "--no_encoder_cache", out="uncached")
    assert (wide.run["precision"], wide.run["fallbacks"][0]["wanted"]) == ("fp32", "bf16")
    assert (narrow.run["precision"], narrow.run["fallbacks"]) == ("bf16", [])
    assert 0 < abs(narrow.results["eval_loss"] - wide.results["eval_loss"]) < 0.02
    assert narrow.results["eval_loss"] == pytest.approx(uncached.results["eval_loss"], abs=0.005)
    assert {weight.dtype for weight in narrow.weights.values()} == {torch.float32}


def test_an_hmp_era_config_trains_in_bf16(classify, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)
    (tmp_path / "old.json").write_text('{"use_habana_mixed_precision": true, "hmp_bf16_ops": ["linear"]}')
    output = classify("--do_train", "--max_steps=2", "--gaudi_config_name", tmp_path / "old.json")
    assert output.run["precision"] == "bf16"
    assert "conv1d" in output.json("gaudi_config.json")["autocast_bf16_ops"]


def test_nothing_is_read_between_log_lines_and_batches_come_from_another_thread(classify, monkeypatch):
    steps, reads, threads = [], set(), set()
    spy(monkeypatch, Step, "update", lambda *_: steps.append(1))
    spy(monkeypatch, PlannedUpdates, "_collate", lambda *_: threads.add(threading.current_thread()))
    for name in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
        spy(monkeypatch, torch.Tensor, name, lambda *_: reads.add(len(steps)))
    classify("--do_train", "--max_steps=12", "--logging_steps=5", "--max_shapes=4")
    assert reads - {0, 1} == {5, 10, 12}
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("damage_cache", [False, True])
def test_a_resumed_run_ends_bit_identical(classify, monkeypatch, tmp_path, damage_cache):
    flags = ["--do_train", "--per_device_train_batch_size=5", "--save_steps=4", "--logging_steps=3"]
    flags += ["--max_length_seconds=0.4", "--warmup_steps=2"]
    unbroken = classify(*flags, out="unbroken")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 11)
        assert classify(*flags, code=130).checkpoints == [4, 8]
    if damage_cache:
        (features,) = (tmp_path / "out").rglob("*.features")
        features.write_bytes(features.read_bytes()[::-1])
    fills = []
    spy(monkeypatch, cache.FeatureCache, "_fill", lambda *_: fills.append(1))
    resumed = classify(*flags, "--dataloader_num_workers=2")

    assert len(fills) == damage_cache
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.logged("loss") == unbroken.logged("loss")
    assert resumed.results["train_loss"] == unbroken.results["train_loss"]
    # Steps 9 and 10 end an epoch with 5 and 4 rows, and a whole epoch of 24 follows.
    assert resumed.results["train_samples_per_second"] * resumed.results["train_runtime"] == pytest.approx(33, rel=0.01)


def test_repeating_a_finished_run_keeps_its_results(classify, capsys):
    first = classify("--do_train")
    results, run, card = first.results, first.run, (first.path / "README.md").read_text()
    again = classify("--do_train", "--logging_steps=3")
    assert (again.results, again.run, (again.path / "README.md").read_text()) == (results, run, card)
    assert "nothing is left to train" in capsys.readouterr().err


def test_a_named_checkpoint_resumes_into_another_folder(classify):
    first = classify("--do_train", "--save_steps=4", out="first")
    second = classify("--do_train", "--resume_from_checkpoint", first.path / "checkpoint-4")
    torch.testing.assert_close(second.weights, first.weights, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["epoch", "best", "no"])
def test_the_best_model_is_kept_and_loaded(classify, strategy):
    # With the direction reversed, the best evaluation is an early one.
    flags = ["--do_train", "--num_train_epochs=5", "--eval_strategy=epoch", f"--save_strategy={strategy}"]
    output = classify(*flags, "--load_best_model_at_end", "--greater_is_better", "--save_total_limit=1")
    losses, best = output.logged("eval_loss"), output.json("trainer_state.json")["best_global_step"]
    assert output.results["eval_loss"] == max(losses) > losses[-1]
    assert output.checkpoints == ([best, 15] if strategy == "epoch" else [best])
    torch.testing.assert_close(output.weights, Output(output.path / f"checkpoint-{best}").weights, rtol=0, atol=0)


def test_a_diverged_run_stops_and_saves_nothing(classify, capsys):
    output = classify("--do_train", "--learning_rate=1e30", code=2)
    assert "Lower --learning_rate" in capsys.readouterr().err
    assert not list(output.path.rglob("*.safetensors"))


def test_a_cache_past_its_limit_is_not_made(classify):
    (fallback,) = classify("--do_train", "--max_encoder_cache_gb=1e-6").run["fallbacks"]
    assert "over --max_encoder_cache_gb" in fallback["reason"]

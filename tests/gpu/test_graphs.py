"""Updates that are replayed as CUDA graphs, against those that are not."""

import math
import shutil

import pytest
import torch
import transformers

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from gaudi_core.training import replayed, step
from tests.support import CLOSE, NO_DROPOUT, assert_same_run, tiny_config, write_model
from tests.text_models import job

STEPS = ["--do_train", "--do_eval", "--max_steps=12", "--logging_steps=1", "--learning_rate=1e-3", "--device=cuda"]
STEPS += ["--per_device_train_batch_size=5", "--max_shapes=3", "--weight_decay=0.1", "--cuda_graphs"]
ACCUMULATES = "--gradient_accumulation_steps=2"


@pytest.fixture(params=["classify", "asr", "lora", "classify_images"])
def run(request, tiny_swin):
    """Each has dropout or stochastic depth."""
    flags = [f"--model_name_or_path={tiny_swin}"] * (request.param == "classify_images")
    flags += ["--layerdrop=0"] * (request.param == "classify")  # a gated layer would draw other dropout masks
    return lambda *more, **options: request.getfixturevalue(request.param)(*STEPS, *flags, *more, **options)


def assert_replays_as_plain(run, *flags):
    graphs, plain = run(*flags), run(*flags, "--cuda_graphs=False", out="plain")
    assert (graphs.run["kernels"]["training"], graphs.run["fallbacks"]) == ("CUDA graphs", [])
    assert "training" not in plain.run["kernels"]
    for name in ("loss", "grad_norm"):
        assert graphs.logged(name) == pytest.approx(plain.logged(name), rel=1e-4)
    assert_same_run(graphs, plain)


@pytest.mark.parametrize("flags", [[], [ACCUMULATES, "--eval_strategy=epoch"], ["--gradient_checkpointing"]])
def test_a_replay_gives_the_same_run_dropout_included(run, flags, no_waiting):
    assert_replays_as_plain(run, *flags)


@pytest.mark.parametrize("recipe", ["classify", "asr", "lora"])
def test_variable_length_attention_stays_near_the_cpu(request, recipe):
    run, flags = request.getfixturevalue(recipe), [*STEPS, *(["--lora_dropout=0"] if recipe == "lora" else NO_DROPOUT)]
    narrow, on_cpu = run(*flags, "--bf16"), run(*flags, "--device=cpu", out="cpu")
    assert (narrow.run["kernels"]["attention"], narrow.run["fallbacks"]) == ("variable-length flash attention", [])
    assert narrow.logged("loss") == pytest.approx(on_cpu.logged("loss"), rel=0.02)


def test_the_check_of_the_step_passes_and_leaves_no_trace(run, monkeypatch, capsys):
    unchecked = run(out="unchecked")
    monkeypatch.delenv("GAUDI_SKIP_STEP_CHECK")
    monkeypatch.setenv("XDG_CACHE_HOME", str(unchecked.path / "cache"))
    assert_same_run(run(), unchecked)
    assert "Checking the step" in capsys.readouterr().err


def test_compiled_blocks_replay(classify_images):
    assert_replays_as_plain(classify_images, *STEPS, "--torch_compile")


@pytest.mark.parametrize("flags", [[], [ACCUMULATES]])
def test_a_resumed_run_is_the_whole_one(run, flags):
    whole = run(*flags, "--save_steps=6")
    shutil.copytree(whole.path / "checkpoint-6", whole.path.parent / "resumed" / "checkpoint-6")
    resumed = run(*flags, "--save_steps=6", out="resumed")
    assert resumed.run["kernels"]["training"] == "CUDA graphs"
    assert_same_run(resumed, whole)


def test_each_replay_draws_new_dropout(lora):
    flags = [*STEPS, "--per_device_train_batch_size=32", "--learning_rate=0", "--max_steps=4"]
    fixed, dropping = (lora(*flags, f"--lora_dropout={rate}", out=str(rate)).logged("grad_norm") for rate in (0, 0.5))
    assert fixed == pytest.approx([fixed[0]] * 4, rel=1e-5)
    assert len({round(norm / fixed[0], 4) for norm in dropping}) == 4


@pytest.mark.parametrize("flags", [[], [ACCUMULATES]])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_update_that_is_not_finite_gets_a_zero_gradient(classify, monkeypatch, flags, bad):
    def spoilt(batch, terms, with_share=step.with_share):
        return [batch.inputs, torch.tensor(bad)] if 0 in batch.rows else with_share(batch, terms)

    for module in (step, replayed):
        monkeypatch.setattr(module, "with_share", spoilt)
    flags = [*STEPS, *flags, *NO_DROPOUT]
    output, on_cpu = classify(*flags), classify(*flags, "--device=cpu", out="cpu")
    assert output.run["kernels"]["training"] == "CUDA graphs"
    assert output.logged("discarded_steps") == on_cpu.logged("discarded_steps") != []
    assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert all(weight.isfinite().all() for weight in output.weights.values())


def test_a_stock_model_that_draws_on_the_host_is_not_replayed(classify, tmp_path, monkeypatch):
    monkeypatch.setattr("gaudi_audio.models.task.check_fitted_forward", lambda *_: "the test says so")
    model = write_model(tmp_path / "model", tiny_config(transformers.Wav2Vec2ConformerConfig))
    flags = [*STEPS, f"--model_name_or_path={model}"]
    plain, asked = classify(*flags, "--cuda_graphs=False"), classify(*flags, out="asked")
    assert "training" not in plain.run["kernels"] | asked.run["kernels"]
    assert "draws random numbers on the host" in asked.run["fallbacks"][-1]["reason"]
    assert_same_run(asked, plain)


def test_a_capture_that_fails_leaves_the_plain_run(lora, monkeypatch):
    def waiting(self, total, finish=step.Step._finish):
        if torch.cuda.is_current_stream_capturing():
            total.item()
        return finish(self, total)

    monkeypatch.setattr(step.Step, "_finish", waiting)
    failed, plain = lora(*STEPS), lora(*STEPS, "--cuda_graphs=False", out="plain")
    assert "the capture failed" in failed.run["fallbacks"][0]["reason"]
    assert_same_run(failed, plain)


class Reading(torch.nn.Dropout):
    def forward(self, hidden):
        return super().forward(hidden) if hidden.isfinite().all() else hidden


def change(keywords, case):
    model = keywords["model"]
    if case == "hook":
        model.classifier.register_forward_hook(lambda *_: None)
    elif case == "read":
        model.dropout = Reading(0.1)
    elif case == "batch norm":
        model.dropout = torch.nn.BatchNorm1d(32)
    elif case == "unplanned":
        pad = transformers.DataCollatorWithPadding(keywords["processing_class"])
        keywords["data_collator"] = lambda rows: {
            **pad(rows),
            "position_ids": torch.arange(max(len(row["input_ids"]) for row in rows))[None],
        }
    return keywords


@pytest.mark.parametrize(
    ("kind", "case", "reason"),
    [
        ("bert", None, None),
        ("gpt2", None, None),
        ("bert", "batch norm", None),
        ("bert", "hook", "a replay would skip the model's hooks"),
        ("bert", "read", "the model reads a value from the device (__bool__), which a replay would freeze"),
        ("bert", "unplanned", "some batches have a shape that was not planned"),
    ],
)
def test_gaudi_trainer_replays_or_says_why_not(tmp_path, kind, case, reason):
    def train(cuda_graphs):
        options = {"device": "cuda", "report_to": "none", "max_steps": 20, "max_shapes": 2, "cuda_graphs": cuda_graphs}
        args = GaudiTrainingArguments(tmp_path, per_device_train_batch_size=4, save_strategy="no", **options)
        trainer = GaudiTrainer(args=args, **change(job(kind, dropout=0.1), case))
        return trainer.train().training_loss, trainer.model.state_dict(), trainer._runtime

    (loss, weights, runtime), (plain_loss, plain_weights, plain_runtime) = train(True), train(False)
    reasons = [each["reason"] for each in runtime.record.fallbacks if each["wanted"] == "CUDA graphs"]
    assert reasons == [reason] * bool(reason)
    assert ("training" in runtime.kernels) == (case not in ("hook", "read"))
    assert "training" not in plain_runtime.kernels
    assert loss == pytest.approx(plain_loss, abs=1e-5)
    torch.testing.assert_close(weights, plain_weights, **CLOSE[torch.float32])

"""Optimizers and schedules, against transformers' own."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gaudi_core import GaudiTrainingArguments, UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.parsing import parse
from gaudi_core.storage.nested import load_nested, save_nested
from tests.core.training.test_replayed import replay_by_calling  # noqa: F401 - a fixture
from tests.optimizing import OWN, build, rates_of, train, train_stock
from tests.support import CLOSE

pytestmark = pytest.mark.model

EXACT = {"rtol": 0, "atol": 0}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 1}
CURVES = {
    "cosine": {"num_cycles": 0.4},
    "cosine_with_restarts": {"num_cycles": 2},
    "polynomial": {"power": 2, "lr_end": 0.01},
    "inverse_sqrt": {"timescale": 3},
    "cosine_with_min_lr": {"min_lr": 0.01},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.2, "warmup_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 5, "decay_type": "1-sqrt"},
    "linear": {},
    "constant_with_warmup": {},
}
FOLLOWERS = {
    "reduce_lr_on_plateau": {"patience": 1, "threshold": 0.9},
    "greedy": {"patience": 1, "factor": 0.8, "smooth": True, "window_size": 2},
}
CASES = {
    "adamw": {"warmup_steps": 2},
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"},
    "bare sgd": {"optim": "sgd", "max_grad_norm": 0},
    "adagrad": {"optim": "adagrad", "optim_args": "lr_decay=0.1"},
    "rmsprop": {"optim": "rmsprop", "optim_args": "momentum=0.5,centered=true", "warmup_steps": 2},
    "adafactor": {"optim": "adafactor"},
    **{kind: {"lr_scheduler_type": kind, "lr_scheduler_kwargs": each, **EVALUATES} for kind, each in FOLLOWERS.items()},
    **{f"own {name}": {"own": name, "warmup_steps": 2} | (EVALUATES if name == "plateau" else {}) for name in OWN},
}


def test_each_of_transformers_names_is_taken_or_refused_with_a_reason():
    assert {*CURVES, *FOLLOWERS, "constant"} == {each.value for each in transformers.SchedulerType}
    for name in transformers.training_args.OptimizerNames:
        try:
            assert GaudiTrainingArguments(optim=name).optim == name.value
        except UserError as error:
            assert str(error).startswith(f"--optim {name.value} is not supported: it")  # noqa: PT017


@pytest.mark.parametrize("warmup", [0, 4])
@pytest.mark.parametrize("kind", CURVES)
def test_learning_rates_are_transformers(kind, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    stock = transformers.get_scheduler(kind, optimizer, warmup, 20, CURVES[kind])
    flags = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": CURVES[kind], "warmup_steps": warmup}
    for rate in rates_of(TrainingArguments(learning_rate=0.1, **flags), 20):
        assert rate == stock.get_last_lr()[0]
        optimizer.step()
        stock.step()


def test_the_curves_that_transformers_would_flatten_or_refuse():
    rates = rates_of(TrainingArguments(learning_rate=7, lr_scheduler_type="constant", warmup_ratio=0.07), 100)
    assert (rates[1], rates[7], rates[99]) == (1, 7, 7)
    assert rates_of(TrainingArguments(learning_rate=1e-8, lr_scheduler_type="polynomial"), 2) == [1e-8] * 2
    assert rates_of(TrainingArguments(learning_rate=1, lr_scheduler_type="polynomial", warmup_steps=2), 2) == [0, 0.5]


def test_scheduler_kwargs_come_in_every_form(tmp_path):
    text = json.dumps(options := {"min_lr": 1e-6})
    (tmp_path / "flags.json").write_text(json.dumps({"lr_scheduler_kwargs": options}))
    stock = transformers.HfArgumentParser(GaudiTrainingArguments)
    for args in (
        parse(TrainingArguments, ["--lr_scheduler_kwargs", text], ""),
        parse(TrainingArguments, [str(tmp_path / "flags.json")], ""),
        GaudiTrainingArguments(lr_scheduler_kwargs=text),
        GaudiTrainingArguments(lr_scheduler_kwargs=options),
        stock.parse_args_into_dataclasses(["--lr_scheduler_kwargs", text, "--optim=sgd"])[0],
        stock.parse_json_file(tmp_path / "flags.json")[0],
    ):
        assert args.lr_scheduler_kwargs == options


@pytest.mark.parametrize("case", CASES)
def test_weights_and_rates_are_transformers_and_a_resume_is_exact(tmp_path, case):
    weights, facts = train(tmp_path / "ours", **CASES[case])
    expected, rates = train_stock(tmp_path / "stock", **CASES[case])
    assert facts["rates"] == rates
    assert len(set(rates)) > 1
    torch.testing.assert_close(weights, dict(expected), **CLOSE[torch.float32])
    resumed, later = train(tmp_path / "resumed", resume=tmp_path / "ours" / "checkpoint-3", **CASES[case])
    torch.testing.assert_close(resumed, weights, **EXACT)
    assert later["rates"] == rates


@pytest.mark.parametrize("case", ["adamw", "sgd", "adafactor"])
@pytest.mark.parametrize("layers", [["body", "norm", "head"], ["head"]])
def test_bf16_weights_train_and_resume(tmp_path, case, layers):
    weights, _ = train(tmp_path / "ours", bf16=layers, **CASES[case])
    expected, _ = train_stock(tmp_path / "stock", bf16=layers, **CASES[case])
    torch.testing.assert_close(weights, dict(expected), rtol=2e-2, atol=5e-3)
    resumed, _ = train(tmp_path / "resumed", bf16=layers, resume=tmp_path / "ours" / "checkpoint-3", **CASES[case])
    torch.testing.assert_close(resumed, weights, **EXACT)


@pytest.mark.parametrize("case", ["adamw", "sgd", "adagrad", "rmsprop", "adafactor"])
@pytest.mark.parametrize("bad_step", [1, 3])
def test_the_optimizer_gets_clipped_gradients_and_zeros_for_a_bad_one(tmp_path, case, bad_step):
    norms = []

    class Measuring(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(float(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])))

        def on_optimizer_step(self, *_, model, **__):
            assert all(each.grad is not None for each in model.parameters())

    def run(name, *callbacks):
        trainer = build(tmp_path / name, **CASES[case])
        trainer.model.head.bias.register_hook(
            lambda gradient: gradient * (torch.nan if trainer.state.global_step + 1 == bad_step else 1)
        )
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.train()
        return dict(trainer.model.state_dict())

    torch.testing.assert_close(run("unwatched"), run("watched", Measuring), **CLOSE[torch.float32])
    assert (len(norms), norms.count(0), norms[bad_step - 1], max(norms)) == (6, 1, 0, pytest.approx(0.5))


def test_a_metric_is_followed_in_its_own_direction(tmp_path):
    flags = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, **EVALUATES}
    flags["learning_rate"] = 1e-3  # so that the loss falls in each step
    assert set(train(tmp_path / "lower", **flags)[1]["rates"]) == {1e-3}
    assert train(tmp_path / "higher", greater_is_better=True, **flags)[1]["rates"][2] == pytest.approx(1e-4)


def test_the_default_optimizer_handed_back_stays_fused_and_keeps_its_rates(tmp_path, capsys):
    trainer = build(tmp_path, own="handed back", lr_scheduler_type="cosine")
    trainer.train()
    assert trainer.lr_scheduler.base_lrs == [0.02, 0.04]
    assert trainer._runtime.record.kernels["optimizer"] == "torch.optim.AdamW (fused)"
    assert "script's own" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"own": "handed back"}, None),
        (CASES["reduce_lr_on_plateau"], None),
        (CASES["sgd"], "this is SGD"),
        ({"own": "two rates"}, "needs the fused AdamW"),
        ({"watch": True}, "skip the callbacks"),
    ],
)
def test_cuda_graphs_replay_the_fused_adamw_alone(tmp_path, replay_by_calling, options, reason):  # noqa: F811
    expected, plain = train(tmp_path / "plain", max_shapes=1, **options)
    replay_by_calling()
    weights, facts = train(tmp_path / "replayed", max_shapes=1, **options)
    assert [reason in each["reason"] for each in facts["fallbacks"]] == [True] * bool(reason)
    assert (facts["rates"], facts["entered"]) == (plain["rates"], plain["entered"])
    torch.testing.assert_close(weights, expected, **CLOSE[torch.float32])


def curve(kind, **options):
    return {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_kwargs": "{min_lr: 1}"}, "must be JSON"),
        (curve("cosine", num_cycle=1), "Did you mean num_cycles"),
        (curve("linear", power=1), "power, which linear lacks"),
        (curve("cosine", last_epoch=3), "last_epoch, which cosine lacks"),
        (curve("polynomial", power="2"), "power .* must be a number"),
        (curve("polynomial", power=[2]), "cannot run with"),
        (curve("cosine_with_min_lr"), "One of min_lr or min_lr_rate"),
        (curve("warmup_stable_decay"), "num_decay_steps"),
        (curve("greedy"), "Add --eval_strategy"),
        (curve("reduce_lr_on_plateau", mode="max") | EVALUATES, "the best loss is the min"),
        ({"optim": "sgd", "optim_args": "momentum"}, "must be of the form"),
        ({"optim": "sgd", "optim_args": "momentum=much"}, "cannot run with --optim_args"),
        ({"optim": "sgd", "optim_args": "momentun=0.9"}, "momentun, which sgd lacks"),
        ({"optim": "sgd", "optim_args": "weight_decay=0.1"}, "Use --weight_decay"),
        ({"optim": "rmsprop", "optim_args": "centered=ture"}, "true or false"),
        ({"own": lambda model: (torch.optim.LBFGS(model.parameters()), None)}, "LBFGS is not supported"),
        ({"own": lambda model: (torch.optim.SGD([torch.zeros(1)]), None)}, "not the model's"),
        ({"own": lambda model: (transformers.Adafactor(model.parameters()), None)}, "has no rate"),
        ({"own": lambda model: (OWN["fused"](model)[0], OWN["one cycle"](model)[1])}, "another optimizer"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (curve("constant", num_cycles=1), "num_cycles in --lr_scheduler_kwargs has no effect"),
        (curve("warmup_stable_decay", num_decay_steps=2, decay_type="linear", num_cycles=1), "num_cycles in"),
        (curve("greedy") | EVALUATES | {"warmup_steps": 2}, "has no warm-up"),
        ({"optim": "adafactor", "optim_args": "beta1=0.9"}, "beta1=0.9 in --optim_args has no effect"),
        ({"optim": "sgd", "adam_beta1": 0.5}, "--adam_beta1 has no effect"),
        (
            {"own": "fused", "optim": "sgd"},
            "own AdamW runs, so only the script can give effect to --learning_rate, --optim",
        ),
        (
            {"own": "one cycle", "warmup_steps": 2},
            "own OneCycleLR runs, so only the script can give effect to --warmup",
        ),
    ],
)
def test_what_has_no_effect_is_announced(tmp_path, capsys, options, message):
    train(tmp_path, **options)
    assert message in capsys.readouterr().err


def test_a_paged_adamw_is_ours_and_a_resume_takes_no_other_optimizer(tmp_path, capsys):
    TrainingArguments(optim="paged_adamw_8bit", optim_args="block_size=8").announce_ignored()
    assert capsys.readouterr().err.count("note:") == 2
    adamw, _ = train(tmp_path / "adamw")
    train(tmp_path / "sgd", **CASES["sgd"])
    saved = {name: tmp_path / name / "checkpoint-3" for name in ("adamw", "sgd")}
    assert "head.bias.momentum_buffer" in load_file(saved["sgd"] / "optimizer.safetensors")
    torch.testing.assert_close(
        train(tmp_path / "on", optim="paged_adamw_8bit", resume=saved["adamw"])[0], adamw, **EXACT
    )
    for name, options, message in [
        ("adamw", CASES["sgd"], "from AdamW to SGD"),
        ("sgd", {}, "from SGD to AdamW"),
        ("sgd", {"optim": "sgd"}, "--optim_args has changed"),
        ("sgd", {"own": "one cycle"}, "to OneCycleLR"),
    ]:
        with pytest.raises(UserError, match=message):
            train(tmp_path / "other", resume=saved[name], **options)


def test_a_weight_that_thaws_in_the_middle_is_refused(tmp_path):
    trainer = build(tmp_path, own=lambda model: (model.norm.requires_grad_(False), OWN["fused"](model))[1])

    class Thawing(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.requires_grad_(True)

    trainer.add_callback(Thawing)
    with pytest.raises(UserError, match="frozen when training began"):
        trainer.train()


def test_state_that_needs_pickle_is_left_out_and_named(tmp_path, capsys):
    kept = {"best": float("inf"), "betas": (0.9, None), "by number": {3: [True]}}
    save_nested({"kept": kept | {"projector": object(), "curve": abs}}, tmp_path / "state")
    assert load_nested(tmp_path / "state") == {"kept": kept}
    assert "starts projector afresh" in capsys.readouterr().err

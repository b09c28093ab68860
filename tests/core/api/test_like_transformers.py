"""Scripts that change the trainer, run by `GaudiTrainer` and by transformers' `Trainer` on rows in one order."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from gaudi_core.training.batching import TrainingOrder
from tests.changed_scripts import Freezing, Plain, Weighted, with_adapter
from tests.decoders import make_decoder
from tests.text_models import job

pytestmark = pytest.mark.model

EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]
SHARED = {"report_to": "none", "learning_rate": 3e-3, "adam_epsilon": 1e-6, "weight_decay": 0.1, "disable_tqdm": True}
SHARED |= {"per_device_train_batch_size": 10, "num_train_epochs": 2, "logging_steps": 4, "save_strategy": "no"}


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []


def record(name):
    def on_event(self, args, state, control, **given):
        flags = control.should_log, control.should_evaluate, control.should_save
        self.events.append((name, state.global_step, round(state.epoch or 0, 6), flags))

    return on_event


for name in EVENTS:
    setattr(Recorder, name, record(name))


class InOurOrder(torch.utils.data.Sampler):
    def __init__(self, rows, args):
        self.rows, self.order, self.epoch = rows, TrainingOrder(np.ones(rows, int), args), 0

    def __len__(self):
        return self.rows

    def __iter__(self):
        self.epoch += 1
        updates = (each for each in self.order.updates() if each.seed.epoch == self.epoch - 1)
        return iter([row for update in updates for batch in update.batches for row in batch])


@pytest.fixture
def both(tmp_path):
    def run(make_keywords, mixin=object, ours_only=(), **flags):
        our_args = GaudiTrainingArguments(
            tmp_path / "ours", device="cpu", save_last_ckpt=False, **SHARED | flags | dict(ours_only)
        )
        their_args = transformers.TrainingArguments(tmp_path / "theirs", use_cpu=True, **SHARED | flags)
        order = {"_get_train_sampler": lambda self, data=None: InOurOrder(len(self.train_dataset), our_args)}
        trainers = []
        for base, args, members in ((GaudiTrainer, our_args, {}), (transformers.Trainer, their_args, order)):
            trainer = type("Script", (base,) if mixin is object else (mixin, base), members)(
                args=args, **make_keywords()
            )
            trainer.result = trainer.train()
            trainers.append(trainer)
        ours, theirs = trainers
        torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-5)
        assert ours.result.global_step == theirs.result.global_step
        for key in ("loss", "eval_loss", "learning_rate"):
            logged = [[entry[key] for entry in each.state.log_history if key in entry] for each in trainers]
            assert logged[0] == pytest.approx(logged[1], abs=1e-4)
        return ours, theirs

    return run


class WeightedWithoutCount(Weighted):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        if hasattr(self, "loss_is_scaled_for_ga"):
            self.loss_is_scaled_for_ga = False
        else:  # as older releases of transformers ask for it
            self.model_accepts_loss_kwargs = False


@pytest.mark.parametrize(("strategy", "accumulation", "max_shapes"), [("steps", 2, None), ("epoch", 1, 3)])
def test_a_weighted_loss_early_stopping_and_an_adapter(both, strategy, accumulation, max_shapes):
    def keywords():
        return with_adapter(job("bert")) | {"callbacks": [Recorder, transformers.EarlyStoppingCallback(2, 0.2)]}

    flags = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": 3, "save_steps": 3}
    flags |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 9}
    flags |= {"gradient_accumulation_steps": accumulation, "eval_on_start": strategy == "epoch"}
    ours, theirs = both(keywords, Weighted, {"max_shapes": max_shapes}, **flags)
    assert 0 < ours.state.global_step < ours.state.max_steps
    assert ours.state.best_global_step == theirs.state.best_global_step
    for each in (ours, theirs):
        each.evaluate()
        each.predict(each.eval_dataset)
    assert ours.pop_callback(Recorder).events == theirs.pop_callback(Recorder).events
    start = with_adapter(job("bert"))["model"].state_dict()
    assert max((ours.model.state_dict()[name] - each).abs().max() for name, each in start.items()) > 1e-3


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return functional.cross_entropy(logits, labels[:, 1:], reduction="sum", label_smoothing=0.2) / num_items_in_batch


class OwnOptimizer:
    def create_optimizer(self, model=None):
        decayed = self.get_decay_parameter_names(self.model)
        named = dict(self.model.named_parameters())
        groups = [{"params": [named.pop(name) for name in decayed], "lr": 1e-3}, {"params": list(named.values())}]
        kind, keywords = self.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = kind(groups, **keywords | {"weight_decay": 0.3})
        return self.optimizer


def with_sgd(keywords):
    optimizer = torch.optim.SGD(keywords["model"].parameters(), 0.1, momentum=0.9)
    return keywords | {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5))}


def with_model_init():
    keywords = job("bert")
    config = keywords.pop("model").config
    return keywords | {"model_init": lambda: transformers.BertForSequenceClassification(config)}


ACCUMULATES = {"gradient_accumulation_steps": 3}  # which leaves an epoch's last update short
SGD = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})}
CASES = {
    "compute_loss_func": (
        lambda: job("gpt2") | {"model": make_decoder("llama"), "compute_loss_func": summed_loss},
        object,
        ACCUMULATES,
    ),
    "a mean, added up": (lambda: job("bert"), Weighted, ACCUMULATES),
    "a mean, averaged": (lambda: job("bert"), WeightedWithoutCount, ACCUMULATES),
    "label smoothing": (lambda: job("bert"), object, {"label_smoothing_factor": 0.2}),
    "create_optimizer": (lambda: job("bert"), OwnOptimizer, {}),
    "optimizers": (lambda: with_sgd(job("bert")), object, {}),
    "optimizer_cls_and_kwargs": (lambda: job("bert") | SGD, object, {}),
    "a plain module": (
        lambda: job("bert") | {"model": Plain()},
        object,
        {"load_best_model_at_end": True, "save_strategy": "epoch"},
    ),
    "a callback freezes": (lambda: job("bert") | {"callbacks": [Freezing]}, object, {}),
    "model_init": (with_model_init, object, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_other_changes_give_the_same_weights_and_predictions(both, case):
    keywords, mixin, flags = CASES[case]
    ours, theirs = both(keywords, mixin, eval_strategy="epoch", per_device_eval_batch_size=13, **flags)
    predicted, expected = (each.predict(each.eval_dataset) for each in (ours, theirs))
    np.testing.assert_allclose(predicted.predictions, expected.predictions, atol=1e-4)
    np.testing.assert_array_equal(predicted.label_ids, expected.label_ids)


@pytest.mark.parametrize("max_shapes", [None, 2])
def test_streams_and_several_evaluation_sets(both, max_shapes):
    def keywords():
        given = job("bert")
        sets = {"all": given["eval_dataset"].to_iterable_dataset(), "few": given["eval_dataset"].select(range(5))}
        return given | {"train_dataset": given["train_dataset"].to_iterable_dataset(), "eval_dataset": sets}

    ours, theirs = both(
        keywords, ours_only={"max_shapes": max_shapes}, max_steps=23, eval_strategy="steps", eval_steps=10
    )
    for key in ("eval_all_loss", "eval_few_loss", "eval_few_accuracy"):
        assert ours.evaluate()[key] == pytest.approx(theirs.evaluate()[key], abs=1e-5)


class CutsEpochsShort(Recorder):
    def on_step_end(self, args, state, control, **given):
        control.should_epoch_stop = state.global_step == 3
        control.should_save = control.should_evaluate = state.global_step == 5


def test_a_callback_steers_the_run(both):
    ours, theirs = both(lambda: job("bert") | {"callbacks": [CutsEpochsShort]})
    assert ours.state.global_step == 13
    assert ours.pop_callback(Recorder).events == theirs.pop_callback(Recorder).events

"""What scripts do to a `GaudiTrainer` besides: mixins, late assignments, resumes, cards and their own evaluation."""

import inspect

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from gaudi_core import GaudiTrainer, GaudiTrainingArguments, UserError
from gaudi_core.api import overrides
from tests.changed_scripts import Freezing, Plain, Weighted, with_adapter
from tests.support import Output
from tests.text_models import job

pytestmark = pytest.mark.model


@pytest.fixture
def make(tmp_path):
    def make_trainer(keywords, kind=GaudiTrainer, out="out", **arguments):
        defaults = {"device": "cpu", "report_to": "none", "learning_rate": 3e-3, "max_steps": 4}
        return kind(args=GaudiTrainingArguments(tmp_path / out, **defaults | arguments), **keywords)

    return make_trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def test_a_loss_counts_from_a_mixin_and_from_the_instance(make):
    plain, by_mixin = make(job("bert")), make(job("bert"), type("Mine", (Weighted, GaudiTrainer), {}))
    patched = make(job("bert"))
    patched.compute_loss = Weighted().compute_loss
    losses = [each.train().training_loss for each in (plain, by_mixin, patched)]
    assert losses[0] != losses[1] == losses[2]
    assert_same_weights(by_mixin, patched)


def test_what_would_never_be_called_is_named_wherever_it_is(make, capsys):
    ancestor = type("Ancestor", (), {"get_train_dataloader": None})
    with pytest.raises(UserError, match="get_train_dataloader, as Ancestor does"):
        type("Mine", (GaudiTrainer, type("Mixin", (ancestor,), {})), {})
    trainer = make(job("bert"))
    trainer.training_step = print
    with pytest.raises(UserError, match="training_step, as the trainer does"):
        trainer.train()
    type("Backwards", (GaudiTrainer, Weighted), {"save_model": print})
    said = capsys.readouterr().err
    assert "Weighted comes after GaudiTrainer among the bases of Backwards, so its compute_loss is never" in said
    assert "checkpoints are written without it" in said


def test_each_method_that_transformers_calls_is_called_refused_or_announced():
    source = inspect.getsource(transformers.Trainer)
    theirs = {name for name in vars(transformers.Trainer) if f"self.{name}(" in source and not name.startswith("__")}
    called = """compute_loss prediction_step _prepare_inputs create_optimizer create_scheduler create_model_card
    create_optimizer_and_scheduler evaluate evaluation_loop get_eval_dataloader get_test_dataloader log add_callback
    push_to_hub is_world_process_zero is_local_process_zero"""
    assert all(callable(getattr(GaudiTrainer, name)) for name in called.split())
    assert theirs - {*called.split(), *overrides._UNCALLED, *overrides._ANNOUNCED} == set()


def test_a_model_that_is_assigned_or_adapted_later_is_the_one_that_trains(make):
    expected = make(with_adapter(job("bert")))
    expected.train()
    for before in (lambda trainer: None, GaudiTrainer.evaluate):
        trainer = make(job("gpt2"))
        before(trainer)
        for name, value in with_adapter(job("bert")).items():
            setattr(trainer, name, value)
        trainer.data_collator = None
        trainer.train()
        assert_same_weights(trainer, expected)


def test_a_second_run_starts_with_a_new_optimizer(make):
    twice, once = make(job("bert")), make(job("bert"))
    for each in (twice, twice, once):
        each.train()
    again = make(job("bert") | {"model": once.model})
    again.train()
    assert_same_weights(twice, again)


def streamed(keywords):
    return keywords | {"train_dataset": keywords["train_dataset"].select(range(20)).to_iterable_dataset()}


def freezing(keywords):
    return keywords | {"callbacks": [Freezing]}


@pytest.mark.parametrize("change", [with_adapter, streamed, freezing, lambda keywords: keywords | {"model": Plain()}])
def test_a_resume_is_exact(make, tmp_path, change):
    unbroken = make(change(job("bert", dropout=0.1)), max_steps=8, save_steps=4)
    unbroken.train()
    resumed = make(change(job("bert", dropout=0.1)), max_steps=8, out="again")
    resumed.train(tmp_path / "out" / "checkpoint-4")
    assert_same_weights(resumed, unbroken)
    assert resumed.state.epoch == unbroken.state.epoch


def test_early_stopping_keeps_its_count_over_a_resume_if_asked(make, tmp_path):
    def train(out, checkpoint=None, **arguments):
        keywords = job("bert") | {"callbacks": [transformers.EarlyStoppingCallback(3, 9.0)]}
        trainer = make(keywords, out=out, max_steps=9, eval_strategy="steps", eval_steps=1, save_steps=1, **arguments)
        return trainer.train(checkpoint).global_step

    assert (
        train("out") == train("kept", tmp_path / "out/checkpoint-3", restore_callback_states_from_checkpoint=True) == 4
    )
    assert train("anew", tmp_path / "out/checkpoint-3") == 6


def test_an_adapter_is_saved_as_peft_loads_it_and_gets_a_card(make, tmp_path):
    trainer = make(with_adapter(job("bert")), save_strategy="no", save_last_ckpt=False)
    trainer.train()
    trainer._save_checkpoint(trainer.model, None)
    score = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.create_model_card(finetuned_from="google-bert/bert", tasks="text-classification", tags="x", dataset="Ours")
    loaded = peft.PeftModel.from_pretrained(job("bert")["model"], tmp_path / "out")
    assert make(job("bert") | {"model": loaded}).evaluate()["eval_loss"] == score
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", "google-bert/bert")
    assert (card.data.pipeline_tag, card.data.tags[0]) == ("text-classification", "x")
    assert f"| eval_loss | {round(score, 4)} |" in card.text
    assert Output(tmp_path / "out").checkpoints == [4]


class OwnEvaluation(GaudiTrainer):
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
        return loss, {"class": logits.argmax(-1), "both": (logits, logits)}, labels

    def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
        output = self.evaluation_loop(self.get_eval_dataloader(eval_dataset), "Mine")
        metrics = output.metrics | {"eval_hits": int((output.predictions["class"] == output.label_ids).sum())}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def test_a_scripts_own_evaluation_chooses_the_best_model(make):
    best = {"eval_strategy": "steps", "eval_steps": 8, "load_best_model_at_end": True, "metric_for_best_model": "hits"}
    trainer = make(job("bert") | {"compute_metrics": None}, OwnEvaluation, max_steps=32, max_shapes=2, **best)
    trainer.train()
    hits = [entry["eval_hits"] for entry in trainer.state.log_history if "eval_hits" in entry]
    assert len(hits) == 4
    accuracy = make(job("bert") | {"model": trainer.model}).evaluate()["eval_accuracy"]
    assert trainer.state.best_metric == max(hits) == round(26 * accuracy)
    with pytest.raises(UserError, match="Remove its sampler"):
        trainer.evaluation_loop(torch.utils.data.DataLoader(trainer.eval_dataset, 2, shuffle=True), "Shuffled")


def test_metrics_may_get_inputs_losses_and_separate_batches(make):
    seen = []
    keywords = job("bert") | {"compute_metrics": lambda given: seen.append(given) or {}}
    loss = make(keywords, include_for_metrics=["inputs", "loss"]).evaluate()["eval_loss"]
    make(keywords, eval_do_concat_batches=False).evaluate()
    joined, apart = seen
    assert joined.losses.mean() == pytest.approx(loss)
    assert [row[row > 0].tolist() for row in joined.inputs] == list(keywords["eval_dataset"]["input_ids"])
    assert [len(each) for each in apart.predictions] == [8, 8, 8, 2]
    assert [label for each in apart.label_ids for label in each] == joined.label_ids.tolist()


def test_a_mean_that_would_be_added_up_is_announced(make, capsys):
    make(job("bert"), type("Mine", (Weighted, GaudiTrainer), {}), gradient_accumulation_steps=2, max_steps=1).train()
    assert "compute_loss must divide by num_items_in_batch" in capsys.readouterr().err


def test_arguments_that_are_assigned_later_count(make, tmp_path):
    trainer = make(job("bert"))
    assert "epoch" not in trainer.evaluate()
    later = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "eval_do_concat_batches": False}
    trainer.args = make(job("bert"), out="later", save_strategy="no", save_last_ckpt=False, **later).args
    trainer.compute_metrics = lambda given: {"last": given.label_ids[-1].tolist()}
    trainer.train()
    last = [entry["eval_last"] for entry in trainer.state.log_history if "eval_last" in entry]
    assert last == [list(trainer.eval_dataset["label"])[-2:]] * 2
    assert Output(tmp_path / "later").checkpoints == []


def test_a_script_may_assign_the_wrapped_model_and_an_accelerator(make):
    trainer, model = make(job("bert")), Plain()
    trainer.model_wrapped, trainer.accelerator = model, "mine"
    assert (trainer.model, trainer.accelerator) == (model, "mine")


def test_predictions_that_are_not_by_row_keep_the_datas_order(make):
    keywords = job("gpt2") | {"preprocess_logits_for_metrics": lambda logits, labels: labels[labels != -100]}
    found = make(keywords).predict(keywords["eval_dataset"])
    assert found.predictions.tolist() == found.label_ids[found.label_ids != -100].tolist()


def test_one_score_for_one_row_is_no_loss(make):
    class Scoring(Plain):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask)[:, 0]

    keywords = job("bert") | {"model": Scoring(), "compute_metrics": None}
    keywords["compute_loss_func"] = lambda scores, labels, num_items_in_batch: (scores - labels).square().mean()
    found = make(keywords, per_device_eval_batch_size=25).predict(keywords["eval_dataset"])
    assert (found.predictions.shape, found.predictions.dtype) == ((26,), "float32")


def test_hidden_states_that_predictions_lack_are_named(make, capsys):
    keywords = job("bert")
    keywords["model"].config.output_hidden_states = True
    assert make(keywords).predict(keywords["eval_dataset"]).predictions.shape == (26, 2)
    assert "Predictions leave out the model's hidden_states" in capsys.readouterr().err


def test_label_smoothing_refuses_labels_that_are_no_classes(make):
    rows = [{"input_ids": [5, 6], "labels": [0.0, 1.0]}]
    with pytest.raises(UserError, match="these are floats"):
        make(job("bert"), label_smoothing_factor=0.1).evaluate(rows)

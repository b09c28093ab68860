import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from gaudi_core import GaudiConfig, GaudiTrainer, GaudiTrainingArguments, UserError
from tests.support import CLOSE, Output, tiny_config
from tests.text_models import job, train_with_one_bad_gradient

pytestmark = pytest.mark.model


@pytest.fixture
def make(tmp_path):
    def make_trainer(keywords, **arguments):
        defaults = {"output_dir": tmp_path / "out", "device": "cpu", "report_to": "none", "learning_rate": 3e-3}
        return GaudiTrainer(args=GaudiTrainingArguments(**defaults | arguments), **keywords)

    return make_trainer


@pytest.mark.parametrize(("max_shapes", "no_clipping"), [(None, 0), (3, None)])
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_accumulated_updates_are_a_plain_loops(make, kind, max_shapes, no_clipping):
    """Each update covers all rows, so their order does not matter."""
    flags = {"per_device_train_batch_size": 10, "gradient_accumulation_steps": 10, "lr_scheduler_type": "constant"}
    trainer = make(job(kind), max_steps=5, max_grad_norm=no_clipping, max_shapes=max_shapes, **flags)
    result = trainer.train()

    plain = job(kind)
    collator = plain.get("data_collator") or transformers.DataCollatorWithPadding(plain["processing_class"])
    batch = collator(list(plain["train_dataset"].remove_columns("text")))
    optimizer, losses = torch.optim.AdamW(plain["model"].parameters(), 3e-3, eps=1e-6, weight_decay=0), []
    for _ in range(5):
        loss = plain["model"](**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert (result.global_step, result.training_loss) == (5, pytest.approx(np.mean(losses), abs=1e-5))
    torch.testing.assert_close(trainer.model.state_dict(), plain["model"].state_dict(), **CLOSE[torch.float32])


@pytest.mark.parametrize("max_shapes", [None, 2])
def test_predictions_come_in_the_datas_order(make, max_shapes):
    keywords = job("bert")
    rows, model = keywords["eval_dataset"], keywords["model"].eval()
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in rows["input_ids"]]).detach()
    trainer = make(keywords, max_shapes=max_shapes)
    predictions, labels, metrics = trainer.predict(rows)
    np.testing.assert_allclose(predictions, expected, atol=1e-6)
    assert labels.tolist() == list(rows["label"])
    assert metrics["test_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).item()
    )
    unlabelled = trainer.predict(rows.remove_columns("label"))
    assert unlabelled.label_ids is None
    assert not {"test_loss", "test_accuracy"} & unlabelled.metrics.keys()


def test_token_predictions_are_padded_and_may_be_reduced_on_the_device(make):
    keywords = job("gpt2") | {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    predictions, labels, _ = make(keywords).predict(keywords["eval_dataset"])
    assert predictions.shape == labels.shape
    assert [row[row != -100].tolist() for row in labels] == list(keywords["eval_dataset"]["input_ids"])


def test_the_usual_script_writes_the_usual_files(make, tmp_path, capsys):
    keywords = job("bert", dropout=0.1)
    keywords["tokenizer"] = keywords.pop("processing_class")
    best = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "evaluation_strategy": "epoch"}
    trainer = make(keywords | {"gaudi_config": GaudiConfig(), "callbacks": None}, num_train_epochs=8, **best)
    for split, metrics in (("train", trainer.train().metrics), ("eval", trainer.evaluate())):
        trainer.log_metrics(split, metrics)
        trainer.save_metrics(split, metrics)
    trainer.save_model()
    trainer.save_state()

    output = Output(tmp_path / "out")
    assert output.results["eval_accuracy"] == output.json("trainer_state.json")["best_metric"] > 0.9
    assert output.results["train_samples"] == 96
    assert "***** eval metrics *****" in capsys.readouterr().out
    assert GaudiConfig.from_pretrained(output.path) == GaudiConfig()
    classifier = transformers.pipeline("text-classification", str(output.path), device="cpu")
    assert [each["label"] for each in classifier(["a b c d", "k l m n"])] == ["LABEL_0", "LABEL_1"]


def test_a_resume_is_bit_identical(make, tmp_path):
    unbroken = make(job("gpt2", dropout=0.1), max_steps=9, save_steps=4, gradient_checkpointing=True)
    unbroken.train()
    resumed = make(job("gpt2", dropout=0.1), max_steps=9, output_dir=tmp_path / "again")
    resumed.train(resume_from_checkpoint=tmp_path / "out" / "checkpoint-4")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("action", "name"),
    [
        (lambda make: make(job("bert") | {"callbacks": [object()]}), "callbacks"),
        (lambda make: make(job("bert") | {"optimizers": (object(), None)}), "optimizers"),
        (lambda make: make(job("bert") | {"model": "bert"}), "needs a torch.nn.Module"),
        (lambda make: make(job("bert"), lerning_rate=0.1), "Did you mean learning_rate"),
        (lambda make: make(job("bert"), bf16="False"), "bf16 must be of type bool"),
        (lambda make: make(job("bert"), learning_rate="5e-5"), "learning_rate must be of type float"),
        (lambda make: make(job("bert")).train(trial=1), "trial"),
        (lambda make: make(job("bert")).train(resume_from_checkpoint=True), "no checkpoint"),
        (lambda make: make(job("bert") | {"eval_dataset": None}, eval_strategy="epoch").train(), "eval_dataset"),
        (lambda make: make(job("bert")).evaluate([{"text": "a"}]), "Tokenise it first"),
        (lambda make: make(job("gpt2") | {"data_collator": None}).train(), "no loss"),
        (lambda make: type("Mine", (GaudiTrainer,), {"training_step": None}), "training_step"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, action, name):
    with pytest.raises(UserError, match=name):
        action(make)


def test_transformers_argument_parser_takes_the_arguments_and_a_subclass():
    @dataclass
    class Mine(GaudiTrainingArguments):
        task: str = "sst2"

    for kind in (GaudiTrainingArguments, Mine):
        words = [
            "--output_dir",
            "o",
            "--use_habana",
            "--use_lazy_mode",
            "--report_to",
            "none",
            "--eval_strategy",
            "epoch",
        ]
        (args,) = transformers.HfArgumentParser(kind).parse_args_into_dataclasses(words)
        assert (args.output_dir, args.use_habana, args.lazy, args.do_eval) == ("o", True, True, True)
    assert json.loads(json.dumps(args.to_dict()))["task"] == "sst2"


@pytest.mark.slow
def test_the_public_names_come_without_torch():
    source = "import sys; from gaudi_core import *; GaudiTrainingArguments('o'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False\n"


@pytest.mark.parametrize("max_grad_norm", [0, 1])
@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_a_gradient_that_is_not_finite_counts_as_zero_and_is_reported(tmp_path, capsys, factor, max_grad_norm):
    options = {"output_dir": tmp_path, "device": "cpu", "logging_steps": 2, "max_grad_norm": max_grad_norm}
    spoilt, zeroed = (train_with_one_bad_gradient(value, **options) for value in (factor, 0))
    torch.testing.assert_close(spoilt.model.state_dict(), zeroed.model.state_dict(), rtol=0, atol=0)
    assert [entry.get("discarded_steps") for entry in spoilt.state.log_history[:2]] == [None, 1]
    assert "not finite in 1 of the latest updates up to step 4" in capsys.readouterr().err


def test_a_model_that_padding_would_change_is_not_padded(make, capsys):
    keywords = job("bert")
    sizes = {"hidden_size": 32, "embedding_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.ConvBertConfig(vocab_size=31, num_hidden_layers=3, initializer_range=0.5, **sizes)
    keywords["model"] = transformers.ConvBertForSequenceClassification(config)
    exact, planned = (make(keywords, per_device_eval_batch_size=1, max_shapes=most) for most in (None, 2))
    rows = keywords["eval_dataset"]
    np.testing.assert_allclose(planned.predict(rows).predictions, exact.predict(rows).predictions, atol=1e-5)
    assert "cannot safely be padded" in capsys.readouterr().err


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_ctc_models_loss_does_not_depend_on_the_batch_size(make, reduction):
    model = transformers.Wav2Vec2ForCTC(tiny_config(ctc_loss_reduction=reduction))
    labels = [[5, 6, 7], [8, -100, -100], [9, 9, -100], [4, 5, 4]]
    rows = [{"input_values": torch.randn(4000), "labels": torch.tensor(each)} for each in labels]
    one, four = (make({"model": model}, per_device_eval_batch_size=size).evaluate(rows)["eval_loss"] for size in (1, 4))
    assert one == pytest.approx(four, rel=1e-5)


def test_an_earlier_runs_checkpoints_are_set_aside_and_other_data_does_not_resume(make, tmp_path):
    make(job("bert"), max_steps=6, save_steps=3).train()
    make(job("bert"), max_steps=2, save_steps=1, save_total_limit=2).train()
    assert Output(tmp_path / "out").checkpoints == [1, 2]
    assert Output(next(tmp_path.glob("out/superseded-*"))).checkpoints == [3, 6]
    keywords = job("bert")
    keywords["train_dataset"] = keywords["train_dataset"].map(lambda row: {"label": 1 - row["label"]})
    with pytest.raises(UserError, match="training data has changed"):
        make(keywords).train(resume_from_checkpoint=True)


def test_overwriting_waits_for_the_first_checkpoint(make, tmp_path):
    make(job("gpt2"), max_steps=3).train()
    with pytest.raises(UserError, match="no loss"):
        make(job("gpt2") | {"data_collator": None}, overwrite_output_dir=True).train()
    assert Output(tmp_path / "out").checkpoints == [3]
    make(job("gpt2"), max_steps=1, overwrite_output_dir=True).train()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-1"]


def test_resuming_from_the_models_own_folder_starts_afresh(make, tmp_path, capsys):
    keywords = job("bert")
    for name in ("own", "other"):
        keywords["model"].save_pretrained(tmp_path / name)
    keywords["model"] = type(keywords["model"]).from_pretrained(tmp_path / "own")
    trainer = make(keywords, max_steps=1)
    with pytest.raises(UserError, match="Cannot resume"):
        trainer.train(str(tmp_path / "other"))
    assert trainer.train(str(tmp_path / "own")).global_step == 1
    assert "own folder and no checkpoint" in capsys.readouterr().err


def test_a_collator_with_one_width_needs_no_plan_even_without_a_mask(make):
    keywords = job("bert")
    padding = transformers.DataCollatorWithPadding(keywords["processing_class"], "max_length", max_length=15)
    collator = {"data_collator": lambda rows: {key: padding(rows)[key] for key in ("input_ids", "labels")}}
    trainer = make(keywords | collator, max_shapes=2)
    trainer.evaluate()
    trainer.save_model()
    assert Output(Path(trainer.args.output_dir)).run["fallbacks"] == []

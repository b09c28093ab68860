"""A class with few rows: its counts, its weight in the loss, and the scores that show it."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_core.recipes.balance import balanced_weights, note_unseen, say_counts
from gaudi_core.recipes.classification import Classifier, label_inputs
from gaudi_core.recipes.scores import single_label_scores
from tests.audio.commands.test_labels import write_chords
from tests.launching import run_here, run_ranks
from tests.pictures import COLOURS, make_classifier, stock_logits, write_classifier
from tests.support import CLOSE, STORED, Output, assert_identical, assert_same_run, write_saws

NAMES = list(COLOURS)
COUNTS = {"blue": 8, "green": 6, "red": 2}
WEIGHTED = "--class_weights=balanced"
SCIKIT_LEARN = """
import json, sys
from sklearn import metrics
scores = lambda *pair: [metrics.f1_score(*pair, average="macro"), metrics.balanced_accuracy_score(*pair)]
print(json.dumps([scores(*pair) for pair in json.load(sys.stdin)]))
"""


def keep_first(source, folder, counts):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for file in sorted((source / name).iterdir())[:count]:
            shutil.copy(file, folder / name)
    return folder


@pytest.fixture
def uneven(images, tmp_path):
    """Each update has all the rows, and plain SGD shows the scale of their gradient. No evaluation row is green."""
    config = {"num_labels": 3, "id2label": dict(enumerate(NAMES))}
    model = write_classifier(tmp_path / "start", make_classifier("vit", **config))
    train = keep_first(images / "train", tmp_path / "train", COUNTS)
    for file in list(train.glob("*/*")):  # so that training's quicker decoding and resizing give the stock pixels
        Image.open(file).resize((32, 32)).save(file.with_suffix(".png"))
        file.unlink()
    scored = keep_first(images / "train", tmp_path / "scored", {"blue": 7, "red": 4})
    for number, file in enumerate(sorted(images.glob("test/*/*"))[1:7]):  # mislabelled, so that there are mistakes
        shutil.copy(file, scored / "red" / f"other{number}.jpg")
    flags = ["--model_name_or_path", model, "--train_dir", train, "--validation_dir", scored, "--do_train", "--do_eval"]
    flags += ["--augmentation=none", "--optim=sgd", "--learning_rate=0.1", "--lr_scheduler_type=constant"]
    return [*flags, "--max_grad_norm=0", "--max_steps=3", "--logging_steps=1", "--per_device_train_batch_size=16"]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_weighted_loss_and_its_gradient_are_the_plain_ones(is_mixed):
    torch.manual_seed(0)
    logits, weights = torch.randn(7, 3, requires_grad=True), torch.tensor([0.5, 0.0, 4.0])
    labels = torch.tensor([0, 2, 0, 1, 2])
    shares = torch.rand(5, 3).softmax(dim=-1) if is_mixed else torch.eye(3)[labels]
    classifier = Classifier(lambda _: logits)
    classifier.class_weights = weights
    inputs = label_inputs((shares if is_mixed else labels).numpy(), 7)
    for trains in (True, False):
        loss = classifier.train(trains)(inputs)["loss"]
        plain = -(shares * (weights if trains else 1) * logits[:5].log_softmax(dim=-1)).sum()
        found, expected = ((each, *torch.autograd.grad(each, logits)) for each in (loss, plain))
        torch.testing.assert_close(found, expected, **CLOSE[torch.float32])
    assert not classifier.state_dict()


def test_a_weighted_run_is_a_plain_loop_whatever_its_accumulation(classify_images, uneven, tmp_path, capsys):
    whole = classify_images(*uneven, WEIGHTED, data=False)
    said = "".join(capsys.readouterr())
    assert "Training rows by class: red (2), green (6), blue (8)\n" in said
    assert "Evaluation rows by class: green (0), blue (7), red (10)\n" in said
    assert "Class weights range from 0.667 (blue) to 2.67 (red)" in said
    assert "No scored row has the class 'green'" in said

    files = sorted(tmp_path.glob("train/*/*"))
    model = AutoModelForImageClassification.from_pretrained(tmp_path / "start")
    processor = AutoImageProcessor.from_pretrained(tmp_path / "start", backend="pil")
    pixels = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    labels = torch.tensor([NAMES.index(file.parent.name) for file in files])
    weights, optimizer, losses = 16 / (3 * labels.bincount()), torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(pixels).logits, labels, weights))
        losses[-1].backward()
        optimizer.step()
    trained = AutoModelForImageClassification.from_pretrained(whole.path)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), **CLOSE[torch.float32])
    assert whole.logged("loss") == pytest.approx([each.item() for each in losses], abs=1e-4)

    files = sorted(tmp_path.glob("scored/*/*"))
    labels = torch.tensor([NAMES.index(file.parent.name) for file in files])
    unweighted = torch.nn.functional.cross_entropy(stock_logits(whole.path, files), labels)
    assert whole.results["eval_loss"] == pytest.approx(unweighted.item(), abs=1e-5)
    parts = ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=8"]
    assert_same_run(classify_images(*uneven, WEIGHTED, *parts, out="parts", data=False), whole)


@pytest.mark.slow
def test_one_rank_and_two_train_alike_and_have_the_scores_of_scikit_learn(uneven, tmp_path):
    if not Path(library := os.environ.get("SCIKIT_LEARN", "missing")).exists():
        pytest.skip("needs scikit-learn, which `make test` installs")
    command = ["gaudi-vision", "classify", "--device=cpu", "--report_to=none", *uneven, WEIGHTED]
    command += ["--per_device_eval_batch_size=4"]
    run_here(command, tmp_path / "one")
    run_ranks(tmp_path, {"two": [*command, "--per_device_train_batch_size=4", "--gradient_accumulation_steps=2"]})
    one, two = Output(tmp_path / "one"), Output(tmp_path / "two")
    assert_same_run(two, one)

    files, pairs, found = sorted(tmp_path.glob("scored/*/*")), [], []
    for output in (one, two):
        true, predicted = [file.parent.name for file in files], stock_logits(output.path, files).argmax(dim=-1)
        pairs.append([true, [NAMES[each] for each in predicted]])
        found.append([output.results[f"eval_{name}"] for name in ("macro_f1", "balanced_accuracy")])
        listed = sorted((row["label"], row["prediction"]) for row in output.table("eval_predictions.csv"))
        assert listed == sorted(zip(*pairs[-1], strict=True))
        assert len({*found[-1], output.results["eval_accuracy"]}) == 3
    for seed in range(20):  # with classes that are only true, only predicted, or neither
        pairs.append(np.random.default_rng(seed).integers(0, 8, (2, 3 + seed)).tolist())
        overall = single_label_scores(Counter(zip(*pairs[-1], strict=True)), 9).overall
        found.append([overall["macro_f1"], overall["balanced_accuracy"]])
    words, variables = [sys.executable, "-c", SCIKIT_LEARN], os.environ | {"PYTHONPATH": library}
    expected = json.loads(subprocess.check_output(words, input=json.dumps(pairs), env=variables, text=True))
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.thorough
def test_sharded_ranks_weigh_alike(uneven, tmp_path):
    command = ["gaudi-vision", "classify", "--device=cpu", "--report_to=none", *uneven, WEIGHTED]
    command += ["--optim=adamw_torch", "--learning_rate=1e-3", "--adam_epsilon=1e-4"]
    run_here(command, tmp_path / "one")
    ways = {"zero2": ["--deepspeed=zero2"], "zero3": ["--deepspeed=zero3"], "fsdp": ["--fsdp=full_shard auto_wrap"]}
    ways |= {f"{name}-bf16": [*flags, "--bf16"] for name, flags in ways.items()}
    run_ranks(tmp_path, {name: [*command, "--per_device_train_batch_size=8", *flags] for name, flags in ways.items()})
    one = Output(tmp_path / "one")
    for name in ways:
        if name.endswith("bf16"):
            torch.testing.assert_close(
                Output(tmp_path / name).logged("loss"), one.logged("loss"), **CLOSE[torch.bfloat16]
            )
        else:
            assert_same_run(Output(tmp_path / name), one)


@pytest.mark.parametrize("metric", ["macro_f1", "eval_balanced_accuracy"])
def test_either_score_chooses_the_best_model(classify_images, uneven, metric):
    flags = [f"--metric_for_best_model={metric}", "--eval_strategy=steps", "--eval_steps=1", "--save_steps=1"]
    output = classify_images(*uneven, *flags, "--load_best_model_at_end", "--learning_rate=0.03", data=False)
    name = f"eval_{metric.removeprefix('eval_')}"
    scores = output.logged(name)
    assert min(scores) < max(scores) == output.results[name] == output.json("trainer_state.json")["best_metric"]


def test_a_resume_keeps_its_weights_and_refuses_others(classify, sounds, tmp_path, capsys):
    flags = ["--do_train", "--max_steps=4", "--train_dir", tmp_path / "clips"]
    keep_first(sounds / "train", tmp_path / "clips", {"high": 6, "low": 1, "middle": 3})
    unbroken = classify(*flags, WEIGHTED, "--save_steps=2", out="unbroken", data=False)
    resume = [*flags, "--resume_from_checkpoint", unbroken.path / "checkpoint-2"]
    assert_identical(classify(*resume, WEIGHTED, data=False), unbroken)
    stored = STORED / "format-1" / "checkpoint-2"  # from before the flag: that it resumes without is tested with it
    old = [*write_saws(tmp_path / "saws"), "--model_name_or_path", stored, "--resume_from_checkpoint", stored]
    for words in (resume, [*old, WEIGHTED]):
        capsys.readouterr()
        assert not classify(*words, out="refused", code=2, data=False).path.exists()
        assert "--class_weights" in capsys.readouterr().err.partition("error:")[2]


def test_weights_that_cannot_apply_are_refused_or_announced(classify, tmp_path, capsys):
    classify("--do_train", WEIGHTED, *write_chords(tmp_path / "chords")[0], code=2, data=False)
    assert "--class_weights is for one class to a row" in capsys.readouterr().err
    classify("--do_train", WEIGHTED, "--streaming", "--max_steps=2", code=2)
    assert "--streaming reads only the first ones" in capsys.readouterr().err
    saws, stored = write_saws(tmp_path / "saws")[1], STORED / "format-1" / "checkpoint-2"
    classify("--do_eval", WEIGHTED, "--model_name_or_path", stored, "--validation_dir", saws, data=False)
    assert "--class_weights has no effect without --do_train" in capsys.readouterr().err


def test_a_class_that_is_never_predicted_is_named_with_the_cure(classify_images, uneven, tmp_path, capsys):
    for file in sorted(tmp_path.glob("train/red/*")):  # nothing tells it from the common class
        shutil.copy(tmp_path / "train" / "blue" / file.name, file)
    output = classify_images(*uneven, "--validation_dir", tmp_path / "train", "--max_steps=10", data=False)
    assert "never predicts the class 'red' on these rows. --class_weights balanced" in capsys.readouterr().err
    scores = [output.results[f"eval_{name}"] for name in ("accuracy", "macro_f1", "balanced_accuracy")]
    assert scores == pytest.approx([14 / 16, (16 / 18 + 1 + 0) / 3, 2 / 3])


def test_long_lists_are_cut_and_a_class_without_rows_weighs_nothing(capsys):
    say_counts("Rows", {f"c{at}": 2000 - at for at in range(1000)})
    note_unseen({f"c{at}": {"rows": at % 2, "predicted": 0} for at in range(1000)}, suggests_weights=False)
    counts, missed, absent = "".join(capsys.readouterr()).splitlines()
    assert counts.startswith("Rows by class: c999 (1,001), c998 (1,002)")
    assert counts.endswith("The largest class has 2,000")
    assert ("never predicts the classes 'c1', 'c3'" in missed, "--class_weights" in missed) == (True, False)
    assert "No scored row has the classes 'c0', 'c2'" in absent
    assert max(map(len, (counts, missed, absent))) < 400
    assert balanced_weights({"a": 3, "b": 0, "c": 1}, "abca").tolist() == pytest.approx([2 / 3, 0, 2, 2 / 3])

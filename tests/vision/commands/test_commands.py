"""`classify`, `predict` and `demo`, on the CPU."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_vision.cli import main
from gaudi_vision.data.images import LabelledImages
from gaudi_vision.models import swin
from tests.pictures import make_classifier, write_cifar, write_classifier
from tests.support import assert_same_run

TRAIN = ["--do_train", "--do_eval", "--max_steps=6"]


@pytest.mark.model
@pytest.mark.parametrize("family", ["vit", "swin", "resnet"])
def test_stock_classes_load_the_output_and_agree(classify_images, images, tmp_path, family, capsys):
    start = write_classifier(tmp_path / "start", make_classifier(family))
    output = classify_images(*TRAIN, "--model_name_or_path", start, "--attn_implementation=sdpa")
    said = capsys.readouterr().err
    assert "head is new, and starts at random. The checkpoint's was for another number" in said
    assert ("--attn_implementation sdpa has no effect" in said) == (family != "vit")
    assert output.run["fallbacks"] == []
    assert (output.run["kernels"]["forward"] == "stock") == (family == "resnet")
    model = transformers.AutoModelForImageClassification.from_pretrained(output.path)
    files = sorted((images / "test").glob("*/*"), reverse=True)
    inputs = AutoImageProcessor.from_pretrained(output.path, backend="pil")(
        list(map(Image.open, files)), return_tensors="pt"
    )
    stock = model(**inputs, labels=torch.tensor([model.config.label2id[file.parent.name] for file in files]))
    scores, indices = stock.logits.softmax(dim=-1).max(dim=-1)
    labels = [model.config.id2label[index] for index in indices.tolist()]
    confusion = Counter(zip([file.parent.name for file in files], labels, strict=True))
    assert output.results["eval_loss"] == pytest.approx(stock.loss.item(), abs=1e-5)
    assert output.results["eval_accuracy"] == sum(confusion[name, name] for name in model.config.label2id) / len(files)
    matrix = {row.pop("label \\ prediction"): row for row in output.table("eval_confusion.csv")}
    assert Counter({(true, name): int(n) for true, row in matrix.items() for name, n in row.items()}) == confusion
    assert [(row["label"], row["rows"], int(row["correct"])) for row in output.table("eval_per_class.csv")] == [
        (name, "3", confusion[name, name]) for name in model.config.label2id
    ]
    assert main(["predict", "--device=cpu", f"--model_name_or_path={output.path}", *map(str, files)]) == 0
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"file": str(file), "label": label, "score": pytest.approx(score, abs=1e-5)}
        for file, label, score in zip(files, labels, scores.tolist(), strict=True)
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--dataloader_num_workers=3", "--gradient_checkpointing"],
        ["--per_device_train_batch_size=5", "--gradient_accumulation_steps=2", "--per_device_eval_batch_size=2"],
        ["--max_shapes=4"],
    ],
)
def test_augmented_training_does_not_depend_on(classify_images, flags):
    common = [*TRAIN, "--per_device_train_batch_size=10", "--learning_rate=1e-4"]
    other = classify_images(*common, *flags, out="other")
    assert_same_run(other, classify_images(*common))
    assert other.run["planned_shapes"]["train"] in ([], [[16, 10]])


@pytest.mark.parametrize(("flags", "views"), [([], 48), (["--augmentation=none"], 24)])
def test_each_epoch_sees_other_crops_unless_augmentation_is_off(classify_images, monkeypatch, flags, views):
    frame, seen = LabelledImages._frame, []
    monkeypatch.setattr(LabelledImages, "_frame", lambda *args: seen.append(pixels := frame(*args)) or pixels)
    classify_images("--do_train", "--num_train_epochs=2", *flags)
    assert len({pixels.tobytes() for pixels in seen}) == views


@pytest.mark.model
def test_a_resumed_swin_is_bit_identical(classify_images, tiny_swin, tmp_path):
    flags = [*TRAIN, "--model_name_or_path", tiny_swin, "--save_steps=2"]
    whole = classify_images(*flags)
    shutil.copytree(whole.path / "checkpoint-2", tmp_path / "resumed" / "checkpoint-2")
    classify_images(*flags, "--augmentation=none", out="resumed", code=2)
    resumed = classify_images(*flags, "--dataloader_num_workers=2", out="resumed")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_manifest_and_a_named_folder_are_the_class_folders(classify_images, images, tmp_path):
    lines = [f"{path},{path.parent.name}" for path in sorted((images / "train").glob("*/*"))]
    (tmp_path / "train.csv").write_text("\n".join(["Image,Label", *lines]))
    folders = classify_images(*TRAIN)
    manifest = ["--train_file", tmp_path / "train.csv", "--validation_dir", images / "test"]
    for name, flags in {"manifest": manifest, "named": ["--dataset_name", images, "--eval_split_name=test"]}.items():
        assert_same_run(classify_images(*TRAIN, *flags, data=False, out=name), folders)


def test_a_share_is_held_out_only_when_evaluating(classify_images, images, tmp_path):
    data = ["--dataset_name", write_cifar(tmp_path / "cifar", images)]
    alone = classify_images("--do_train", "--max_steps=1", *data, data=False, out="alone")
    assert alone.results["train_samples"] == 24
    assert alone.json("config.json")["id2label"] == {"0": "red", "1": "green", "2": "blue"}
    both = classify_images(*TRAIN, *data, data=False)
    assert (both.results["train_samples"], both.results["eval_samples"]) == (20, 4)
    again = classify_images("--do_eval", "--model_name_or_path", both.path, *data, data=False, out="again")
    assert again.results["eval_loss"] == both.results["eval_loss"]


def test_bad_files_are_named_together_before_training(classify_images, images, tiny_vit, tmp_path, capsys):
    train = shutil.copytree(images / "train", tmp_path / "train")
    (train / "red" / "cut.JPG").write_bytes((train / "red" / "0.jpg").read_bytes()[:-40])
    (train / "red" / "page.png").write_text("<html>")
    (train / "blue").rename(train / "=blue")
    output = classify_images("--do_train", "--train_dir", train, code=2)
    message = capsys.readouterr().err
    assert "cut.JPG: it is truncated or damaged" in message
    assert "page.png: it is not a JPEG" in message
    assert not output.path.exists()
    output = classify_images(*TRAIN, "--train_dir", train, "--skip_bad_samples", "--train_val_split=0.5", data=False)
    assert len(output.table("skipped.csv")) == output.results["skipped_samples"] == 2
    assert "'=blue" in output.table("eval_confusion.csv")[0]
    assert main(["predict", f"--model_name_or_path={tiny_vit}", str(train / "red" / "page.png"), "gone.png"]) == 2
    assert "gone.png: it cannot be read (No such file or directory)" in capsys.readouterr().err


def test_a_model_that_does_not_fit_is_refused(classify_images, tiny_model, tmp_path, capsys):
    classify_images(*TRAIN, "--model_name_or_path", tiny_model, code=2)
    assert "makes no image classifier" in capsys.readouterr().err
    for family, size in (("vit", 48), ("swin", 8)):
        folder = write_classifier(tmp_path / family, make_classifier(family), size=size)
        classify_images(*TRAIN, "--model_name_or_path", folder, code=2)
        assert f"cannot take the {size} x {size} RGB images" in capsys.readouterr().err


def test_a_static_swin_without_its_mask_falls_back(classify_images, tiny_swin, monkeypatch):
    monkeypatch.setattr(swin, "_APART", 0.0)
    output = classify_images(*TRAIN, "--model_name_or_path", tiny_swin)
    assert [each["wanted"] for each in output.run["fallbacks"]] == ["a static forward pass"]


def test_the_demo_learns(tmp_path):
    assert main(["demo", "--device=cpu", f"--output_dir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "trained" / "all_results.json").read_text())["eval_accuracy"] > 0.9


def test_an_evaluation_that_may_score_trained_rows_says_so(classify_images, images, capsys):
    data = ["--train_dir", images / "train"]
    model = classify_images(*TRAIN, *data, data=False).path
    for flags, doubts in (([], False), (["--seed=1"], True), (["--train_val_split=0.5"], True)):
        classify_images("--do_eval", *data, "--model_name_or_path", model, *flags, data=False, out="scored")
        assert ("held out rows by --train_val_split 0.15 --seed 42" in capsys.readouterr().err) == doubts


def test_a_name_that_stands_twice_in_the_head_is_one_class(classify_images, tmp_path):
    model = make_classifier("vit", id2label=dict(enumerate(["red", "blue", "green", "red", "grey"])))
    for index in (0, 3):
        model.classifier.bias.data = 100.0 * (torch.arange(5) == index)
        start = write_classifier(tmp_path / "start", model)
        assert classify_images("--do_eval", "--model_name_or_path", start).results["eval_accuracy"] == 1 / 3


def test_a_head_for_other_classes_is_relabelled_with_a_notice(classify_images, tmp_path, capsys):
    model = make_classifier("vit", num_labels=3, problem_type="multi_label_classification")
    model.config.id2label = {1: "cat", 2: "dog", 3: "eel"}
    flags = ["--model_name_or_path", write_classifier(tmp_path / "start", model)]
    classify_images("--do_eval", *flags, code=2)
    assert "id2label are not 0 to 2" in capsys.readouterr().err
    config = classify_images(*TRAIN, *flags).json("config.json")
    assert "head, for cat, dog, eel, is trained on for the new classes" in capsys.readouterr().err
    assert (config["id2label"]["0"], config["problem_type"]) == ("blue", "single_label_classification")

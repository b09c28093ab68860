"""Any image classifier: its logits, its batch norms, and another resolution."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from gaudi_vision.cli import main
from gaudi_vision.data.images import LabelledImages
from gaudi_vision.models.resolution import at_resolution
from tests.pictures import OURS, SIZES, make_classifier, stock_logits, stock_loss, write_classifier
from tests.support import CLOSE, Output, thorough

TRAIN = ["--do_train", "--do_eval", "--max_steps=2"]
USUAL = ("distilled deit", "dinov2", "efficientnet", "mobilevit", "pvt")
PROCESSORS = {
    "efficientnet": {"image_processor_type": "EfficientNetImageProcessor", "do_center_crop": True, "crop_size": 28},
    "mobilevit": {"image_processor_type": "MobileViTImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32},
    "dinov2": {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 36}, "crop_size": 32},
}


def start_of(family, folder, **changes):
    return write_classifier(folder / "start", make_classifier(family, **changes), **PROCESSORS.get(family, {}))


@pytest.mark.model
@pytest.mark.parametrize("family", [each if each in USUAL else thorough(each) for each in SIZES])
def test_a_family_trains_a_new_head_and_its_logits_are_stocks(classify_images, images, tmp_path, capsys, family):
    output = classify_images(*TRAIN, "--model_name_or_path", start_of(family, tmp_path), "--max_shapes=4")
    assert output.run["fallbacks"] == []
    assert (output.run["kernels"]["forward"] == "stock") == (family not in OURS)
    # As a regression, since `predict` then prints the logits themselves.
    config = output.json("config.json") | {"problem_type": "regression"}
    (output.path / "config.json").write_text(json.dumps(config))
    files = sorted((images / "test").glob("*/*"))
    capsys.readouterr()
    assert main(["predict", "--device=cpu", "--max_shapes=1", "--model_name", *map(str, [output.path, *files])]) == 0
    found = [list(json.loads(line)["values"].values()) for line in capsys.readouterr().out.splitlines()]
    torch.testing.assert_close(torch.tensor(found), stock_logits(output.path, files), **CLOSE[torch.float32])
    assert torch.tensor(found).std(dim=0).max() > 30 * CLOSE[torch.float32]["atol"]  # so a wrong image would show


def test_a_model_that_takes_no_pixels_is_refused(classify_images, tmp_path, capsys):
    transformers.ImageGPTConfig().save_pretrained(tmp_path / "gpt")
    classify_images(*TRAIN, "--model_name_or_path", tmp_path / "gpt", code=2)
    assert "takes tokens of a palette" in capsys.readouterr().err


@pytest.mark.model
@pytest.mark.parametrize("flags", [[], ["--gradient_checkpointing"]])
def test_a_batch_norm_sees_each_row_once(classify_images, images, tmp_path, monkeypatch, flags):
    collate, batches = LabelledImages.collate, []
    monkeypatch.setattr(LabelledImages, "collate", lambda *args: batches.append(args[1]) or collate(*args))
    start = start_of("resnet", tmp_path)
    flags = [*flags, "--per_device_train_batch_size=7", "--max_shapes=4", "--augmentation=none", "--learning_rate=0"]
    folder = tmp_path / "train"
    for file in sorted((images / "train").glob("*/*")):  # a JPEG would be decoded at a reduced size
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(folder / file.parent.name / f"{file.stem}.png")
    output = classify_images("--do_train", "--max_steps=4", *flags, "--model_name", start, "--train_dir", folder)
    assert [len(rows) for rows in batches] == [7, 7, 7, 3]
    assert [examples for _, examples in output.run["planned_shapes"]["train"]] == [3, 7]

    stock = transformers.AutoModelForImageClassification.from_pretrained(start).train()
    processor, files = AutoImageProcessor.from_pretrained(start, backend="pil"), sorted(folder.glob("*/*"))
    for rows in batches:
        stock(**processor([Image.open(files[row]) for row in rows], return_tensors="pt"))
    stock.save_pretrained(tmp_path / "stock")
    expected = {name: each for name, each in Output(tmp_path / "stock").weights.items() if "running" in name}
    assert len(expected) > 2
    torch.testing.assert_close({name: output.weights[name] for name in expected}, expected, **CLOSE[torch.float32])


def test_a_batch_norm_over_one_value_trains_on_a_lone_last_image(classify_images, tmp_path):
    flags = ["--model_name_or_path", start_of("levit", tmp_path), "--per_device_train_batch_size=23"]
    assert classify_images(*TRAIN, *flags).results["train_loss"] > 0


RESIZED = ("vit", "resnet", *map(thorough, ("distilled deit", "dinov2", "swin", "swinv2", "clip", "levit", "hiera")))


@pytest.mark.model
@pytest.mark.parametrize("family", RESIZED)
def test_a_model_at_another_size_works_in_stock_transformers(classify_images, images, tmp_path, family):
    output = classify_images(*TRAIN, "--model_name_or_path", start := start_of(family, tmp_path), "--image_size=64")
    assert output.weights.keys() == Output(start).weights.keys()
    assert output.run["fallbacks"] == []
    processor = AutoImageProcessor.from_pretrained(output.path, backend="pil")
    assert processor(Image.new("RGB", (90, 70)), return_tensors="np")["pixel_values"].shape == (1, 3, 64, 64)
    assert output.results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "test"), rel=1e-5)


@pytest.mark.model
@pytest.mark.parametrize("family", ["vit", "distilled deit", "clip"])
@pytest.mark.parametrize("side", [16, 56])
def test_positions_are_interpolated_as_stock_does_on_request(family, side):
    model, pixels = make_classifier(family), torch.randn(2, 3, side, side)
    expected = model(pixels, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(at_resolution(model, side)(pixels).logits, expected, **CLOSE[torch.float32])


def test_a_size_that_the_model_cannot_take_is_named(classify_images, capsys):
    classify_images(*TRAIN, "--image_size=4", code=2)
    assert "cannot run at --image_size 4" in capsys.readouterr().err


def test_a_run_at_another_size_resumes_at_that_size_alone(classify_images, tmp_path, capsys):
    flags = ["--do_train", "--max_steps=3", "--save_steps=1"]
    whole = classify_images(*flags, "--image_size=48")
    shutil.copytree(whole.path / "checkpoint-1", tmp_path / "resumed" / "checkpoint-1")
    classify_images(*flags, out="resumed", code=2)
    assert "--image_size" in capsys.readouterr().err.partition("error:")[2]
    resumed = classify_images(*flags, "--image_size=48", out="resumed")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_the_best_levit_is_evaluated_with_its_own_biases(classify_images, images, tmp_path):
    flags = ["--max_steps=4", "--eval_strategy=steps", "--eval_steps=1", "--learning_rate=0.1", "--greater_is_better"]
    output = classify_images(*TRAIN, *flags, "--load_best_model_at_end", "--model_name", start_of("levit", tmp_path))
    assert output.json("trainer_state.json")["best_global_step"] < 4
    assert output.results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "test"), rel=1e-5)

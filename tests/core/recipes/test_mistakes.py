"""The tables of a classifier's evaluation, and its thumbnails."""

import base64
import io
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from gaudi_core.recipes.mistakes import Answer, multi_label_answer, regression_answer, worst_first
from gaudi_report.mistakes import read_mistakes
from gaudi_report.runs import Run
from tests.pictures import COLOURS, make_classifier, smooth_image, stock_logits, write_classifier


def decoded(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.removeprefix("data:image/jpeg;base64,"))))


def mean_colour(image):
    return np.asarray(image.convert("RGB")).mean(axis=(0, 1))


def test_the_surest_mistakes_come_first_each_with_its_picture(classify_images, images, tmp_path):
    folders = {"eval": shutil.copytree(images / "test", tmp_path / "eval"), "test": tmp_path / "test"}
    shutil.copytree(images / "train", folders["test"])
    for folder in folders.values():
        for label, other in zip(COLOURS, ("green", "red", "blue"), strict=True):
            (folder / label / "0.jpg").rename(folder / other / "moved.jpg")
    flags = ["--do_train", "--do_eval", "--do_predict", "--max_steps=10", "--learning_rate=3e-3", "--augmentation=none"]
    output = classify_images(*flags, "--validation_dir", folders["eval"], "--test_dir", folders["test"])
    for split, folder in folders.items():
        rows = output.table(f"{split}_predictions.csv")
        files = [Path(row["file"]) for row in rows]
        assert sorted(files) == sorted(folder.glob("*/*"))
        confidences, found = stock_logits(output.path, files).softmax(dim=-1).max(dim=-1)
        expected = [(file.parent.name, list(COLOURS)[at]) for file, at in zip(files, found, strict=True)]
        assert [(row["label"], row["prediction"]) for row in rows] == expected
        listed, wrong = [float(row["confidence"]) for row in rows], sum(one != two for one, two in expected)
        assert listed == pytest.approx(confidences.tolist(), abs=1e-5)
        assert 3 <= wrong < len(rows) - 1
        assert all(one != two for one, two in expected[:wrong])
        assert listed == sorted(listed[:wrong], reverse=True) + sorted(listed[wrong:])
        worst = read_mistakes(Run.read(output.path), split).worst
        assert len(worst) == len(output.json(f"{split}_thumbnails.json")) == wrong
        for row, uri in worst:
            assert mean_colour(decoded(uri)) == pytest.approx(mean_colour(Image.open(row["file"])), abs=3)


def test_many_classes_get_pairs_for_a_matrix_and_a_few_small_thumbnails(classify_images, tmp_path):
    names = [f"c{at}" for at in range(150)]
    model = make_classifier("vit", num_labels=150, id2label=dict(enumerate(names)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # lies on its side
    for at, name in enumerate(names[:110]):
        (tmp_path / "many" / name).mkdir(parents=True)
        image = smooth_image(300, 150, at).convert(("RGB", "L", "CMYK")[at % 3])
        image.save(tmp_path / "many" / name / "0.jpg", exif=exif, comment="private")
    flags = ["--model_name_or_path", write_classifier(tmp_path / "model", model), "--validation_dir", tmp_path / "many"]
    output = classify_images("--do_eval", *flags, data=False)

    pairs = Counter((row["label"], row["prediction"]) for row in output.table("eval_predictions.csv"))
    listed = {(row["label"], row["prediction"]): int(row["rows"]) for row in output.table("eval_confusion_pairs.csv")}
    assert (listed, pairs.total()) == (pairs, 110)
    assert not (output.path / "eval_confusion.csv").exists()
    assert {row["label"] for row in output.table("eval_per_class.csv")} == {name for pair in pairs for name in pair}
    thumbnails = list(map(decoded, output.json("eval_thumbnails.json").values()))
    assert [(each.size, "comment" in each.info, "exif" in each.info) for each in thumbnails] == [
        ((64, 128), False, False)
    ] * 24
    found = read_mistakes(Run.read(output.path), "eval")
    assert (found.matrix, len(found.confusions), found.refused_thumbnails) == (None, 20, 0)


def test_a_row_that_is_nan_leads_and_leaves_the_others_in_order():
    rows = [("a", 0.9), ("b", 0.6), ("b", math.nan), ("a", 0.5), ("b", 0.8), ("b", 0.6)]
    answers = [Answer(at, "a", *row) for at, row in enumerate(rows)]
    assert [each.row for each in worst_first(reversed(answers))] == [2, 4, 1, 5, 3, 0]


def test_several_labels_are_as_sure_as_their_worst_and_scores_have_an_error():
    targets = np.array([1.0, 0, 1])
    wrong, right = (multi_label_answer(0, targets, np.array(each), "abc") for each in ([5, 2, -1], [5, -2, 1]))
    assert wrong == (0, "a;c", "a;b", pytest.approx(1 / (1 + math.exp(-2)), abs=1e-6))
    assert right == (0, "a;c", "a;c", pytest.approx(1 / (1 + math.exp(-1)), abs=1e-6))
    assert regression_answer(0, np.array([1.0]), np.array([-0.5])) == (0, 1, -0.5, 1.5)
    assert regression_answer(0, np.array([1.0, 2]), np.array([0.5, 4])) == (0, "1;2", "0.5;4", 1.25)

"""Several labels to an image, and scores."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from gaudi_vision.cli import main
from tests.pictures import stock_logits

TRAIN = ["--do_train", "--do_eval", "--max_steps=40", "--augmentation=none", "--learning_rate=3e-3"]
LISTS = (["sea"], ["sea", "sky"], ["sky", "sea"], ["sky"])


def write_pictures(folder, colours):
    (folder / "pics").mkdir()
    for number, colour in enumerate(colours):
        Image.new("RGB", (40, 30), colour).save(folder / "pics" / f"{number}.png")
    return [f"pics/{number}.png" for number in range(len(colours))]


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return ["--train_file", path, "--validation_file", path]


def predict(output, files, capsys):
    capsys.readouterr()
    assert main(["predict", "--device=cpu", f"--model_name_or_path={output.path}", *map(str, files)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "flags"), [("rows.csv", []), ("rows.jsonl", ["--cutmix_alpha=1", "--mixup_prob=0.3"])]
)
def test_lists_of_labels_train_as_multi_label(classify_images, tmp_path, capsys, name, flags):
    lists = LISTS * 4
    paths = write_pictures(
        tmp_path, [(row, 200 * ("sea" in each), 200 * ("sky" in each)) for row, each in enumerate(lists)]
    )
    data = write_rows(
        tmp_path / name, [{"image": path, "labels": each} for path, each in zip(paths, lists, strict=True)]
    )
    output = classify_images(*TRAIN, *data, *flags, data=False)
    assert "This is multi-label classification" in capsys.readouterr().err
    config = output.json("config.json")
    assert (config["id2label"], config["problem_type"]) == ({"0": "sea", "1": "sky"}, "multi_label_classification")
    assert output.results["eval_f1"] == output.results["eval_map"] == 1
    files = [tmp_path / path for path in paths[:4]]
    found = predict(output, files, capsys)
    assert [sorted(each["labels"]) for each in found] == list(map(sorted, LISTS))
    scores = torch.tensor([[each["scores"]["sea"], each["scores"]["sky"]] for each in found])
    torch.testing.assert_close(scores, stock_logits(output.path, files).sigmoid())


def test_scores_train_as_a_regression(classify_images, tmp_path, capsys):
    scores = np.linspace(0.05, 0.95, 16).round(3)
    paths = write_pictures(tmp_path, [(int(255 * score), 90, 90) for score in scores])
    rows = [{"image": path, "label": score} for path, score in zip(paths, scores.tolist(), strict=True)]
    output = classify_images(*TRAIN, *write_rows(tmp_path / "rows.csv", rows), data=False)
    assert "This is a regression" in capsys.readouterr().err
    assert output.results["eval_pearson"] > 0.95
    files = [tmp_path / path for path in paths]
    values = np.array([each["value"] for each in predict(output, files, capsys)])
    assert values == pytest.approx(stock_logits(output.path, files)[:, 0].numpy(), abs=1e-5)
    assert output.results["eval_mse"] == pytest.approx(np.mean((values - scores) ** 2), rel=1e-3)

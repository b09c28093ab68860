"""The share of the training rows that stands in for validation data."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gaudi_core import UserError
from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from gaudi_core.data.rows import Row, Split
from gaudi_vision.arguments import ClassifyArguments
from gaudi_vision.data.splits import hold_out_share
from tests.pictures import write_stripes
from tests.support import STORED, Output, assert_identical, thorough

STORED_FLAGS = ["--do_train", "--do_eval", "--max_steps=4", "--per_device_train_batch_size=3", "--save_steps=2"]
STORED_FLAGS += ["--learning_rate=1e-2", "--adam_epsilon=1e-3"]


def labelled(**counts):
    return [Row.of_file(Path(f"{label}{at}"), label) for label, count in counts.items() for at in range(count)]


def held_out(rows, problem=SINGLE_LABEL, **flags):
    args = ClassifyArguments(model_name_or_path="model", do_train=True, do_eval=True, **flags)
    splits = hold_out_share(Split(rows), args, problem, None)
    assert Counter(splits["train"].rows + splits["eval"].rows) == Counter(rows)
    return splits["eval"].rows


@pytest.mark.parametrize(
    ("counts", "share", "expected"),
    [
        ({"a": 100, "b": 60, "c": 40}, 0.15, {"a": 15, "b": 9, "c": 6}),
        ({"a": 60, "b": 60, "c": 60, "rare": 5}, 0.15, {"a": 9, "b": 9, "c": 9, "rare": 1}),
        ({"a": 97, "two": 2, "one": 1}, 0.1, {"a": 9, "two": 1}),
        ({"a": 5, "b": 3, "c": 2}, 0.2, {"a": 1, "b": 1}),
        ({"a": 4, "b": 2, "c": 1}, 0.8, {"a": 3, "b": 1}),
    ],
)
def test_each_class_gives_its_share_and_keeps_a_row(counts, share, expected):
    rows = labelled(**counts)
    chosen = [held_out(rows, train_val_split=share, seed=seed) for seed in range(8)]
    assert [Counter(row.target for row in each) for each in chosen] == [expected] * 8
    assert len(set(map(tuple, chosen))) > 1


def test_classes_of_one_row_cannot_be_divided():
    with pytest.raises(UserError, match="Each class has one row"):
        held_out(labelled(a=1, b=1, c=1))


def test_a_row_with_several_labels_goes_with_its_rarest():
    values = {"a": (("common", 1.0), ("rare", 0.1)), "b": (("common", 1.0), ("rare", 1.0)), "c": ()}
    rows = [replace(row, target="", values=values[row.target]) for row in labelled(a=78, b=2, c=20)]
    for seed in range(8):
        chosen = held_out(rows, MULTI_LABEL, train_val_split=0.1, seed=seed)
        assert Counter(row.name[0] for row in chosen) == {"a": 7, "b": 1, "c": 2}


def test_a_regression_and_stratify_false_draw_as_the_first_release_did():
    rows = labelled(a=9, b=31)
    expected = [rows[at] for at in np.flatnonzero(np.random.default_rng([42, 3]).permutation(40) < 6)]
    assert held_out(rows, REGRESSION) == held_out(rows, stratify=False) == expected != held_out(rows)


@pytest.fixture
def on_stripes(classify_images, tmp_path):
    stripes = write_stripes(tmp_path / "stripes", {"a": 9, "b": 8, "c": 3})
    start = ["--model_name_or_path", STORED / "format-1-hold-out" / "checkpoint-2"]
    return lambda *flags, **options: classify_images(
        *start, "--train_dir", stripes, "--train_val_split=0.25", *flags, data=False, **options
    )


def held_files(output):
    return sorted(row["file"] for row in output.table("eval_predictions.csv"))


def held_classes(output):
    return Counter(Path(file).parent.name for file in held_files(output))


def test_a_checkpoint_of_the_first_release_resumes_with_its_own_split(on_stripes, tmp_path, capsys):
    stored = STORED / "format-1-hold-out"
    shutil.copytree(stored / "checkpoint-2", tmp_path / "out" / "checkpoint-2")
    on_stripes(*STORED_FLAGS, "--stratify", code=2)
    assert "it held out other rows, with --stratify False" in capsys.readouterr().err
    output = on_stripes(*STORED_FLAGS)
    assert "The share is not taken class by class" in capsys.readouterr().err
    torch.testing.assert_close(output.weights, Output(stored).weights, rtol=1e-3, atol=1e-4)
    assert output.results["eval_loss"] == pytest.approx(1.1227049, abs=1e-4)  # as that release scored it
    assert held_classes(output) == {"a": 1, "b": 3, "c": 1}
    assert held_files(on_stripes(*STORED_FLAGS, "--max_steps=5")) == (files := held_files(output))

    record = output.run
    del record["arguments"]["stratify"]  # which that release lacks
    (output.path / "run.json").write_text(json.dumps(record))
    evaluate = ["--do_eval", "--model_name_or_path", output.path]
    assert held_files(on_stripes(*evaluate, out="same")) == files
    capsys.readouterr()
    assert held_classes(on_stripes(*evaluate, "--stratify", out="other")) == {"a": 2, "b": 2, "c": 1}
    assert "this evaluation scores rows that it learnt" in capsys.readouterr().err


@pytest.mark.parametrize("streaming", [False, thorough(True)])
def test_a_new_run_is_stratified_and_finds_its_rows_again(on_stripes, tiny_vit, capsys, streaming):
    flags = [*STORED_FLAGS, "--model_name_or_path", tiny_vit, f"--streaming={streaming}"]
    output = on_stripes(*flags)
    assert held_classes(output) == {"a": 2, "b": 2, "c": 1}
    assert_identical(on_stripes(*flags, "--resume_from_checkpoint", output.path / "checkpoint-2", out="again"), output)
    record = output.json("eval_data.json")
    on_stripes("--do_eval", "--model_name_or_path", output.path, f"--streaming={streaming}")
    assert (output.json("eval_data.json"), (output.path / "evaluations").exists()) == (record, False)
    assert "learnt" not in capsys.readouterr().err

"""`--do_predict`, and results on other data."""

import math
import shutil

import pytest

from tests.llamas import make_rows, write_rows
from tests.pictures import stock_loss, write_cifar
from tests.support import Output, assert_identical, snapshot, thorough

pytestmark = pytest.mark.slow

TRAIN = ["--do_train", "--do_eval", "--max_steps=2"]
RECIPES = {
    "classify": ("sounds", "accuracy", []),
    "asr": ("speech", "cer", []),
    "whisper": ("speech", "cer", ["--generation_max_length=6", "--language=Russian"]),
    "classify_images": ("images", "accuracy", []),
    "lora": ("instructions", "accuracy", []),
    "sft": ("instructions", "accuracy", []),
    "dpo": ("pairs", "rewards/margins", []),
}
_MEASURED = ("runtime", "per_second", "(GB)", "preparation_time", "epoch", "skipped_samples")


def scores(output, split):
    """A perplexity as its logarithm, which is on the scale of a loss."""
    return {
        name.removeprefix(f"{split}_"): math.log(each) if name.endswith("perplexity") else each
        for name, each in output.json(f"{split}_results.json").items()
        if not name.endswith(_MEASURED)
    }


def changed_files(before, folder):
    after = snapshot(folder)
    return {str(path.relative_to(folder)) for path in before | after if before.get(path) != after.get(path)}


@pytest.mark.parametrize("streaming", [False, thorough(True)])
@pytest.mark.parametrize(
    "name", [each if each in ("asr", "classify_images", "dpo") else thorough(each) for each in RECIPES]
)
def test_a_test_scores_as_an_evaluation_does_and_changes_nothing_else(request, capsys, name, streaming):
    data, metric, own = RECIPES[name]
    recipe, folder = request.getfixturevalue(name), request.getfixturevalue(data)
    kind, rows = ("dir", folder / "train") if (folder / "train").exists() else ("file", folder / "train.json")
    own = [*own, f"--streaming={streaming}"]
    test = ["--do_predict", f"--test_{kind}={rows}", "--max_predict_samples=5"]
    plain, together = recipe(*TRAIN, *own, out="plain"), recipe(*TRAIN, *own, *test, out="together")
    assert_identical(together, plain)
    assert scores(together, "eval") == scores(plain, "eval")
    assert together.run["planned_shapes"]["eval"] == plain.run["planned_shapes"]["eval"]
    assert f"| test_{metric} |" in (together.path / "README.md").read_text()

    own += [f"--model_name_or_path={plain.path}"]
    evaluated = recipe(*own, "--do_eval", f"--validation_{kind}={rows}", "--max_eval_samples=5", data=False)
    before, earlier = snapshot(plain.path), plain.results
    recipe(*own, *test, out="plain", data=False)
    assert f"Testing on 5 rows: {rows}" in capsys.readouterr().err
    expected = scores(evaluated, "eval")
    assert (expected["samples"], metric in expected) == (5, True)
    assert scores(plain, "test") == expected
    assert scores(together, "test") == pytest.approx(expected, abs=1e-5)
    assert plain.results == plain.json("test_results.json") | earlier
    assert plain.json("test_data.json") == together.json("test_data.json") == evaluated.json("eval_data.json")
    files = {path.name.replace("eval_", "test_"): path for path in evaluated.path.glob("eval_*")}
    assert changed_files(before, plain.path) == {*files, "test_run.json", "all_results.json"}
    for table in files.keys() - {"test_results.json"}:
        assert (plain.path / table).read_bytes() == files[table].read_bytes()


def test_other_data_keeps_the_results_and_the_same_data_replaces_them(classify_images, images, tmp_path, capsys):
    output = classify_images(*TRAIN, "--do_predict", "--test_dir", images / "test")
    assert "are the evaluation rows, so they add no check" in capsys.readouterr().err
    assert output.json("eval_data.json").items() >= {"source": str(images / "test"), "rows": 9}.items()

    def score(*flags):
        before = snapshot(output.path)
        classify_images("--model_name_or_path", output.path, *flags, data=False)
        return changed_files(before, output.path)

    changed = score("--do_eval", "--validation_dir", images / "train")
    (other,) = output.path.glob("evaluations/train-*")
    assert {output.path.joinpath(name).parent for name in changed} == {other}
    said = capsys.readouterr().err
    assert f"are of other data ({images / 'test'}, 9 rows), and stay" in said
    assert f"The results are in {other}\n" in said
    assert Output(other).results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "train"), rel=1e-4)

    # Rows are known by their content and labels, wherever they lie.
    moved = shutil.copytree(images, tmp_path / "moved")
    score("--do_eval", "--validation_dir", moved / "train", "--do_predict", "--test_dir", moved / "test")
    assert list(output.path.glob("evaluations/*")) == [other]
    assert Output(other).json("eval_data.json")["source"] == str(moved / "train")
    assert output.json("test_data.json")["source"] == str(moved / "test")
    (moved / "test/red/0.jpg").rename(moved / "test/blue/9.jpg")
    assert all(name.startswith("evaluations/test-") for name in score("--do_predict", "--test_dir", moved / "test"))
    assert len(list(output.path.glob("evaluations/*"))) == 2

    (other / "notes.txt").write_text("mine")
    classify_images(*TRAIN, "--max_steps=3")
    assert "since they scored the weights that were just replaced: " in capsys.readouterr().err
    assert sorted(output.path.glob("evaluations/**/*")) == [other, other / "notes.txt"]
    assert [*output.path.glob("test_*"), *(name for name in output.results if name.startswith("test_"))] == []


def test_results_without_a_record_and_files_of_the_user_stay(lora, instructions, capsys):
    output = lora(*TRAIN)
    (output.path / "eval_data.json").unlink()  # as in the first release
    mine = write_rows(output.path / "test_data.json", make_rows(3, seed=5))
    before = snapshot(output.path)
    lora("--model_name_or_path", output.path, "--do_eval", "--do_predict", "--test_file", mine)
    said = capsys.readouterr().err
    assert "do not say which data they are of, and stay" in said
    assert f"{mine} may be a file of your own, and stays" in said
    assert {name.partition("/")[0] for name in changed_files(before, output.path)} == {"evaluations"}
    lora(*TRAIN, "--overwrite_output_dir")
    assert mine.read_bytes() == before[mine]
    assert not (output.path / "evaluations").exists()


def test_a_repeated_run_adds_its_test_and_each_score_keeps_its_record(lora, instructions):
    test = ["--do_predict", "--test_file", instructions / "train.json"]
    output = lora(*TRAIN)
    record, weights = output.run, (output.path / "adapter_model.safetensors").read_bytes()
    assert lora(*TRAIN, *test).results["test_samples"] == 32
    assert (output.run, (output.path / "adapter_model.safetensors").read_bytes()) == (record, weights)

    apart = lora("--do_eval", out="apart")
    lora(*test, "--model_name_or_path", output.path, out="apart")
    assert apart.run["arguments"]["do_eval"]
    assert apart.json("test_run.json")["arguments"]["model_name_or_path"] == str(output.path)


def test_a_data_sets_split_is_tested_beside_a_hold_out(classify_images, images, tmp_path, capsys):
    flags = [*TRAIN, "--do_predict", "--dataset_name", write_cifar(tmp_path / "cifar", images)]
    assert not classify_images(*flags, "--dry_run", data=False).path.exists()
    assert "20 to train on, 4 to evaluate on, 9 to test on, 0 left out" in capsys.readouterr().out
    output = classify_images(*flags, "--test_split_name=test[:4]", data=False)
    assert output.json("test_data.json")["source"] == f"{tmp_path / 'cifar'}, split test[:4]"
    assert output.json("eval_data.json")["source"].endswith("split train, held out by --train_val_split 0.15 --seed 42")
    assert len(output.table("test_predictions.csv")) == output.results["test_samples"] == 4


def test_flags_without_their_partner_and_bad_rows_are_named(classify_images, lora, images, tmp_path, capsys):
    assert not classify_images(*TRAIN, "--do_predict", code=2).path.exists()
    assert "--do_predict needs data. Give --test_dir, --test_file or --dataset_name." in capsys.readouterr().err
    lora("--do_predict", "--test_dir", images, code=2)
    assert "--test_file or --dataset_name" in capsys.readouterr().err
    classify_images(*TRAIN, "--dry_run", "--test_dir", images / "test", "--max_predict_samples=2")
    assert "these have no effect: --test_dir, --max_predict_samples." in capsys.readouterr().err

    bad = shutil.copytree(images / "test", tmp_path / "bad")
    (bad / "red" / "0.jpg").write_bytes(b"")
    assert not classify_images(*TRAIN, "--do_p", "--test_d", bad, code=2).path.exists()
    assert f"1 row cannot be used:\n  {bad / 'red/0.jpg'}" in capsys.readouterr().err
    output = classify_images(*TRAIN, "--do_predict", "--test_dir", bad, "--skip_bad_samples")
    assert (output.results["test_samples"], len(output.table("skipped.csv"))) == (8, 1)


@pytest.mark.thorough
@pytest.mark.parametrize("name", RECIPES)
def test_a_dry_run_of_a_test_alone(request, capsys, name):
    data, _, own = RECIPES[name]
    recipe, folder = request.getfixturevalue(name), request.getfixturevalue(data)
    rows = f"--test_dir={folder / 'test'}" if (folder / "test").exists() else f"--test_file={folder / 'test.json'}"
    output = recipe(*TRAIN, *own)
    before = snapshot(output.path)
    recipe("--do_predict", rows, "--dry_run", "--model_name_or_path", output.path, data=False)
    assert " 9 to test on, 0 left out" in capsys.readouterr().out
    assert snapshot(output.path) == before

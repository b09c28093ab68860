"""`gaudi-report compare` on a sweep, and on runs that were scored on different data."""

import re
from types import SimpleNamespace

import pytest

from gaudi_core.training.direction import greater_is_better
from gaudi_report import metrics
from gaudi_report.cli import main
from tests.launching import write_json
from tests.reports import write_data, write_run

SPEED = "train_samples_per_second"
SWEEP = {
    "a": {"eval_accuracy": 0.9, "eval_macro_f1": 0.5, "eval_loss": 2, "test_accuracy": 0.2},
    "b": {"eval_accuracy": 0.8, "eval_macro_f1": 0.7, "eval_loss": 3, "test_accuracy": 0.3},
    "c": {"eval_accuracy": 0.7, "eval_macro_f1": 0.6, "eval_loss": 1, "test_accuracy": 0.4},
}


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(words, code=0):
        assert main(["compare", *words.split()]) == code
        return "".join(capsys.readouterr())

    return run


def places(text):
    return " ".join(place + name for place, name in re.findall(r"^([\d-]) +(\w)", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("own", "flags", "order"),
    [
        (["loss"] * 3, "", "1a 2b 3c"),
        (["macro_f1", "eval_macro_f1", "macro_f1"], "", "1b 2c 3a"),
        (["macro_f1", "macro_f1", "loss"], "", "1a 2b 3c"),
        (["test_accuracy"] * 3, "", "1a 2b 3c"),
        (["macro_f1"] * 3, "--metric loss", "1c 2a 3b"),
        (["loss"] * 3, "--metric test_accuracy", "1c 2b 3a"),
    ],
)
def test_the_metric_that_ranks(tmp_path, compare, own, flags, order):
    for (name, results), metric in zip(SWEEP.items(), own, strict=True):
        write_run(tmp_path / name, results, metric_for_best_model=metric)
    assert places(compare(f"c {flags} a b")) == order


@pytest.mark.parametrize(
    ("metric", "arguments", "order"),
    [
        *((name, {}, "1c 2b 2d 4a") for name in ("eval_f1", "eval_rewards/accuracies")),
        *((name, {}, "1a 2b 2d 4c") for name in ("eval_wer", "eval_mse", "perplexity")),
        ("eval_ter", {"metric_for_best_model": "ter", "greater_is_better": False}, "1a 2b 2d 4c"),
        ("test_accuracy", {}, "1a 1b 1c 1d"),
    ],
)
def test_each_task_has_its_metric_and_equals_share_a_place(tmp_path, compare, metric, arguments, order):
    for name, value in zip("abcd", (0.1, 0.2, 0.3, 0.2), strict=True):
        write_run(tmp_path / name, {metric: value, "eval_loss": 1}, **arguments)
    assert places(compare("a b c d")) == order


@pytest.mark.parametrize("name", [*metrics.MAIN, "eval_loss", "eval_cer", "eval_mae", "eval_rmse", "eval_macro_f1"])
def test_a_metric_improves_the_same_way_as_in_training(name):
    args = SimpleNamespace(metric_for_best_model=name, greater_is_better=None)
    assert metrics.higher_is_better(name) == greater_is_better(args)


def test_a_row_has_the_arguments_that_differ_and_the_best_checkpoint(tmp_path, compare):
    write_run(tmp_path / "a", {"eval_wer": 0.1}, seed=1, rate=1e-4, options=None, newer=True)
    write_run(tmp_path / "b", {"eval_wer": 0.2}, seed=1, rate="\x1b[2J", options={"k": 1})
    write_run(tmp_path / "c", {"eval_wer": 0.3}, seed=1, rate=1e-4, options=None)
    write_json(tmp_path / "a/trainer_state.json", {"best_global_step": 4, "best_metric": 0.5})
    write_json(tmp_path / "b/trainer_state.json", {"best_model_checkpoint": "moved/checkpoint-8"})
    (tmp_path / "b/checkpoint-8").mkdir()
    (tmp_path / "c/trainer_state.json").write_text("{")
    assert [re.split("  +", line)[1:] for line in compare("a b c").splitlines()[3:]] == [
        ["a", "0.1", "step 4, no checkpoint kept (eval_loss 0.5)", "options=null rate=0.0001"],
        ["b", "0.2", "checkpoint-8", r'options={"k": 1} rate=\x1b[2J'],
        ["c", "0.3", "unknown: trainer_state.json is damaged", "options=null rate=0.0001"],
    ]


def test_runs_without_a_score_are_named_and_the_rest_ranked(tmp_path, compare):
    for name, results in {"a": {"eval_loss": float("nan")}, "b": {"eval_loss": 2}, "c": {SPEED: 1}}.items():
        write_run(tmp_path / name, results)
    (tmp_path / "d").mkdir()
    text = compare("a b c d e")
    assert places(text) == "1b -a -c"
    assert "d has no results yet: it has no all_results.json.\ne has no results yet: e does not exist." in text
    assert places(compare("b")) == "1b"
    assert "d has no results yet" in compare("d e f", 2)
    assert "Choose one of eval_loss." in compare("a b c --metric lss", 2)
    assert "Name two runs" in compare("a b c --max_speed_loss 1", 2)


def test_runs_are_ranked_only_against_those_of_the_same_data(tmp_path, compare):
    for (name, results), data, test in zip(SWEEP.items(), "122", "334", strict=True):
        write_data(write_run(tmp_path / name, results, data), "test", test)
    text = compare("a b c")
    assert places(text) == "1b 2c 1a"
    assert re.search("validation scores are of different data.*: b, c on set 2 .*; a on set 1", text)
    assert "The test scores are of different data" in text
    assert places(compare("a b c --metric test_accuracy")) == "1b 2a 1c"


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ({SPEED: 9}, {SPEED: 9, "eval_accuracy": 0.1}, 0),
        ({SPEED: 9}, {SPEED: 1, "eval_accuracy": 0.1}, 1),
        ({SPEED: 9}, {SPEED: 9, "eval_accuracy": float("nan")}, 1),
        ({}, {"eval_accuracy": 0.1}, 2),
    ],
)
def test_quality_on_other_data_fails_no_run(tmp_path, compare, before, after, code):
    write_run(tmp_path / "a", before | {"eval_accuracy": 0.9}, "1")
    write_run(tmp_path / "b", after, "2")
    text = compare("a b", code)
    assert "are of different data" in text
    assert "Neither is called better" in text
    assert not re.search("^eval_accuracy.*(ok|worse)$", text, re.MULTILINE)


def test_doubts_are_stated_where_the_record_cannot_settle_them(tmp_path, compare):
    write_run(tmp_path / "a", {"perplexity": 2, "eval_samples": 10}, train_on_inputs=True)
    write_run(tmp_path / "b", {"perplexity": 3, "eval_samples": 20}, None, train_on_inputs=False)
    write_json(tmp_path / "b/eval_run.json", {})
    text = compare("a b", 1)
    for doubt in ("not recorded for b", "10 and 20 validation rows", "b was evaluated again", "in train_on_inputs"):
        assert doubt in text
    write_json(tmp_path / "b/eval_data.json", {"rows": 1})
    assert "must hold a source, rows and a fingerprint" in compare("a b", 2)


def test_of_two_runs_the_better_is_named_and_an_asked_metric_decides(tmp_path, compare):
    for name in "ab":
        write_run(tmp_path / name, SWEEP[name])
    text = compare("a b", 1)
    assert "The baseline, a, is better by eval_accuracy" in text
    assert re.search(r"^test_accuracy +0.2 +0.3 +\+50.00%$", text, re.MULTILINE)
    assert "The run, b, is better by eval_macro_f1" in compare("a --metric macro_f1 b")
    assert re.search("^eval_macro_f1.*FAILS", compare("b a --metric macro_f1", 1), re.MULTILINE)
    assert "They are equal" in compare("a a")


def test_a_run_that_is_better_by_its_own_metric_and_fails_by_another_is_told_the_flag(tmp_path, compare):
    for name in "ab":
        write_run(tmp_path / name, SWEEP[name], metric_for_best_model="macro_f1")
    assert "It fails by another score. With --metric eval_macro_f1," in compare("a b", 1)
    assert "It fails" not in compare("a b --metric eval_macro_f1")


def test_the_loss_ranks_where_it_was_typed_and_what_was_typed_is_no_difference(tmp_path, compare):
    for name, results in SWEEP.items():
        write_json(tmp_path / name / "all_results.json", results)
        arguments = {"metric_for_best_model": "loss", "config": f"{name}.yaml", "config_name": name}
        write_json(tmp_path / name / "run.json", {"arguments": arguments, "given": ["metric_for_best_model", name]})
    assert places(compare("a b c")) == "1c 2a 3b"
    assert compare("b a").endswith('What differs:\n  arguments.config_name: "b" -> "a"\n')


@pytest.mark.parametrize(("second", "is_noted"), [("NO,\nYES,", False), ("Yes!,\nNo.,", True), ('"cut', False)])
def test_error_rates_against_differently_spelt_references_get_a_note(tmp_path, compare, second, is_noted):
    for name, references in (("a", "YES,\nNO,"), ("b", second)):
        write_run(tmp_path / name, {"eval_wer": 0.5}, "1")
        (tmp_path / name / "eval_predictions.csv").write_text(f"reference,prediction\n{references}\n")
    assert ("validation transcripts differ" in compare("a b")) == is_noted

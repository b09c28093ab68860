import subprocess
import sys

import pytest

from gaudi_report.cli import main
from tests.launching import write_json

SPEED = "train_samples_per_second"


@pytest.mark.parametrize(
    ("before", "after", "flags", "code"),
    [
        ({SPEED: 390.971}, {SPEED: 362.524}, [], 1),
        ({SPEED: 390.971}, {SPEED: 389.045}, [], 0),
        ({SPEED: 390.971}, {SPEED: 362.524}, ["--max_speed_loss=8"], 0),
        ({SPEED: 1.0}, {SPEED: 0.95}, [], 0),
        ({SPEED: 1, "eval_samples_per_second": 9}, {SPEED: 2, "eval_samples_per_second": 1}, [], 0),
        ({"eval_samples_per_second": 9}, {"eval_samples_per_second": 1}, [], 1),
        ({"eval_accuracy": 0.9, "eval_loss": 1}, {"eval_accuracy": 0.895, "eval_loss": 2}, [], 0),
        ({"eval_accuracy": 0.9}, {"eval_accuracy": 0.89}, [], 1),
        ({"eval_accuracy": 0.9}, {"eval_accuracy": 0.89}, ["--max_quality_loss=2%"], 0),
        ({"eval_mse": 0.5, "eval_pearson": 0.9}, {"eval_mse": 0.4, "eval_pearson": 0.8}, [], 0),
        ({"eval_mse": 0.5}, {"eval_mse": 0.6}, [], 1),
        ({"eval_f1": 0.8, "eval_map": 0.8}, {"eval_f1": 0.9, "eval_map": 0.9}, [], 0),
        ({"eval_f1": 0.8, "eval_map": 0.8}, {"eval_f1": 0.9, "eval_map": 0.7}, [], 1),
        ({"eval_wer": 0.1}, {"eval_wer": 0.05}, [], 0),
        ({"eval_wer": 0}, {"eval_wer": 0}, [], 0),
        ({"eval_wer": 0}, {"eval_wer": 0.01}, [], 1),
        ({"eval_loss": 1}, {"eval_loss": 1.02}, [], 1),
        ({"perplexity": 2}, {"perplexity": float("nan")}, [], 1),
        ({SPEED: 1, "eval_accuracy": 0.9}, {SPEED: 1}, [], 1),
        ({SPEED: -3.0}, {SPEED: 1}, [], 2),
        ([1], {SPEED: 1}, [], 2),
    ],
)
def test_the_exit_code(tmp_path, before, after, flags, code):
    sides = write_json(tmp_path / "a" / "all_results.json", before).parent, write_json(tmp_path / "b.json", after)
    assert main(["compare", *map(str, sides), *flags]) == code


def test_two_real_runs_are_compared_without_torch(lora):
    flags = ["--do_train", "--do_eval", "--max_steps=8"]
    tuned, idle = lora(*flags, out="tuned"), lora(*flags, "--learning_rate=0", out="idle")
    code = "import sys; sys.modules['torch'] = None; import gaudi_report.__main__"
    result = subprocess.run(
        [sys.executable, "-c", code, "compare", tuned.path, idle.path], capture_output=True, text=True
    )
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("perplexity"))
    assert result.returncode == 1
    assert [float(word) for word in line.split()[1:3]] == pytest.approx(
        [run.results["perplexity"] for run in (tuned, idle)], rel=1e-5
    )
    assert line.endswith("FAILS: over 1% worse")
    assert result.stdout.endswith("What differs:\n  arguments.learning_rate: 0.01 -> 0.0\n")


def test_a_folder_without_results_is_named(tmp_path, capsys):
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 2
    assert "all_results.json: No such file" in capsys.readouterr().err

"""`--report_to`, read back by each target's own client. Both keep their files on this machine."""

import json
import subprocess
import sys

import pytest

from tests import warm
from tests.launching import run
from tests.support import Output


def read_wandb(folder):
    words = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder / "wandb"]
    records = [json.loads(line) for line in subprocess.check_output(words, text=True).splitlines()]
    name = next(each["run"]["display_name"] for each in records if each["type"] == "run")
    return name, [each["history"]["item"] for each in records if each["type"] == "history"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["command", pytest.param("script", marks=pytest.mark.thorough)])
def test_mlflow_and_wandb_get_every_loss_and_score(way, tiny_llama, instructions, tmp_path, monkeypatch):
    flags = {"max_steps": 4, "logging_steps": 2, "eval_on_start": True, "run_name": "first try", "device": "cpu"}
    if way == "command":
        words = ["gaudi-llm", "lora", "--model_name_or_path", tiny_llama, "--train_file", instructions / "train.json"]
        words += [f"--{name}={value}" for name, value in flags.items()]
        words += [
            "--validation_split_percentage=25",
            "--do_train",
            "--output_dir=out",
            "--report_to",
            "wandb",
            "mlflow",
        ]
    else:
        options = json.dumps(flags | {"report_to": ["wandb", "mlflow"]})
        words = warm.command([sys.executable, "-m", "tests.causal_scripts", options])
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run(words, tmp_path, **variables)
    output = Output(tmp_path / "out")
    losses, (first_score, *_) = output.logged("loss"), output.logged("eval_loss")
    assert len(losses) == 2

    name, history = read_wandb(tmp_path)
    assert name == "first try"
    assert [row["train/loss"] for row in history if "train/loss" in row] == losses
    assert [row["train/global_step"] for row in history if "eval/loss" in row] == [0, 4]

    import mlflow

    client = mlflow.MlflowClient()
    (logged,) = client.search_runs(["0"], "attributes.run_name = 'first try'")
    assert (logged.info.run_name, logged.info.status, logged.data.params["max_steps"]) == ("first try", "FINISHED", "4")

    def series(key):
        return sorted((each.step, each.value) for each in client.get_metric_history(logged.info.run_id, key))

    assert series("loss") == list(zip((2, 4), losses, strict=True))
    assert series("eval_loss")[0] == (0, first_score)


def test_a_target_that_is_missing_or_misspelt_is_announced(lora, capsys):
    lora("--do_train", "--max_steps=1", "--report_to", "comet_ml", "wandbb")
    said = capsys.readouterr().err
    assert "--report_to comet_ml has no effect" in said
    assert "Did you mean wandb" in said

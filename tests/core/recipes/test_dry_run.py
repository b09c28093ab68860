"""`--dry_run`, against the run that it describes."""

import re
import shutil

import pytest

from gaudi_llm.cli import main as llm_main
from tests import llamas

STEPS = ["--do_train", "--do_eval", "--max_steps=5", "--per_device_train_batch_size=3", "--max_shapes=3"]
SHOWN = {
    "classify": r"Labels +\w+ \(8\), .*Example +\S+\.wav: [\d,]+ samples.*Its label +\w",
    "asr": r"Its labels +\w( \S)+",
    "whisper": r"Its labels +<\|startoftranscript\|>",
    "classify_images": r"Labels +\w+ \(\d+\), .*\d+ x \d+ pixels",
    "lora": r"Example .*\\n### Response:«[^\n]+»\n",
}


def plan(text):
    return dict(re.findall(r"^(\S.*?)  +(.*)$", text, re.M))


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("recipe", SHOWN)
def test_it_says_what_the_run_then_does_without_weights_and_writes_nothing(
    request, recipe, tmp_path, capsys, monkeypatch
):
    run, flags = request.getfixturevalue(recipe), STEPS + ["--train_on_inputs=False"] * (recipe == "lora")
    real = run(*flags, out="real")
    model = shutil.copytree(real.run["arguments"]["model_name_or_path"], tmp_path / "model")
    (model / "model.safetensors").unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before, _ = files(tmp_path), capsys.readouterr()
    run(*flags, "--dry_run", "--device=hpu", "--bf16", "--model_name_or_path", model)
    said = capsys.readouterr().out
    assert files(tmp_path) == before
    assert re.search(SHOWN[recipe], said, re.S)
    lines, results = plan(said), real.results
    assert lines["Device"] == "Gaudi 2, in bf16"
    assert lines["Forward pass"] == real.run["kernels"]["forward"]
    assert (
        lines["Rows"] == f"{results['train_samples']} to train on, {results['eval_samples']} to evaluate on, 0 left out"
    )
    assert lines["Steps"].startswith("5, each of up to 3 rows")
    sizes = [int(each.split()[0].replace(",", "")) for each in lines["Planned shapes"].split("; ")]
    assert sizes == [shape[recipe == "classify_images"] for shape in real.run["planned_shapes"]["train"]]
    assert float(lines["Padding"][:-1]) == pytest.approx(100 * results["train_padding_fraction"], abs=0.06)
    assert "of the 96.0 GB" in lines["Memory"]


def test_faults_and_a_lack_of_memory_come_after_the_plan(tiny_llama, tmp_path, capsys):
    rows = llamas.write_rows(tmp_path / "rows.json", [*llamas.make_rows(32, seed=0), {"instruction": "a"}])
    words = ["sft", "--model_type=llama", "--tokenizer_name", tiny_llama, "--train_file", rows, "--do_train"]
    words = [*map(str, words), "--dry_run", "--bf16", f"--output_dir={tmp_path / 'out'}"]
    assert llm_main([*words, "--card=80GB"]) == 2
    said = capsys.readouterr()
    assert plan(said.out)["Rows"] == "32 to train on, 1 left out"
    assert re.fullmatch(r"6,7\d\d,\d+,\d+ of .*", plan(said.out)["Trained weights"])
    assert re.search("1 row cannot be used.*of the 80.0 GB.*--deepspeed zero3", said.err, re.S)

    assert llm_main([*words, "--skip_bad_samples", "--card=gaudi3", "--world_size=8", "--deepspeed=zero3"]) == 0
    lines = plan(capsys.readouterr().out)
    assert lines["Device"] == "8 x Gaudi 3, in bf16"
    assert re.fullmatch(r"3, each of up to 64 rows, 1 in an epoch", lines["Steps"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--card=gaudi2"], ["--dry_run", "--card=h100"]])
def test_a_card_that_is_unknown_or_idle_is_refused(lora, capsys, flags):
    lora("--do_train", *flags, code=2)
    assert "--card" in capsys.readouterr().err


def test_it_shows_both_answers_of_a_pair(dpo, capsys):
    dpo("--do_train", "--dry_run")
    lines = plan(capsys.readouterr().out)
    assert lines["Chosen"].split("«")[1] == lines["Rejected"].split("«")[1] != lines["Chosen"].split("«", 1)[1]

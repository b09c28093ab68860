"""`gaudi-report` on the folders that the recipes write."""

import re

from gaudi_report.cli import main
from tests.launching import run_here
from tests.support import STORED, write_saws


def test_a_sweep_is_ranked_then_tested_and_scored_on_other_data(classify_images, images, tmp_path, monkeypatch, capsys):
    def report(*words, code=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == code
        return "".join(capsys.readouterr())

    def table(*words):
        return [re.split("  +", line) for line in report("compare", *words).splitlines() if line[:1].isdecimal()]

    monkeypatch.chdir(tmp_path)
    flags = ["--do_train", "--do_eval", "--max_steps=10", "--augmentation=none", "--metric_for_best_model=macro_f1"]
    flags += ["--eval_strategy=steps", "--eval_steps=10", "--save_steps=10"]
    test = ["--do_predict", "--test_dir", images / "train"]
    idle = classify_images(*flags, "--learning_rate=1e-7", "--seed=42", *test, out="idle")  # typed, and the default
    good = classify_images(*flags, "--learning_rate=3e-3", out="good")
    classify_images("--model_name_or_path", good.path, *test, out="good", data=False)
    for each in (idle, good):
        again = ["--do_eval", "--model_name_or_path", each.path, "--validation_dir", images / "train"]
        run_here(["gaudi-vision", "classify", "--device=cpu", "--report_to=none", *again], each.path)
    (idle_other,), (good_other,) = (each.path.glob("evaluations/*") for each in (idle, good))

    text = report("compare", "idle", "good", "--max_speed_loss=100")
    assert "The run, good, is better by eval_macro_f1 (the runs' --metric_for_best_model)." in text
    differing = re.findall(r"^  (\S+): ", text, re.MULTILINE)
    assert differing == ["arguments.do_predict", "arguments.learning_rate", "arguments.test_dir"]
    assert re.search(rf"^test_macro_f1 +{idle.results['test_macro_f1']:.6g} ", text, re.MULTILINE)
    assert "different data" not in text
    first, second = table("idle", "good", "unfinished")
    best = f"checkpoint-10 (eval_macro_f1 {good.results['eval_macro_f1']:.4g})"
    assert first[:2] + first[-3:] == ["1", "good", f"{good.results['test_macro_f1']:.5g}", best, "learning_rate=0.003"]
    assert second[:2] == ["2", "idle"]

    text = report("compare", "good", idle_other, "--max_speed_loss=100", code=1)  # it has no training speed
    assert re.search("^eval_accuracy.*not compared: different data$", text, re.MULTILINE)
    assert re.search(r"different data.*good on \S+test \(9 rows.* on \S+train \(24 rows", text)
    ranked = table(idle_other, good_other, "unfinished")
    assert [(row[1].split("/")[0], row[-1]) for row in ranked] == [
        ("good", "learning_rate=0.003"),
        ("idle", "learning_rate=1e-07"),
    ]

    report("html", "idle", "good", good_other)
    page = (tmp_path / "report.html").read_text()
    assert (page.count('<details class="split"'), page.count("Scored on ")) == (5, 2)
    assert all(uri in page for uri in idle.json("test_thumbnails.json").values())


def test_a_run_that_the_last_release_began_is_read(classify, tmp_path, capsys):
    stored, flags = STORED / "format-1" / "checkpoint-2", write_saws(tmp_path / "saws")
    flags += ["--do_eval", "--validation_dir", tmp_path / "saws", "--model_name_or_path", stored]
    output = classify(*flags, "--resume_from_checkpoint", stored, data=False)
    capsys.readouterr()
    assert main(["compare", str(output.path), str(stored), str(stored.parent)]) == 0
    text = capsys.readouterr().out
    assert re.search(rf"^1 +\S+out +{output.results['eval_accuracy']:.5g} ", text, re.MULTILINE)
    assert text.count("has no results yet: it has no all_results.json.") == 2
    assert main(["html", str(output.path), "--output", str(tmp_path / "page.html")]) == 0
    assert "Confusion matrix" in (tmp_path / "page.html").read_text()

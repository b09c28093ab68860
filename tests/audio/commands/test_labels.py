"""Several labels to a row, scores, segments and arrays, from the command line to the saved model."""

import csv
import inspect
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

from gaudi_audio.cli import main
from gaudi_report.cli import main as report
from tests.support import NO_RANDOMNESS, PITCHES, assert_same_run, stock_inputs, tiny_config, tone, write_model

LEARNS = ["--do_train", "--do_eval", "--max_steps=50", "--learning_rate=5e-3", "--no_freeze_feature_encoder"]
CHORDS = [["high"], ["low"], ["low", "high"], ["high", "low"]]


def write_table(folder, labels, pitches):
    """`metadata.csv`, with a clip of some pitches for each label."""
    folder.mkdir(parents=True)
    rng, rows = np.random.default_rng(0), [("audio", "label")]
    for number, (label, chord) in enumerate(zip(labels, pitches, strict=True)):
        clip = sum(tone(hertz, 0.15 + 0.01 * number) for hertz in chord) / len(chord)
        soundfile.write(folder / f"{number}.wav", clip + rng.normal(0, 0.02, len(clip)), 16_000)
        rows.append((f"{number}.wav", label))
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return ["--train_dir", folder, "--validation_dir", folder], [folder / name for name, _ in rows[1:]]


def write_chords(folder, repeats=3):
    return write_table(folder, CHORDS * repeats, [[PITCHES[name] for name in chord] for chord in CHORDS * repeats])


def write_scores(folder, repeats=4):
    return write_table(folder, [1.25, -0.5, 0.375] * repeats, [[hertz] for hertz in PITCHES.values()] * repeats)


def stock_logits(folder, paths):
    model = transformers.AutoModelForAudioClassification.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(stock_inputs(path)).logits for path in paths])


def predictions(folder, paths, capsys):
    capsys.readouterr()
    assert main(["predict", "--device=cpu", "--model_name_or_path", str(folder), *map(str, paths)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_lists_in_a_csv_train_a_multi_label_model(classify, tmp_path, capsys):
    data, paths = write_chords(tmp_path / "chords")
    output = classify(*LEARNS, *NO_RANDOMNESS, *data, data=False)
    assert "This is multi-label classification" in capsys.readouterr().err
    assert output.json("config.json")["problem_type"] == "multi_label_classification"
    assert output.json("config.json")["id2label"] == {"0": "high", "1": "low"}
    assert [output.results[f"eval_{name}"] for name in ("f1", "macro_f1", "map")] == [1, 1, 1]
    assert [(row["label"], row["rows"]) for row in output.table("eval_per_class.csv")] == [("high", "9"), ("low", "9")]
    targets = torch.tensor([[float(name in chord) for name in ("high", "low")] for chord in CHORDS * 3])
    loss = torch.nn.BCEWithLogitsLoss()(stock_logits(output.path, paths), targets)
    assert output.results["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)

    pipeline = transformers.pipeline("audio-classification", str(output.path), device="cpu")
    is_older = "problem_type" not in inspect.getsource(type(pipeline))  # it then takes a softmax unless told
    options = {"function_to_apply": "sigmoid"} if is_older else {}
    for path, chord, line in zip(paths, CHORDS, predictions(output.path, paths[:4], capsys), strict=False):
        stock = {each["label"]: each["score"] for each in pipeline(soundfile.read(path, dtype="float32")[0], **options)}
        assert (sorted(line["labels"]), line["scores"]) == (sorted(chord), pytest.approx(stock, abs=1e-5))
    assert report(["html", str(output.path), "--output", str(tmp_path / "page.html")]) == 0
    assert "<td>low</td><td>9</td>" in (tmp_path / "page.html").read_text()


def test_scores_train_a_regression_whose_best_model_has_the_lowest_error(classify, tmp_path, capsys):
    data, paths = write_scores(tmp_path / "scores")
    best = ["--eval_strategy=steps", "--eval_steps=10", "--metric_for_best_model=mse"]
    output = classify(*LEARNS, *NO_RANDOMNESS, *best, *data, data=False)
    assert "This is a regression of label" in capsys.readouterr().err
    assert output.json("config.json")["problem_type"] == "regression"
    values, targets = stock_logits(output.path, paths)[:, 0].numpy(), np.array([1.25, -0.5, 0.375] * 4)
    errors = [output.results["eval_loss"], output.results["eval_mse"]]
    assert errors == pytest.approx([np.mean((values - targets) ** 2)] * 2, abs=1e-5)
    assert 0.95 < output.results["eval_pearson"] == pytest.approx(np.corrcoef(values, targets)[0, 1], abs=1e-5)
    assert output.json("trainer_state.json")["best_metric"] == min(output.logged("eval_mse")) < 0.05
    assert [line["value"] for line in predictions(output.path, paths, capsys)] == pytest.approx(values, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "key"), [({"num_labels": 1}, "value"), ({"problem_type": "regression"}, "values")])
def test_predict_gives_the_values_of_a_stock_regression(sounds, tmp_path, capsys, config, key):
    folder, paths = write_model(tmp_path, tiny_config(**config)), [sounds / "test/low/0.wav"]
    transformers.AutoModelForAudioClassification.from_config(tiny_config(**config)).save_pretrained(folder)
    (values,) = stock_logits(folder, paths).tolist()
    expected = values[0] if key == "value" else {"LABEL_0": values[0], "LABEL_1": values[1]}
    assert predictions(folder, paths, capsys) == [{"file": str(paths[0]), key: pytest.approx(expected, abs=1e-6)}]


@pytest.mark.thorough
@pytest.mark.parametrize("write", [write_chords, write_scores])
def test_batching_changes_nothing_and_other_targets_do_not_resume(classify, tmp_path, capsys, write):
    flags = ["--do_train", "--do_eval", "--max_steps=3", *NO_RANDOMNESS, *write(tmp_path / "data")[0]]
    pieces = ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=4", "--per_device_eval_batch_size=5"]
    assert_same_run(classify(*flags, data=False), classify(*flags, *pieces, data=False, out="pieces"))
    table = tmp_path / "data" / "metadata.csv"
    table.write_text(table.read_text().replace("['low']", "['high']", 1).replace("1.25", "1.5", 1))
    classify(*flags, "--max_steps=4", data=False, code=2)
    assert "the training data has changed" in capsys.readouterr().err


def write_talk(folder, *more):
    """One recording with two segments, and the same two as files of their own."""
    parts = {"do": tone(200, 0.5), "mi": tone(2000, 0.5)}
    for name, samples in {"talk": np.concatenate([*parts.values()]), **parts}.items():
        soundfile.write(folder / f"{name}.wav", samples, 16_000)
    segments = [{"audio_filepath": "talk.wav", "offset": offset, "duration": 0.5} for offset in (0, 0.5, *more)]
    flags = []
    for table, rows in (("parts", segments), ("files", [{"audio": f"{name}.wav"} for name in parts])):
        lines = (json.dumps(row | {"text": name, "label": name}) for row, name in zip(rows, [*parts] * 2, strict=False))
        (path := folder / f"{table}.jsonl").write_text("\n".join(lines))
        flags.append(["--do_train", "--do_eval", "--max_steps=2", "--train_file", path, "--validation_file", path])
    return flags


def test_segments_train_like_files_of_their_own(classify, asr, tmp_path):
    parts, files = write_talk(tmp_path)
    for run in (classify, asr):
        cut, whole = (run(*flags, "--overwrite_output_dir", data=False, out=flags[-1].stem) for flags in (parts, files))
        torch.testing.assert_close(cut.weights, whole.weights, rtol=0, atol=0)
    named = {row["file"]: row["reference"] for row in cut.table("eval_predictions.csv")}
    assert named == {"talk.wav (0 to 0.5 s)": "do", "talk.wav (0.5 to 1 s)": "mi"}


def test_a_segment_outside_its_file_is_named_before_step_1(classify, asr, tmp_path, capsys):
    for run in (classify, asr):
        assert not run(*write_talk(tmp_path, 0.75)[0], data=False, code=2).path.exists()
        message = "line 3 (talk.wav, 0.75 to 1.25 s): its segment lies outside the recording, which lasts 1 s"
        assert message in capsys.readouterr().err


def test_channels_last_arrays_train_like_mono_ones(classify, tmp_path):
    outputs = []
    for name, shaped in (("mono", lambda wave: wave), ("stereo", lambda wave: np.stack([wave, wave], axis=1))):
        cells = {
            label: {"array": shaped(tone(hertz, 0.5)).tolist(), "sampling_rate": 16_000}
            for label, hertz in PITCHES.items()
        }
        (tmp_path / "a.json").write_text(json.dumps([{"audio": cell, "label": label} for label, cell in cells.items()]))
        outputs.append(
            classify("--do_train", "--max_steps=1", "--train_file", tmp_path / "a.json", data=False, out=name)
        )
    torch.testing.assert_close(outputs[0].weights, outputs[1].weights, rtol=0, atol=0)

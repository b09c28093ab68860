"""`predict` on folders and tables, with each kind of model."""

import json
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import soundfile
import torch
from transformers import AutoModelForAudioClassification

from gaudi_audio.cli import main as audio
from gaudi_core.recipes.prediction import _prediction
from gaudi_llm.cli import main as llm
from gaudi_vision.cli import main as vision
from tests.pictures import stock_logits
from tests.support import tiny_config, write_recognizer


@pytest.fixture
def predict(capsys):
    def run(main, model, *words, code=0):
        capsys.readouterr()
        assert main(["predict", "--device=cpu", f"--model_name_or_path={model}", *map(str, words)]) == code
        out, run.said = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()]

    return run


@pytest.mark.parametrize("kind", ["classifier", "ctc", "whisper", "images"])
def test_folders_and_tables_give_what_their_files_do(kind, request, predict, sounds, images, tmp_path):
    main, source = (vision, images) if kind == "images" else (audio, sounds)
    if kind == "ctc":
        model = write_recognizer(tmp_path / "model")
    elif kind == "classifier":
        model = shutil.copytree(request.getfixturevalue("tiny_model"), tmp_path / "model")
        AutoModelForAudioClassification.from_config(tiny_config()).save_pretrained(model)
    else:
        model = request.getfixturevalue("tiny_vit" if kind == "images" else "tiny_whisper")
    folder, firsts = tmp_path / "inputs", [min(each.iterdir()) for each in sorted(source.glob("test/*"))]
    names = [name + firsts[0].suffix for name in ("a/deep/1", "b", "c", "d")]
    (folder / "a" / "deep").mkdir(parents=True)
    (folder / names[1]).touch()
    good = [names[0], *names[2:]]
    files = [shutil.copy(first, folder / name) for first, name in zip(firsts, good, strict=True)]
    (table := folder / "rows.csv").write_text("note;file\n" + "".join(f"x;{name}\n" for name in names[::-1]))
    expected = predict(main, model, *files)

    assert predict(main, model, folder, code=2) == []
    assert f"{names[1]}: " in predict.said
    assert "--skip_bad_samples" in predict.said
    found = predict(main, model, f"{folder}/", table, "--skip_bad_samples")
    listed = [each | {"file": name} for each, name in zip(expected, good, strict=True)][::-1]
    assert found == [pytest.approx(each, abs=1e-5) for each in expected + listed]
    assert "Leaving out 2 of 8 files" in predict.said
    assert f"rows.csv, line 4 ({names[1]}): " in predict.said


def test_a_table_selects_parts_of_a_recording(predict, speech, tmp_path):
    model, (samples, rate) = write_recognizer(tmp_path / "model"), soundfile.read(speech / "test" / "0.wav")
    soundfile.write(tmp_path / "whole.wav", samples, rate)
    soundfile.write(tmp_path / "part.wav", samples[rate // 10 : 3 * rate // 10], rate)
    (table := tmp_path / "rows.jsonl").write_text('{"clip": "whole.wav", "start": 0.1, "end": 0.3}')
    row, part, whole = predict(
        audio, model, "--audio_column_name=clip", "--top_k=2", table, *sorted(tmp_path.glob("*.wav"))
    )
    assert row == {"file": "whole.wav (0.1 to 0.3 s)", "text": part["text"]} != row | {"text": whole["text"]}
    assert "No effect on this model: --top_k" in predict.said


def test_top_k_adds_stocks_likeliest_labels(predict, tiny_vit, images):
    file = min(images.glob("test/*/*"))
    (plain,), (found,) = predict(vision, tiny_vit, file), predict(vision, tiny_vit, file, "--top_k=3")
    scores, indices = stock_logits(tiny_vit, [file])[0].softmax(-1).topk(3)
    assert list(found["scores"]) == [f"LABEL_{index}" for index in indices]
    assert list(found.pop("scores").values()) == pytest.approx(scores.tolist(), abs=1e-5)
    assert found == plain


def test_a_tables_flag_without_a_table_is_named(predict, tiny_vit, images):
    predict(vision, tiny_vit, min(images.glob("test/*/*")), "--image_column_name=photo")
    assert "No input is a table" in predict.said


def test_results_that_nobody_takes_end_the_command(tiny_vit, tiny_llama, images, capsys):
    labelling = vision, ["predict", f"--model_name_or_path={tiny_vit}", str(images / "test")]
    answering = llm, ["generate", f"--model_name_or_path={tiny_llama}", "red"]
    for main, words in labelling, answering:
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):
            assert main([*words, "--device=cpu"]) == 141
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        assert vision([*labelling[1], "--device=cpu"]) == 2
    assert "Cannot write the results: No space left" in capsys.readouterr().err


def test_top_k_keeps_every_label_that_applies():
    logits, names = torch.tensor([0.6, 0.9, 0.1, 0.8, 0.7]).logit(), ["a", "b", "c", "b", "d"]
    found = _prediction(logits, names, "multi_label_classification", 2)
    assert found == {"labels": ["b", "d", "a"], "scores": {"b": 0.9, "d": 0.7}}
    assert len(_prediction(logits, names, "single_label_classification", 9)["scores"]) == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("empty", "empty holds no image"),
        ("gone.csv", "gone.csv does not exist"),
        ("header.csv", "header.csv holds no image"),
        ("other.csv", "Name the right one with --image_column_name"),
        ("gone.png", "The files cannot be used"),
        pytest.param("a" * 300, "The files cannot be used", id="long"),
    ],
)
def test_nothing_to_predict_is_an_error_also_when_skipping(predict, tiny_vit, tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "header.csv").write_text("image\n")
    (tmp_path / "other.csv").write_text("photo\na.png\n")
    predict(vision, tiny_vit, tmp_path / name, "--skip_bad_samples", code=2)
    assert message in predict.said

"""What a user sees: outputs, other models, prediction, the demo and mistakes."""

import importlib.util
import json
import shutil
import struct
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoFeatureExtractor, AutoModelForAudioClassification

from gaudi_audio.cli import main
from tests.support import LEARNS, PITCHES, Output, snapshot, stock_inputs, tiny_config, write_model


def stock_scores(folder, paths):
    model = AutoModelForAudioClassification.from_pretrained(folder)
    with torch.no_grad():
        logits = torch.cat([model(stock_inputs(path)).logits for path in paths])
    labels = torch.tensor([model.config.label2id[path.parent.name] for path in paths])
    return logits, labels


def assert_stock_agrees(output, sounds):
    logits, labels = stock_scores(output.path, sorted(sounds.glob("test/*/*.wav")))
    assert output.results["eval_accuracy"] == pytest.approx((logits.argmax(-1) == labels).float().mean().item())
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert output.results["eval_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.model
def test_it_learns_and_stock_transformers_loads_the_output(classify, sounds, capsys):
    output = classify(*LEARNS, "--throughput_warmup_steps=1", "--token=hf_secret", "--include_tokens_per_second")
    assert output.results["eval_accuracy"] >= 8 / 9
    assert_stock_agrees(output, sounds)
    assert AutoFeatureExtractor.from_pretrained(output.path).sampling_rate == 16_000
    assert transformers.TrainerState.load_from_json(output.path / "trainer_state.json").global_step == 90
    assert {path.name for path in output.path.iterdir()} == {
        *("model.safetensors", "config.json", "preprocessor_config.json", "gaudi_config.json", "README.md", "run.json"),
        *("trainer_state.json", "train_results.json", "eval_results.json", "all_results.json", "checkpoint-90"),
        *("eval_per_class.csv", "eval_confusion.csv", "eval_predictions.csv", "eval_data.json"),
    }
    per_class = {row["label"]: int(row["correct"]) for row in output.table("eval_per_class.csv")}
    assert sum(per_class.values()) / 9 == output.results["eval_accuracy"]
    assert {
        row["label \\ prediction"]: int(row[row["label \\ prediction"]]) for row in output.table("eval_confusion.csv")
    } == per_class
    assert output.results == output.json("train_results.json") | output.json("eval_results.json")
    assert {"total_flos", "max_memory_allocated (GB)", "eval_graph_compliation_duration"} <= output.results.keys()
    assert output.results["train_tokens_per_second"] > output.results["train_samples_per_second"] > 0
    assert [output.results[f"{name}_samples"] for name in ("train", "eval", "skipped")] == [24, 9, 0]
    assert (output.run["device"], output.run["fallbacks"]) == ("cpu", [])
    assert not any(b"hf_secret" in content for content in snapshot(output.path).values())
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if " = " not in line] == ["***** train metrics *****", "***** eval metrics *****"]


def test_tensorboard_and_the_profiler_write_their_files(classify):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = ["--do_train", "--eval_strategy=epoch", "--logging_steps=2", "--profiling_steps=1"]
    output = classify(*flags, "--report_to=tensorboard", "--profiling_warmup_steps=1")
    events = EventAccumulator(str(output.path / "runs")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(output.logged("loss"))
    assert [event.step for event in events.Scalars("eval/accuracy")] == [3, 6, 9]
    assert "aten::linear" in next(output.path.glob("profile/*.json")).read_text()


def test_evaluation_alone_keeps_the_record_of_training(classify):
    trained = classify("--do_train", "--do_eval")
    results, run = trained.results, trained.run
    again = classify("--do_eval", "--model_name_or_path", trained.path, "--per_device_eval_batch_size=2")
    assert again.results["eval_loss"] == pytest.approx(results["eval_loss"], abs=1e-6)
    assert (again.results["train_loss"], again.run) == (results["train_loss"], run)


def test_a_manifest_trains_like_class_folders(classify, sounds, tmp_path):
    rows = [f"{path},{path.parent.name}" for path in sorted(sounds.glob("train/*/*.wav"))]
    (tmp_path / "train.csv").write_text("\n".join(["recording,kind", *rows]))
    flags = ["--train_file", tmp_path / "train.csv", "--audio_column_name=recording", "--label_column_name=kind"]
    from_table = classify("--do_train", *flags, data=False, out="table")
    torch.testing.assert_close(from_table.weights, classify("--do_train").weights, rtol=0, atol=0)


@pytest.mark.model
def test_a_checkpoint_without_a_mask_embedding_gets_a_proper_one(classify, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["masked_spec_embed"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    output = classify("--do_train", "--max_steps=1", "--learning_rate=0", "--model_name_or_path", folder)
    embedding = output.weights["wav2vec2.masked_spec_embed"]
    assert 0 <= embedding.min() < 0.3 < 0.7 < embedding.max() <= 1


@pytest.mark.model
def test_hubert_takes_the_static_pass(classify, sounds, tmp_path):
    folder = write_model(tmp_path / "hubert", tiny_config(transformers.HubertConfig))
    output = classify("--do_train", "--do_eval", "--per_device_train_batch_size=1", "--model_name_or_path", folder)
    assert output.run["kernels"]["forward"] == "static Hubert"
    assert_stock_agrees(output, sounds)


@pytest.mark.model
def test_a_head_of_another_size_needs_its_flag(classify, tmp_path, capsys):
    config = tiny_config(num_labels=5)
    folder = write_model(tmp_path / "five", config)
    AutoModelForAudioClassification.from_config(config).save_pretrained(folder)
    classify("--do_train", "--model_name_or_path", folder, code=2)
    assert "--ignore_mismatched_sizes" in capsys.readouterr().err
    output = classify("--do_train", "--model_name_or_path", folder, "--ignore_mismatched_sizes")
    assert list(output.json("config.json")["id2label"].values()) == list(PITCHES)


def test_predict_prints_one_line_for_each_file_in_order(classify, sounds, capsys):
    model = classify(*LEARNS).path
    paths = sorted(sounds.glob("test/*/*.wav"), reverse=True)
    capsys.readouterr()
    assert main(["predict", "--device=cpu", "--model_name_or_path", str(model), *map(str, paths)]) == 0
    scores, indices = stock_scores(model, paths)[0].softmax(-1).max(-1)
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"file": str(path), "label": list(PITCHES)[index], "score": pytest.approx(score, abs=1e-5)}
        for path, score, index in zip(paths, scores.tolist(), indices, strict=True)
    ]
    assert main(["predict", "--model_name_or_path", str(model), str(paths[0]), "gone.wav"]) == 2
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_demo_learns_and_keeps_off_other_peoples_files(tmp_path):
    result = subprocess.run([sys.executable, "-m", "gaudi_audio", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert Output(tmp_path / "demo-output" / "trained").results["eval_accuracy"] >= 0.8
    assert "gaudi-audio classify --model_name_or_path" in result.stdout
    assert main(["demo", "--output_dir", str(tmp_path)]) == 2


@pytest.fixture
def broken(sounds, tiny_model, tmp_path):
    """Copies of the training data with one fault each, a text model, and a second audio model."""
    twin = shutil.copytree(tiny_model, tmp_path / "twin") / "model.safetensors"
    twin.write_bytes(twin.read_bytes()[:-4] + struct.pack("f", 7))
    (shutil.copytree(sounds / "train", tmp_path / "empty") / "hum").mkdir()
    (shutil.copytree(sounds / "train", tmp_path / "corrupt") / "low" / "3.wav").write_bytes(b"RIFF0000WAVEjunk")
    shutil.copytree(sounds / "test" / "low", tmp_path / "other" / "hum")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "cause", "cure"),
    [
        ("--train_dir={}/emty", "emty does not exist", "Did you mean empty?"),
        ("--train_dir={}/empty", "empty/hum", "remove the folder"),
        ("--train_dir={}/corrupt", "low/3.wav: it is corrupt", "--skip_bad_samples"),
        ("--validation_dir={}/other", "label 'hum' is not among the classes", "Mend or remove"),
        ("--train_dir={}/other", "only the class 'hum'", "at least two"),
        ("--validation_dir=", "Evaluation needs data", "holds out no training rows"),
        ("--validation_dir= --eval_split_name=dev", "Evaluation needs data", "names a split of --dataset_name"),
        ("--num_train_epoks=1", "Unknown flag --num_train_epoks", "--num_train_epochs"),
        ("--model_name_or_path={}/bert", "is a bert model", "a Wav2Vec2 checkpoint"),
        ("--model_name_or_path=no/such", "Cannot load the config of no/such", "--token"),
        ("--metric_for_best_model=wer", "wer is not a metric", "loss, accuracy"),
        ("--max_length_seconds=0.01", "--max_length_seconds", "at least 0.025"),
        ("--do_train=0 --do_eval=0", "nothing to do", "--do_train"),
        ("--do_train=0", "not a trained audio classifier", "Fine-tune it first"),
        ("--overwrite_output_dir=0 --seed=1", "--seed has changed from 42 to 1", "--overwrite_output_dir"),
        ("--overwrite_output_dir=0 --max_train_samples=9", "training data has changed", "--overwrite_output_dir"),
        ("--overwrite_output_dir=0 --layerdrop=0.7", "model's layerdrop has changed", "--overwrite_output_dir"),
        ("--overwrite_output_dir=0 --model_name_or_path={}/twin", "twin has other weights", "--overwrite_output_dir"),
        ("--overwrite_output_dir=0 --do_train=0", "holds another model", "another --output_dir"),
        ("--report_to=tensorboard --logging_dir={}/bert/config.json", "not a writable", "--logging_dir"),
        ("--model_name_or_path={}/out/checkpoint-1", "would delete", "another --output_dir"),
        ("--output_dir={}/bert --overwrite_output_dir=0", "is not empty", "--overwrite_output_dir"),
        ("--output_dir={}/bert/config.json/out", "not a writable folder", "another --output_dir"),
        pytest.param(
            "--device=auto --use_habana",
            "habana_frameworks) is not installed",
            "--device cpu",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("habana_frameworks")), reason="has a Gaudi"),
        ),
    ],
)
def test_a_mistake_names_cause_and_cure_and_overwrites_nothing(classify, broken, capsys, flags, cause, cure):
    classify("--do_train", "--max_steps=1")
    before = snapshot(broken)
    capsys.readouterr()
    classify("--do_train", "--do_eval", "--overwrite_output_dir", *flags.format(broken).split(), code=2)
    earlier, _, message = capsys.readouterr().err.partition("gaudi-audio: error: ")
    assert cause in message
    assert cure in message
    assert "Training on" not in earlier
    assert snapshot(broken) == before


def test_bad_rows_can_be_skipped_and_are_listed(classify, broken):
    output = classify("--do_train", "--skip_bad_samples", "--train_dir", broken / "corrupt")
    assert (output.results["train_samples"], output.results["skipped_samples"]) == (23, 1)
    assert "low/3.wav" in (output.path / "skipped.csv").read_text().splitlines()[1]


def test_overwriting_removes_only_our_files(classify):
    output = classify("--do_train", "--do_eval", "--save_steps=2")
    (output.path / "notes.txt").write_text("mine")
    output = classify("--do_train", "--max_steps=1", "--overwrite_output_dir")
    assert output.checkpoints == [1]
    assert "eval_loss" not in output.results
    assert (output.path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("checkpoint.json", b'{"format_version": 2}', "Upgrade gaudi-core"),
        ("optimizer.safetensors", b"cut", "is damaged"),
        ("model.safetensors", b"cut", "is damaged"),
    ],
)
def test_a_checkpoint_that_cannot_resume_is_named(classify, capsys, name, content, message):
    output = classify("--do_train", "--max_steps=1")
    (output.path / "checkpoint-1" / name).write_bytes(content)
    classify("--do_train", "--max_steps=2", code=2)
    assert message in capsys.readouterr().err


def test_a_checkpoint_predicts_on_as_much_as_it_was_trained_on(classify, sounds, capsys):
    output = classify("--do_train", "--max_steps=1", "--max_length_seconds=0.1")
    assert (
        main(["predict", "--model_name_or_path", str(output.path / "checkpoint-1"), str(sounds / "test/low/0.wav")])
        == 0
    )
    assert "Only the first 0.1 s" in capsys.readouterr().err

"""`gaudi-audio asr` and `predict` with Whisper."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers

from gaudi_audio.cli import main
from tests.support import assert_identical, assert_same_run, thorough, tone
from tests.whispers import stock_features, stock_texts, write_whisper

SHORT = ["--do_train", "--do_eval", "--max_steps=3", "--generation_max_length=6"]


def _evaluated(output, speech):
    rows = output.table("eval_predictions.csv")
    return [speech / "test" / row["file"] for row in rows], [row["prediction"] for row in rows]


def _predict(capsys, model, *words):
    capsys.readouterr()
    assert main(["predict", "--device=cpu", f"--model_name_or_path={model}", *map(str, words)]) == 0
    return [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.model
def test_it_learns_and_stock_generate_needs_no_argument(whisper, speech, tmp_path, capsys):
    flags = ["--do_train", "--do_eval", "--max_steps=200", "--learning_rate=5e-3", "--language=Russian"]
    output = whisper(*flags, "--per_device_eval_batch_size=4")
    paths, texts = _evaluated(output, speech)
    assert output.results["eval_cer"] < 0.6
    assert len(set(texts)) > 2
    assert output.json("generation_config.json")["language"] == "ru"
    assert output.json("normalizer.json") == {"colour": "color"}
    assert stock_texts(output.path, paths) == texts == _predict(capsys, output.path, *paths)

    # Each second of this recording ends in a pause, and silence follows.
    clips = [soundfile.read(path)[0] for path in paths[:3]]
    padded = [np.pad(clip, (0, 16_000 - len(clip))) for clip in clips]
    soundfile.write(
        tmp_path / "long.wav", np.concatenate([*(each[:10_720] for each in padded), np.zeros(40_000)]), 16_000
    )
    assert _predict(capsys, output.path, tmp_path / "long.wav", paths[3]) == [" ".join(texts[:3]), texts[3]]


def test_the_loss_is_that_of_the_stock_model_and_tokenizer(whisper, tiny_whisper, speech):
    output = whisper("--do_eval", "--language=de", "--task=translate", "--predict_with_generate=false")
    rows = [line.split(",") for line in (speech / "test/metadata.csv").read_text().splitlines()[1:]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_whisper, language="german", task="translate")
    encoded = tokenizer([text for _, text in rows], padding=True, return_tensors="pt")
    labels = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, -100)[:, 1:]
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tiny_whisper)
    wanted = model(stock_features([speech / "test" / name for name, _ in rows]), labels=labels.contiguous()).loss
    assert output.results["eval_loss"] == pytest.approx(wanted.item(), rel=1e-5)
    assert "eval_wer" not in output.results


@pytest.mark.parametrize("multilingual", [True, False])
def test_without_a_language_predict_is_stock_generate(multilingual, speech, tmp_path, capsys):
    folder, paths = write_whisper(tmp_path, multilingual=multilingual, init_std=0.5), sorted(speech.glob("test/*.wav"))
    texts = _predict(capsys, folder, "--per_device_eval_batch_size=4", "--max_shapes=1", *paths)
    assert texts == stock_texts(folder, paths)
    assert len(set(texts)) > 2


def test_training_detects_the_language_and_says_what_it_changes(whisper, speech, tmp_path, capsys):
    folder = shutil.copytree(speech / "test", tmp_path / "data")
    (folder / "metadata.csv").write_text("file_name,text\n0.wav,Colour!\n1.wav,<|en|>\n")
    output = whisper(
        *SHORT, "--train_dir", folder, "--validation_dir", folder, "--ctc_zero_infinity", "--mask_time_prob=1"
    )
    notes = capsys.readouterr().err
    assert f"taken to be {output.json('generation_config.json')['language']!r}" in notes
    assert "1 train transcripts are put in lower case" in notes
    assert "No effect on Whisper: --ctc_zero_infinity" in notes
    assert "without --apply_spec_augment: --mask_time_prob" in notes
    assert "2 transcripts were cut off" in notes
    assert {row["reference"] for row in output.table("eval_predictions.csv")} == {"colour!", "<|en|>"}


def test_scores_come_with_and_without_the_normaliser(whisper, speech, tmp_path, monkeypatch):
    folder = shutil.copytree(speech / "test", tmp_path / "data")
    (folder / "metadata.csv").write_text("file_name,text\n0.wav,a colour two\n")

    tokenizer = transformers.AutoTokenizer.from_pretrained(write_whisper(tmp_path / "model"))
    row = [0] * 4 + tokenizer("A color 2.", add_special_tokens=False)["input_ids"] + [tokenizer.eos_token_id]
    monkeypatch.setattr("gaudi_audio.models.whisper_decoding.Search.run", lambda *_: torch.tensor([row]))
    results = whisper("--do_eval", "--validation_dir", folder, "--language=en").results
    assert [results[f"eval_{name}"] for name in ("wer", "cer", "normalized_wer", "normalized_cer")] == [
        2 / 3,
        4 / 12,
        0,
        0,
    ]


def test_a_frozen_encoder_runs_once_for_each_clip_and_changes_nothing(whisper, tiny_whisper, monkeypatch):
    from gaudi_audio.models.whisper import Encoder

    encoded, forward = [], Encoder.forward

    def counting(self, inputs):
        encoded.append(len(inputs["signals"]) * (self.stock.config.d_model == 32))  # not the self-check's
        return forward(self, inputs)

    monkeypatch.setattr(Encoder, "forward", counting)
    flags = [*SHORT, "--max_steps=9", "--eval_strategy=epoch", "--freeze_encoder", "--language=ru"]
    cached = whisper(*flags)
    assert sum(encoded) == 32 + 9
    assert_same_run(cached, whisper(*flags, "--no_encoder_cache", "--max_shapes=2", out="plain"))
    first = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tiny_whisper).state_dict()
    changed = {name.split(".")[1] for name, weight in cached.weights.items() if not weight.equal(first[name])}
    assert changed == {"decoder"}


@pytest.mark.parametrize("more", [[], thorough(["--freeze_encoder"])])
def test_a_resumed_run_is_the_same(whisper, tmp_path, more):
    flags = [*SHORT, "--max_steps=6", "--save_steps=3", "--language=ru", "--layerdrop=0.2", "--hidden_dropout=0.1"]
    whole = whisper(*flags, *more, "--apply_spec_augment")
    resumed = [*flags, *more, "--apply_spec_augment", "--resume_from_checkpoint", whole.path / "checkpoint-3"]
    assert_identical(whole, whisper(*resumed, out="resumed"))
    whisper(*resumed, "--language=de", out="other", code=2)


@pytest.mark.parametrize(
    ("row", "flags", "code", "message"),
    [
        ("long.wav,a", [], 2, "it lasts 1.5 s, and Whisper hears 1 s"),
        ("long.wav,a", ["--max_duration_in_seconds=1"], 0, "do not last 0 to 1 s, which skipped.csv lists: "),
        (f"1.wav,{'a' * 29}", [], 2, "takes 33 tokens with the prompt, and Whisper's limit is 32"),
        (f"1.wav,{'a' * 28}", [], 0, "usable: 2 train rows"),
        (
            "1.wav,a",
            ["--language=rusian"],
            2,
            "--language rusian is not a language of this model. Did you mean russian",
        ),
        ("1.wav,a", ["--language=french"], 2, "--language french is not a language of this model"),
    ],
)
def test_what_whisper_cannot_take_is_named_before_training(
    whisper, speech, tmp_path, capsys, row, flags, code, message
):
    folder = shutil.copytree(speech / "test", tmp_path / "data")
    soundfile.write(folder / "long.wav", tone(300, 1.5), 16_000)
    (folder / "rows.csv").write_text(f"file_name,text\n0.wav,a\n{row}\n")
    whisper(
        "--do_train",
        "--train_file",
        folder / "rows.csv",
        "--preprocessing_only",
        "--language=en",
        *flags,
        code=code,
        data=False,
    )
    assert message in capsys.readouterr().err


def test_whispers_flags_on_other_models(whisper, asr, tmp_path, capsys):
    whisper(
        "--do_eval", "--model_name_or_path", write_whisper(tmp_path / "en", multilingual=False), "--language=de", code=2
    )
    assert "only transcribes English" in capsys.readouterr().err
    asr("--do_train", "--freeze_encoder", code=2)
    assert "are for Whisper" in capsys.readouterr().err
    asr("--do_train", "--preprocessing_only", "--language=de")
    assert "No effect on a CTC model: --language" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [None, {"_from_model_config": True}, {"temperature": 0.2, "num_beams": 2}])
def test_an_old_or_odd_generation_config_gives_the_same_prompt(whisper, speech, tmp_path, capsys, kept):
    folder = write_whisper(tmp_path / "model", vocab_size=51_865, d_model=8)
    flags = ["--model_name_or_path", folder, "--do_train", "--max_steps=1", "--language=de"]
    wanted, path = whisper(*flags, out="whole"), folder / "generation_config.json"
    settings = json.loads(path.read_text())
    path.write_text(json.dumps(settings | kept)) if kept else path.unlink()
    found = whisper(*flags)
    assert_identical(found, wanted)
    saved = transformers.GenerationConfig.from_pretrained(found.path)
    assert (saved.language, saved.lang_to_id, saved.task_to_id) == (
        "de",
        settings["lang_to_id"],
        settings["task_to_id"],
    )
    notes = capsys.readouterr().err
    assert ("num_beams has no effect" in notes) == ("temperature would have" in notes) == ("num_beams" in (kept or ()))


def test_the_published_commands_flags_are_taken(whisper):
    flags = """--language=russian --task=transcribe --gaudi_config_name=Habana/whisper --max_steps=1 --warmup_steps=500
    --generation_max_length=225 --preprocessing_num_workers=1 --max_duration_in_seconds=30
    --freeze_feature_encoder=False --sdp_on_bf16 --bf16 --overwrite_output_dir --do_train --do_eval
    --predict_with_generate --use_habana --use_hpu_graphs_for_inference --label_features_max_length 128
    --dataloader_num_workers 8 --gradient_checkpointing"""
    assert "eval_wer" in whisper(*flags.split()).results

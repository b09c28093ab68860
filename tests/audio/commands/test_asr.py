"""`gaudi-audio asr`, and `predict` with its models."""

import json
import shutil
import tracemalloc
from collections import Counter

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gaudi_audio.cli import main
from gaudi_audio.commands.transcribe import plan_windows
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.data.vocabulary import Vocabulary
from gaudi_core.runtime.cpu import CpuRuntime
from tests.audio_families import write_family
from tests.support import (
    CLOSE,
    DROPOUTS,
    FAMILIES,
    assert_same_run,
    snapshot,
    stock_inputs,
    thorough,
    tiny_config,
    tone,
    write_recognizer,
)


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    return write_recognizer(tmp_path_factory.mktemp("english"))


def manifest(folder, *rows):
    """Each row is (seconds, transcript)."""
    folder.mkdir()
    for number, (seconds, _) in enumerate(rows):
        soundfile.write(folder / f"{number}.wav", tone(300 + 100 * number, seconds), 16_000)
    lines = [json.dumps({"file": f"{number}.wav", "sentence": text}) for number, (_, text) in enumerate(rows)]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return ["--train_file", folder / "rows.jsonl", "--validation_file", folder / "rows.jsonl"]


def stock_transcripts(folder, paths):
    model, processor = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForCTC, transformers.AutoProcessor)
    )
    texts = []
    for path in paths:
        inputs = processor.feature_extractor(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
        ids = model(**inputs).logits[0].argmax(-1)
        if "input_features" in inputs:  # w2v-BERT's last frame may be padding
            ids = ids[: inputs["attention_mask"].sum()]
        texts.append(" ".join(processor.decode(ids).split()))
    return texts


def references(output):
    return [row["reference"] for row in sorted(output.table("eval_predictions.csv"), key=lambda row: row["file"])]


@pytest.mark.model
def test_a_model_without_a_vocabulary_learns_cyrillic_and_stock_agrees(asr, speech, capsys):
    output = asr(
        "--num_train_epochs=60",
        "--learning_rate=5e-3",
        "--no_freeze_feature_extractor",
        "--eval_strategy=steps",
        "--eval_steps=40",
        "--mask_time_prob=0",
    )
    assert "so this run trains" in capsys.readouterr().err
    assert output.json("vocab.json") == {"|": 0, "д": 1, "м": 2, "о": 3, "[UNK]": 4, "[PAD]": 5}  # noqa: RUF001
    assert output.results["eval_cer"] < 0.3 < output.logged("eval_cer")[0]

    rows = output.table("eval_predictions.csv")
    assert [float(row["wer"]) for row in rows] == sorted((float(row["wer"]) for row in rows), reverse=True)
    stock = stock_transcripts(output.path, [speech / "test" / row["file"] for row in rows])
    assert stock == [row["prediction"] for row in rows]
    assert output.results["eval_wer"] == jiwer.wer([row["reference"] for row in rows], stock)
    assert output.results["eval_cer"] == jiwer.cer([row["reference"] for row in rows], stock)


@pytest.mark.model
@pytest.mark.parametrize(("reduction", "shapes"), [("mean", []), ("sum", ["--max_shapes=1"])])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_stocks(asr, speech, tmp_path, family, reduction, shapes):
    folder = write_recognizer(tmp_path / "model", "дом", tiny_config(**FAMILIES[family]))
    flags = ["--do_train", "--max_steps=1", "--learning_rate=0", "--max_grad_norm=0", "--mask_time_prob=0", *shapes]
    flags += ["--max_train_samples=7", "--per_device_train_batch_size=4", "--gradient_accumulation_steps=2"]
    output = asr(
        *flags, "--model_name_or_path", folder, f"--ctc_loss_reduction={reduction}", "--no_freeze_feature_encoder"
    )
    # After one update, AdamW's first moment is a tenth of the gradient.
    moments = transformers.modeling_utils.load_state_dict(str(output.path / "checkpoint-1" / "optimizer.safetensors"))

    model = transformers.AutoModelForCTC.from_pretrained(output.path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [line.split(",") for line in (speech / "train" / "metadata.csv").read_text("utf-8").splitlines()[1:8]]
    labels = [tokenizer(text, return_tensors="pt")["input_ids"] for _, text in rows]
    loss = (
        sum(
            model(stock_inputs(speech / "train" / row[0]), labels=ids).loss
            for row, ids in zip(rows, labels, strict=True)
        )
        / 7
    )
    loss.backward()
    assert output.results["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    scale = max(weight.grad.abs().max() for weight in model.parameters())
    ours = {name: 10 * moments[f"{name}.exp_avg"] / scale for name, _ in model.named_parameters()}
    stock = {name: weight.grad / scale for name, weight in model.named_parameters()}
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])


def test_batches_shapes_and_the_cache_change_nothing(asr):
    flags = [
        "--do_train",
        "--do_eval",
        "--layerdrop=0.3",
        "--mask_time_prob=0.3",
        "--mask_feature_prob=0.2",
        "--max_train_samples=21",
    ]
    split = ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=4", "--per_device_eval_batch_size=1"]
    assert_same_run(asr(*flags, out="whole"), asr(*flags, *split, "--max_shapes=3", "--no_encoder_cache"))


@pytest.mark.parametrize("name", [*DROPOUTS, "final_dropout", "layerdrop", "mask_time_prob", "mask_feature_prob"])
def test_each_regulariser_is_off_until_its_flag_and_then_acts(asr, name):
    flags = ["--do_train", "--max_steps=2", "--mask_time_prob=0", "--save_strategy=no"]
    off, on = asr(*flags, out="off"), asr(*flags, f"--{name}=0.9")
    assert (off.json("config.json")[name], on.json("config.json")[name]) == (0, 0.9)
    assert off.results["train_loss"] != on.results["train_loss"]


def test_bf16_keeps_the_loss_in_fp32(asr, monkeypatch):
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)
    wide, narrow = (
        asr("--do_train", "--max_steps=1", f"--bf16={on}", out=str(on)).results["train_loss"] for on in (0, 1)
    )
    assert narrow == pytest.approx(wide, rel=2e-3)
    assert narrow not in (wide, torch.tensor(narrow).bfloat16().item())


@pytest.mark.model
@pytest.mark.parametrize(
    ("family", "forward"),
    [("hubert", "static Hubert"), ("w2v-bert", "stock"), ("wav2vec2-adapter", "stock"), thorough("sew", "stock")],
)
def test_other_families_train_and_agree_with_stock(asr, speech, tmp_path, capsys, family, forward):
    flags = ["--model_name_or_path", write_family(tmp_path / "model", family), "--ctc_zero_infinity"]
    output = asr("--do_train", "--do_eval", "--max_steps=2", "--learning_rate=1e-5", "--max_shapes=2", *flags)
    assert (output.run["kernels"]["forward"], output.run["fallbacks"]) == (forward, [])
    rows = output.table("eval_predictions.csv")
    paths, ours = [speech / "test" / row["file"] for row in rows], [row["prediction"] for row in rows]
    assert all(ours)
    assert (
        stock_transcripts(output.path, paths) == ours == [each["text"] for each in predict(capsys, output.path, *paths)]
    )


def test_a_fitted_pass_that_fails_its_check_falls_back_out_loud(asr, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gaudi_audio.models.fitting.norm_inside", lambda norm, hidden, inside: hidden)
    output = asr("--do_train", "--max_steps=2", "--model_name_or_path", write_family(tmp_path / "model", "sew"))
    assert [each["used"] for each in output.run["fallbacks"]] == ["the stock model as it is"]
    assert "mask_time_min_masks is lowered" in capsys.readouterr().err


def test_what_a_model_cannot_use_is_announced(classify, asr, tmp_path, capsys):
    model = write_family(tmp_path / "ast", "ast", max_length=30)
    transformers.ASTFeatureExtractor(max_length=30, num_mel_bins=32).save_pretrained(model)
    classify("--do_train", "--max_steps=1", "--model_name_or_path", model, "--mask_time_prob=0.1", "--layerdrop=0.1")
    notices = capsys.readouterr().err
    assert "turned off by its config: --mask_time_prob." in notices
    assert "hears only 0.3 s of a clip" in notices
    asr("--model_name_or_path", write_family(tmp_path / "hubert", "hubert"), "--add_adapter", out="asr", code=2)
    assert "Remove --add_adapter" in capsys.readouterr().err


def phoneme_tokenizer(folder, entries=("a", "t", "ʃ", "k", "tʃ", "aː", "kʰ")):  # noqa: RUF001
    folder.mkdir()
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *entries]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Wav2Vec2CTCTokenizer"}')
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.model
def test_entries_of_several_letters_train_as_one_id_each(asr, tmp_path, capsys):
    texts = ["tʃ a t", "t aː ʃ", "kʰ a t"]  # noqa: RUF001
    tokenizer = phoneme_tokenizer(tmp_path / "vocab")
    flags = [
        *manifest(tmp_path / "data", *((0.5, text) for text in texts)),
        "--tokenizer_name_or_path",
        tmp_path / "vocab",
    ]
    output = asr("--do_train", "--do_eval", "--max_steps=1", *flags, data=False)
    notices = capsys.readouterr().err
    assert "lacks" not in notices
    assert "such words are joined" in notices
    model = transformers.AutoModelForCTC.from_pretrained(output.path)
    labels = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    assert [each.tolist() for each in labels] == [[[9, 5, 4, 6]], [[6, 10, 7]], [[11, 5, 4, 6]]]
    losses = [model(stock_inputs(tmp_path / "data" / f"{row}.wav"), labels=ids).loss for row, ids in enumerate(labels)]
    assert output.results["eval_loss"] == pytest.approx(sum(losses).item() / 3, rel=1e-5)


def test_any_text_gets_the_stock_tokenizers_ids(tmp_path):
    entries = ["a", "b", "c", "ab", "abc", "ca", "[NOISE]", "e\u0303"]
    tokenizer = phoneme_tokenizer(tmp_path / "vocab", entries)
    vocabulary, lacking = Vocabulary(tokenizer), Counter()

    @given(st.lists(st.sampled_from([*entries, " "])).map(lambda parts: " ".join("".join(parts).split())))
    def agrees(text):
        assert vocabulary.encode(text, lacking) == tokenizer(text)["input_ids"]

    agrees()
    assert not lacking
    # Case and accents are matched first, and a letter that only a longer entry has is lacking on its own.
    assert vocabulary.encode("AB\u1ebd c\u0303b", lacking) == tokenizer("abe\u0303cb")["input_ids"]
    assert lacking == {"\u0303": 1}


def test_a_fine_tuned_vocabulary_stays_and_what_it_lacks_is_reported(asr, english, tmp_path, capsys):
    data = manifest(tmp_path / "data", (1, "Don't (stop) - naïve, 4 now!"), (1, "a+b-c"))
    output = asr(
        "--do_train", "--do_eval", *data, "--model_name_or_path", english, "--chars_to_ignore", "!-,", "-;", data=False
    )
    assert output.json("vocab.json") == json.loads((english / "vocab.json").read_text())
    assert references(output) == ["DON'T STOP NAVE NOW", "ABC"]
    # As a regular expression, "!-," would be a range that takes the apostrophe, the brackets and the plus.
    assert "lacks them: '(' x1, ')' x1, 'ï' x1, '4' x1, '+' x1." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("letters", "text", "expected"),
    [
        ("caf\u00e9", "CAFE\u0301", "caf\u00e9"),
        ("cafe\u0301", "caf\u00e9", "cafe\u0301"),
        ("aAbB", "Ab aB", "Ab aB"),
        (None, "你好 世界", "你好 世界"),
        (None, "مَرْحَبًا بك", "مَرْحَبًا بك"),
        (None, "ΟΔΟΣ E\u0301 é a|b", "οδος é é ab"),
    ],
)
def test_any_script_case_and_accent_form(asr, tiny_model, tmp_path, letters, text, expected):
    model = write_recognizer(tmp_path / "model", letters) if letters else tiny_model
    data = manifest(tmp_path / "data", (1, text))
    assert references(
        asr("--do_train", "--do_eval", "--max_steps=1", *data, "--model_name_or_path", model, data=False)
    ) == [expected]


@pytest.mark.parametrize(
    ("orthography", "text", "expected"),
    [
        ("librispeech", "well-known  Fact", "WELLKNOWN FACT"),
        ("timit", "Well-known fact.", "well known fact"),
        ("buckwalter", "sil >a-^|l sil Hh", ">a v|l Hh"),
    ],
)
def test_orthographies(asr, english, tmp_path, orthography, text, expected):
    data = manifest(tmp_path / "data", (1, text))
    output = asr(
        "--max_steps=1",
        "--evaluation_strategy=steps",
        *data,
        "--model_name_or_path",
        english,
        "--orthography",
        orthography.upper(),
        data=False,
    )
    assert references(output) == [expected]
    tokenizer = transformers.AutoTokenizer.from_pretrained(output.path)
    assert tokenizer.decode(tokenizer(expected)["input_ids"], group_tokens=False) == expected
    if orthography == "buckwalter":
        assert [output.json("vocab.json")[each] for each in "/'|^"] == [4, 5, 6, 56]


def test_the_wrong_vocabulary_stops_the_run_and_a_new_one_replaces_the_head(asr, tmp_path, capsys):
    model = write_recognizer(tmp_path / "model", "ABC")  # the same size as the one that will be built
    assert not asr("--do_train", "--model_name_or_path", model, code=2).path.exists()
    assert "lacks 100% of the letters" in capsys.readouterr().err
    output = asr("--do_train", "--max_steps=1", "--learning_rate=0", "--model_name_or_path", model, "--new_vocabulary")
    before = transformers.AutoModelForCTC.from_pretrained(model).state_dict()
    assert output.weights["lm_head.weight"].shape == before["lm_head.weight"].shape
    assert not torch.equal(output.weights["lm_head.weight"], before["lm_head.weight"])


HARD_ROWS = [
    (1, "fine"),
    (0.2, "abcdefghij" * 3),
    (300 / 16_000, "a"),
    (1, ""),
    (1, "?!"),
    (1, "None"),
    (0.1, "aaa"),
    (0.1, "abca"),
]


def test_rows_at_fault_are_named_together_before_anything_is_written(asr, english, tmp_path, capsys):
    data = manifest(tmp_path / "data", *HARD_ROWS)
    before = snapshot(tmp_path)
    asr("--do_train", *data, "--model_name_or_path", english, data=False, code=2)
    notices, _, message = capsys.readouterr().err.partition("error: ")
    assert "3 rows cannot be used" in message
    assert "(1.wav): its transcript is too long for the clip: it needs 30 frames, and has 9" in message
    assert "(2.wav): it lasts 18.8 ms" in message
    assert "(6.wav): its transcript is too long for the clip: it needs 5 frames, and has 4" in message
    assert "2 of the train transcripts are or become empty" in notices
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("flags", "skipped"), [(["--skip_bad_samples"], 3), (["--ctc_zero_infinity", "--min_duration_in_seconds=0.05"], 1)]
)
def test_hard_rows_never_give_a_nan(asr, english, tmp_path, flags, skipped):
    data = manifest(tmp_path / "data", *HARD_ROWS)
    output = asr(
        "--do_train",
        "--do_eval",
        "--logging_steps=1",
        *data,
        *flags,
        "--model_name_or_path",
        english,
        "--per_device_train_batch_size=1",
        data=False,
    )
    assert (output.results["eval_samples"], output.results["skipped_samples"]) == (8 - skipped, 2 * skipped)
    assert np.isfinite([*output.results.values(), *output.logged("loss")]).all()
    assert not output.logged("discarded_steps")
    assert {"", "NONE"} <= set(references(output))


def test_rows_outside_the_limits_are_listed_and_empty_references_score(asr, english, tmp_path, capsys):
    data = manifest(tmp_path / "data", (0.5, ""), (1, ""), (1.5, "long"))
    output = asr("--do_eval", *data, "--model_name_or_path", english, "--max_duration_in_seconds=1", data=False)
    assert "Leaving out 1 of 3 eval rows" in capsys.readouterr().err
    assert [row["reason"] for row in output.table("skipped.csv")] == ["it lasts 1.5 s, past --max_duration_in_seconds"]
    words = sum(len(row["prediction"].split()) for row in output.table("eval_predictions.csv"))
    assert output.results["eval_wer"] == words > 0


def test_another_metric_loads_through_evaluate(asr, tmp_path, capsys):
    (tmp_path / "letters").mkdir()
    (tmp_path / "letters" / "letters.py").write_text("""
import datasets
import evaluate

class Letters(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string"))
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"letters": sum(map(len, references)), "rows": len(predictions)}
""")
    output = asr("--do_train", "--do_eval", "--max_steps=1", "--eval_metrics", "wer", tmp_path / "letters")
    assert (output.results["eval_letters"], output.results["eval_letters_rows"]) == (
        len("".join(references(output))),
        9,
    )
    asr("--do_train", "--do_eval", "--eval_metrics", tmp_path / "gone", out="other", code=2)
    assert "Cannot use --eval_metrics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--do_eval", "has no vocabulary"),
        ("--do_train=False", "nothing to do"),
        ("--train_dir={sounds}/train", "has no metadata.csv"),
        ("--max_duration_in_seconds=0.01", "No train row is left"),
        ("--text_column_name=words", "--text_column_name"),
        ("--phoneme_language=en-us", "not supported"),
    ],
)
def test_mistakes(asr, sounds, capsys, flags, message):
    assert not asr(flags.format(sounds=sounds), code=2).path.exists()
    assert message in capsys.readouterr().err


def test_the_old_scripts_command_runs_on_a_named_data_set(asr, speech, tmp_path):
    shutil.copytree(speech / "train", tmp_path / "corpus" / "validation")
    old = """--train_split_name validation --validation_split_name validation --num_train_epochs 1 --warmup_steps 8
    --evaluation_strategy steps --orthography timit --preprocessing_num_workers 1 --group_by_length --save_steps 0
    --freeze_feature_extractor --eval_steps 2 --target_feature_extractor_sampling_rate --speech_file_column file_name"""
    output = asr("--dataset_name", tmp_path / "corpus", *old.split(), data=False)
    assert len(output.logged("eval_wer")) == 2
    assert not asr("--preprocessing_only", out="unused").path.exists()


@given(st.integers(400, 400_000), st.integers(16, 200))
def test_windows_keep_each_frame_once_and_have_context(samples, window_frames):
    conv = ConvStack.of(tiny_config())
    windows = list(plan_windows(0, samples, window_frames, conv))
    kept = [
        window.start // 320 + frame for window in windows for frame in range(conv.frames(window.samples))[window.kept]
    ]
    assert kept == list(range(conv.frames(samples)))
    assert {conv.frames(window.samples) for window in windows} == {min(window_frames, conv.frames(samples))}
    assert all(window.kept.start >= window_frames // 8 for window in windows[1:])
    assert windows[-1].start + windows[-1].samples == samples


def predict(capsys, model, *words):
    capsys.readouterr()
    assert main(["predict", "--device=cpu", "--model_name_or_path", str(model), *map(str, words)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_predict_gives_stocks_transcripts_in_order(english, speech, capsys):
    paths = sorted(speech.glob("test/*.wav"), reverse=True)
    expected = [
        {"file": str(path), "text": text} for path, text in zip(paths, stock_transcripts(english, paths), strict=True)
    ]
    assert predict(capsys, english, *paths, "--per_device_eval_batch_size=4") == expected


def test_a_long_recording_is_stitched_exactly_and_is_never_whole_in_memory(tmp_path, capsys):
    # Without attention, a group norm or normalised input, a frame depends on its neighbours alone.
    model = write_recognizer(tmp_path / "model", config=tiny_config(**FAMILIES["layer-norm"], num_hidden_layers=0))
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(model)
    noise = np.random.default_rng(0).normal(0, 0.2, 16_000 * 600)
    soundfile.write(tmp_path / "short.wav", noise[:130_001], 22_050)
    soundfile.write(tmp_path / "long.wav", noise, 16_000)
    whole, windowed = (
        predict(capsys, model, tmp_path / "short.wav", f"--max_length_seconds={each}") for each in (20, 1)
    )
    assert whole == windowed
    assert len(whole[0]["text"]) > 100

    tracemalloc.start()
    predict(capsys, model, tmp_path / "long.wav", "--max_length_seconds=4", "--per_device_eval_batch_size=2")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(noise) / 2


@pytest.mark.model
@pytest.mark.parametrize("saved_by", ["us", "transformers"])
def test_another_word_delimiter_survives_saving(asr, speech, saved_by):
    output = asr("--do_train", "--do_eval", "--max_steps=1", "--word_delimiter_token=_")
    tokenizer = transformers.AutoProcessor.from_pretrained(output.path).tokenizer
    assert tokenizer("д д")["input_ids"] == [1, 0, 1]
    if saved_by == "transformers":
        transformers.Wav2Vec2CTCTokenizer(
            output.path / "vocab.json", unk_token="[UNK]", pad_token="[PAD]", word_delimiter_token="_"
        ).save_pretrained(output.path)
    again = asr("--do_eval", "--model_name_or_path", output.path, out="again")
    assert again.table("eval_predictions.csv") == output.table("eval_predictions.csv")
    assert all(" " in text for text in references(again))

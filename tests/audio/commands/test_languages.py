"""MMS: `--target_language` in `asr` and `predict`."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gaudi_audio.cli import main
from tests.audio_families import family_extractor, family_model
from tests.support import assert_identical, stock_inputs, thorough, write_recognizer

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "|"]
LETTERS = {"eng": "abcdefghijklmnopqrstuvwxyz'", "rus": [*"дом", "да"], "ukr": "домії"}


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    """Laid out as facebook/mms-1b-all is. Its weights hold English, and Ukrainian has no file."""
    folder = tmp_path_factory.mktemp("mms")
    ids = {
        language: {token: index for index, token in enumerate([*SPECIAL, *each])} for language, each in LETTERS.items()
    }
    (folder / "vocab.json").write_text(json.dumps(ids))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", target_lang="eng").save_pretrained(folder)
    family_extractor("mms").save_pretrained(folder)
    model = family_model("mms", "asr")
    model.save_pretrained(folder)
    model.lm_head = torch.nn.Linear(32, len(ids["rus"]))
    russian = {name: 0.3 * torch.randn_like(each) for name, each in model._get_adapters().items()}
    save_file(russian, folder / "adapter.rus.safetensors")
    return folder


def stock_transcripts(folder, language, paths):
    model = transformers.Wav2Vec2ForCTC.from_pretrained(folder, target_lang=language, ignore_mismatched_sizes=True)
    model.load_adapter(language)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, target_lang=language)
    return [" ".join(tokenizer.decode(model(stock_inputs(path)).logits[0].argmax(-1)).split()) for path in paths]


def predict(model, *words, code=0):
    assert main(["predict", "--device=cpu", "--model_name_or_path", str(model), *map(str, words)]) == code


@pytest.mark.model
@pytest.mark.parametrize("language", ["rus", thorough("ukr"), "bul"])
def test_only_the_languages_weights_train_and_stock_loads_them_into_the_base(asr, mms, speech, tmp_path, language):
    output = asr("--do_train", "--do_eval", "--max_steps=2", "--model_name_or_path", mms, "--target_language", language)
    assert (output.run["kernels"]["forward"], output.run["fallbacks"]) == ("static Wav2Vec2", [])
    before, adapter = load_file(mms / "model.safetensors"), load_file(output.path / f"adapter.{language}.safetensors")
    changed = {name for name, each in output.weights.items() if not torch.equal(each, before[name])}
    assert changed == adapter.keys() == {name for name in before if "adapter_layer" in name or "lm_head" in name}
    # Two small steps from where it began.
    start = load_file(mms / "adapter.rus.safetensors") if language == "rus" else before
    kept = [name for name in adapter if language == "rus" or "lm_head" not in name]
    assert all(0 < (adapter[name] - start[name]).abs().max() < 3e-3 for name in kept)
    ids, known = output.json("vocab.json"), json.loads((mms / "vocab.json").read_text())
    assert ids == {language: {token: index for index, token in enumerate([*SPECIAL, *"дмо"])}} | known

    rows = output.table("eval_predictions.csv")
    paths, ours = [speech / "test" / row["file"] for row in rows], [row["prediction"] for row in rows]
    base = shutil.copytree(mms, tmp_path / "base")
    for name in (f"adapter.{language}.safetensors", "vocab.json"):
        shutil.copy(output.path / name, base)
    assert all(ours)
    assert stock_transcripts(output.path, language, paths) == stock_transcripts(base, language, paths) == ours


def test_predict_takes_the_languages_adapter(mms, speech, capsys):
    paths = sorted(speech.glob("test/*.wav"))[:3]
    texts = {}
    for flag in ("--target_language=rus", "--target_language=eng", "--per_device_eval_batch_size=2"):
        capsys.readouterr()
        predict(mms, flag, "--", *paths)
        texts[flag[-3:]] = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert texts["rus"] == stock_transcripts(mms, "rus", paths) != texts["eng"] == texts["e=2"]


def test_a_new_vocabulary_replaces_the_head_and_the_run_resumes(asr, mms, capsys):
    flags = ["--do_train", "--max_steps=4", "--save_steps=2", "--model_name_or_path", mms, "--new_vocabulary"]
    unbroken = asr(*flags, "--target_language=rus", out="unbroken")
    assert "Its adapter layers start from its own" in capsys.readouterr().err
    assert list(unbroken.json("vocab.json")["rus"]) != [*SPECIAL, *LETTERS["rus"]]
    flags += ["--resume_from_checkpoint", unbroken.path / "checkpoint-2"]
    assert_identical(asr(*flags, "--target_language=rus"), unbroken)
    asr(*flags, "--target_language=bul", out="other", code=2)
    assert "--target_language" in capsys.readouterr().err.partition("error: ")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--do_eval --target_language=ruz", "is not in the vocabulary of .*, which has rus, eng"),
        ("--do_eval --target_language=ukr", "has no adapter.ukr.safetensors"),
        ("--do_train --target_language=../rus", "Give a code"),
        ("--do_train --target_language=rus --no_freeze_feature_encoder", "Remove --no_freeze_feature_encoder"),
        ("--do_train --target_language=rus --model_name_or_path={plain}", "has none. Give one such as"),
    ],
)
def test_mistakes(asr, mms, tiny_model, capsys, flags, message):
    assert not asr("--model_name_or_path", mms, *flags.format(plain=tiny_model).split(), code=2).path.exists()
    assert re.search(message, capsys.readouterr().err)


def test_mistakes_in_predict(mms, speech, tmp_path, capsys):
    broken = shutil.copytree(mms, tmp_path / "broken")
    (broken / "adapter.rus.safetensors").write_bytes(b"half a download")
    plain = write_recognizer(tmp_path / "plain")
    for model, language, message in (
        (mms, "xyz", "is not in the vocabulary"),
        (mms, "ukr", "has no adapter.ukr.safetensors"),
        (broken, "rus", "Cannot load the rus adapter"),
        (plain, "rus", "needs a model with an adapter for each language"),
    ):
        predict(model, speech / "test" / "0.wav", "--target_language", language, code=2)
        assert message in capsys.readouterr().err

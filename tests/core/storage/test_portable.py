"""Our outputs in a real transformers 4.55.4 and PEFT 0.17.1, which the Makefile installs and names."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from tests import llamas, serving
from tests.launching import run_here
from tests.support import CLOSE, write_recognizer

pytestmark = pytest.mark.model

LM = "AutoModelForCausalLM"
ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 3.0]}
ROPES = {
    "llama": {},
    "llama linear": {"rope_type": "linear", "factor": 4.0},
    "llama dynamic": {"type": "dynamic", "factor": 4.0},
    "llama 3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32},
    "llama yarn": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128},
    "qwen2 yarn of the full length": {"rope_type": "yarn", "factor": 4.0},
    "mistral": {},
    "phi3 longrope": LONGROPE | {"partial_rotary_factor": 0.5},
    "gpt_neox": {"partial_rotary_factor": 0.5},
}
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 8,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    },
}


def make_model(name):
    if name == "gemma3":
        return llamas.make_llama(transformers.Gemma3TextConfig, **GEMMA)
    changes = {ORIGINAL: 32} if "phi3" in name else {}
    rope = {"rope_theta": 500.0} | ROPES[name]
    kind = transformers.CONFIG_MAPPING[name.split()[0]]
    return llamas.make_llama(kind, rope_parameters=rope, pad_token_id=llamas.EOS, **changes)


def make_tokenizer(name):
    if name.startswith("sentencepiece"):
        tokenizer = llamas.make_sentencepiece_tokenizer()
        options = {"add_prefix_space": "no prefix" not in name} if "prefix" in name else {}
        merges = [("▁", "r")]
        return type(tokenizer)(vocab=tokenizer.get_vocab(), merges=merges, add_bos_token="bos" in name, **options)
    if name == "wordpiece":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "dog", "cafe"]
        return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    tokenizer = llamas.make_tokenizer(adds_bos=True)
    if name.startswith("qwen2"):  # transformers 5 gives that model this class, whatever was saved
        return transformers.Qwen2Tokenizer(vocab=tokenizer.get_vocab(), merges=[], eos_token="</s>")
    if name == "named tokens":
        return type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, extra_special_tokens={"image_token": "<b>"}
        )
    if name == "prefix space":
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[X]", "<b>"]})
    return tokenizer


TOKENIZERS = ["sentencepiece", "sentencepiece, bos, prefix", "sentencepiece, no prefix", "wordpiece"]
TOKENIZERS += ["added tokens", "named tokens", "prefix space"]


def save_with_trainer(folder, model, processor):
    args = GaudiTrainingArguments(str(folder), device="cpu", report_to="none")
    GaudiTrainer(model, args=args, processing_class=processor).save_model()


def assert_alike(first, second):
    assert isinstance(first, dict), first
    assert first.keys() == second.keys()
    for key in first:
        if isinstance(first[key], torch.Tensor):
            torch.testing.assert_close(first[key], second[key], **CLOSE[torch.float32])
        elif isinstance(first[key], dict):
            assert_alike(first[key], second[key])
        else:
            assert first[key] == second[key], f"{key}: {first[key]} != {second[key]}"
    assert not first.get("strays")


def assert_served_alike(cases, tmp_path):
    """`cases` maps a name to a folder and its Auto class. One process reads all, since starting it is the cost."""
    if not os.path.isdir(older := os.environ.get("TRANSFORMERS_4", "")):  # noqa: PTH112 - "" is no folder here
        pytest.skip("needs transformers 4.55.4: run it through `make test`")
    words = [sys.executable, serving.__file__, json.dumps(cases, default=str), tmp_path / "seen.pt"]
    subprocess.run(words, env=os.environ | {"PYTHONPATH": older}, check=True)
    seen, failures = torch.load(tmp_path / "seen.pt"), []
    assert seen["version"] == "4.55.4"
    for name, case in cases.items():
        try:
            assert_alike(seen[name], serving.read(*case))
        except AssertionError as error:
            failures.append(f"{name}: {str(error).splitlines()[0][:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.slow
def test_transformers_4_reads_what_5_reads(tiny_model, tiny_vit, tiny_swin, sounds, speech, images, tmp_path):
    cases = {}
    for name in [*ROPES, "gemma3"]:
        save_with_trainer(tmp_path / name, make_model(name), make_tokenizer(name))
        cases[name] = tmp_path / name, LM
    for name in TOKENIZERS:
        save_with_trainer(tmp_path / name, llamas.make_llama(), make_tokenizer(name))
        cases[name] = tmp_path / name, None
    recognizer = write_recognizer(tmp_path / "recognizer", letters="ДОМ")
    stock = (each.from_pretrained(recognizer) for each in (transformers.AutoModelForCTC, transformers.AutoProcessor))
    save_with_trainer(tmp_path / "processor", *stock)
    cases["processor"] = tmp_path / "processor", "AutoModelForCTC"

    rows = llamas.write_rows(tmp_path / "rows.json", llamas.make_rows(8, seed=0))
    asr, pictures = ["--train_dir", speech / "test"], ["--train_dir", images / "test"]
    recipes = {
        "classify": ("gaudi-audio classify", tiny_model, ["--train_dir", sounds / "test"], "AudioClassification"),
        "asr": ("gaudi-audio asr", recognizer, asr, "CTC"),
        "new asr": ("gaudi-audio asr", tiny_model, [*asr, "--word_delimiter_token=/"], "CTC"),
        "vit": ("gaudi-vision classify", tiny_vit, pictures, "ImageClassification"),
        "swin": ("gaudi-vision classify", tiny_swin, pictures, "ImageClassification"),
        "lora": ("gaudi-llm lora", tmp_path / "llama 3", ["--train_file", rows], None),
    }
    for name, (command, model, flags, head) in recipes.items():
        flags = [*flags, "--do_train", "--max_steps=1", "--learning_rate=1e-2", "--device=cpu", "--report_to=none"]
        run_here([*command.split(), "--model_name_or_path", model, *flags], tmp_path / name)
        kind = f"AutoModelFor{head}" if head else "AutoPeftModelForCausalLM"
        cases |= {name: (tmp_path / name, kind), f"{name} checkpoint": (tmp_path / name / "checkpoint-1", kind)}
    run_here(["gaudi-llm", "merge", "--model_name_or_path", tmp_path / "lora", "--dtype=bfloat16"], tmp_path / "merged")
    assert_served_alike(cases | {"merged": (tmp_path / "merged", LM)}, tmp_path)


@pytest.mark.parametrize("name", [*ROPES, "gemma3", *TOKENIZERS])
def test_transformers_5_reads_what_it_would_have_written(name, tmp_path):
    model = llamas.make_llama() if name in TOKENIZERS else make_model(name)
    tokenizer = make_tokenizer(name)
    llamas.write_llama(tmp_path / "stock", model, tokenizer)
    save_with_trainer(tmp_path / "ours", model, tokenizer)
    assert_alike(serving.read(tmp_path / "ours", LM), serving.read(tmp_path / "stock", LM))


def test_a_yarn_factor_that_transformers_4_overrules_is_announced(tmp_path, capsys):
    model = llamas.make_llama(rope_parameters={"rope_type": "yarn", "factor": 3.0, ORIGINAL: 256})
    save_with_trainer(tmp_path, model, None)
    assert "set max_position_embeddings in config.json to 768" in capsys.readouterr().err

"""`lora`, `generate`, `merge` and `demo`, on the CPU."""

import http.server
import json
import math
import os
import re
import shutil
import subprocess
import sys
import threading

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from gaudi_llm.cli import main
from gaudi_llm.commands.generate import _Streamer
from gaudi_llm.models.attending import Rule
from tests.llamas import (
    EOS,
    alpaca_prompt,
    make_llama,
    make_rows,
    make_sentencepiece_tokenizer,
    make_tokenizer,
    stock_scores,
    write_llama,
    write_rows,
)
from tests.support import CLOSE, assert_same_run, snapshot

TRAIN = ["--do_train", "--do_eval", "--train_on_inputs=False", "--max_steps=8"]
EXACT = [*TRAIN, "--lora_dropout=0", "--learning_rate=1e-3"]
HELD_OUT = make_rows(9, seed=1)


def load_stock(base, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def assert_scores(output, model):
    expected = stock_scores(model, make_tokenizer(), HELD_OUT)
    assert {name: output.results[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def answers(capsys, model, *words):
    capsys.readouterr()
    assert main(["generate", f"--model_name_or_path={model}", "--device=cpu", "--json", *words]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.model
def test_stock_peft_loads_the_adapter_and_agrees(lora, tiny_llama):
    before = lora("--do_eval", "--train_on_inputs=False", out="before")
    assert_scores(before, load_stock(tiny_llama))
    output = lora(*TRAIN, "--save_strategy=no")
    assert_scores(output, peft.AutoPeftModelForCausalLM.from_pretrained(output.path))
    results = output.results
    assert results["eval_loss"] < before.results["eval_loss"] - 0.1
    assert results["perplexity"] == pytest.approx(math.exp(results["eval_loss"]))
    assert results["train_tokens_per_second"] > 0 < results["eval_tokens_per_second"]
    assert (results["train_padding_fraction"], output.checkpoints, output.run["fallbacks"]) == (0, [8], [])
    assert {name.split(".")[-3] for name in output.weights} == {"q_proj", "v_proj"}
    assert "library_name: peft" in (output.path / "README.md").read_text()
    again = lora("--do_eval", "--train_on_inputs=False", "--model_name_or_path", output.path, out="again")
    assert again.results["eval_loss"] == pytest.approx(results["eval_loss"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--per_device_train_batch_size=2", "--gradient_accumulation_steps=4", "--per_device_eval_batch_size=1"],
        ["--max_seq_length=100"],
        ["--max_shapes=2", "--attn_implementation=eager"],
        ["--no_share_prefixes", "--gradient_checkpointing"],
    ],
)
def test_the_result_does_not_depend_on(lora, flags):
    assert_same_run(lora(*EXACT, *flags, out="other"), lora(*EXACT))


@pytest.mark.model
@pytest.mark.parametrize("flags", [[], ["--fp8"]])
def test_a_resumed_run_is_bit_identical_and_a_changed_adapter_is_refused(lora, tmp_path, flags, capsys):
    flags = [*TRAIN, *flags, "--save_steps=3", "--lora_dropout=0.2", "--lora_target_modules", "all-linear"]
    whole = lora(*flags)
    shutil.copytree(whole.path / "checkpoint-3", tmp_path / "resumed" / "checkpoint-3")
    lora(*flags, "--lora_alpha=32", out="resumed", code=2)
    assert "--lora_alpha has changed from 16 to 32" in capsys.readouterr().err
    resumed = lora(*flags, out="resumed")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert resumed.results["train_loss"] == whole.results["train_loss"]


def test_training_goes_on_from_stock_pefts_adapter(lora, tiny_llama, tmp_path, capsys):
    config = peft.LoraConfig(r=3, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(load_stock(tiny_llama), config).save_pretrained(tmp_path / "theirs")
    output = lora(*TRAIN, "--model_name_or_path", tmp_path / "theirs", "--learning_rate=1e-6", "--lora_rank=5")
    assert "no effect: --lora_rank" in capsys.readouterr().err
    start = load_file(tmp_path / "theirs" / "adapter_model.safetensors")
    assert all(0 < (output.weights[name] - weight).abs().max() < 1e-4 for name, weight in start.items())


def test_a_prompt_that_fills_the_window_is_listed_and_gives_no_nan(lora, tmp_path, capsys):
    rows = [
        {"prompt": " cat" * prompt, "completion": " dog" * answer}
        for prompt, answer in [(9, 2), (8, 1), (7, 4), (2, 2)]
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    output = lora(
        *TRAIN, "--train_file", file, "--validation_file", file, "--max_seq_length=8", "--per_device_train_batch_size=1"
    )
    assert "1 train rows are cut to --max_seq_length 8" in capsys.readouterr().err
    assert [row["row"][-6:] for row in output.table("skipped.csv")] == ["line 1", "line 2"] * 2
    assert (output.results["train_samples"], output.results["skipped_samples"]) == (2, 4)
    assert all(map(math.isfinite, output.results.values()))


@pytest.mark.model
def test_fp8_is_announced_and_stays_close(lora, capsys):
    wide, narrow = lora(*EXACT), lora(*EXACT, "--fp8", out="fp8")
    assert "Each product widens them to fp32" in capsys.readouterr().err
    assert 0 < abs(narrow.results["eval_loss"] / wide.results["eval_loss"] - 1) < 0.02
    assert {weight.dtype for weight in narrow.weights.values()} == {torch.float32}


@pytest.mark.model
@pytest.mark.parametrize("targets", [["all-linear"], ["lm_head", "q_proj"], ["embed_tokens"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_merged_and_unmerged_models_agree(lora, tiny_llama, tmp_path, targets, capsys):
    output, merged = lora(*TRAIN, "--lora_target_modules", *targets), tmp_path / "merged"
    words = ["merge", f"--model_name_or_path={output.path}", f"--output_dir={merged}"]
    assert main(words) == 0
    ids = torch.arange(40)[None]
    logits = [model(ids).logits for model in (load_stock(merged), load_stock(tiny_llama, output.path))]
    torch.testing.assert_close(*logits, rtol=CLOSE[torch.float32]["rtol"], atol=1e-4)  # they reach 10
    assert_scores(output, load_stock(merged))
    prompt = ["Say red", "--max_new_tokens=9"]
    assert answers(capsys, merged, *prompt) == answers(capsys, output.path, *prompt)
    files = snapshot(merged)
    assert main(words) == 2
    lora(*TRAIN, "--overwrite_output_dir", out="merged", code=2)
    assert snapshot(merged) == files


@pytest.mark.model
@pytest.mark.parametrize("kind", ["LlamaConfig", "BloomConfig"])
def test_training_and_greedy_answers_are_stocks_also_on_padded_rows(lora, tmp_path, kind, capsys):
    base = write_llama(tmp_path / "base", make_llama(getattr(transformers, kind)))
    flags = ["--model_name_or_path", base, "--tokenizer_name", write_llama(tmp_path / "tokenizer")]
    output = lora(*TRAIN, *flags, "--max_steps=40", "--gradient_checkpointing", "--lora_target_modules=all-linear")
    assert output.run["kernels"]["forward"] == ("stock" if kind == "BloomConfig" else "packed")
    model, tokenizer = load_stock(base, output.path), make_tokenizer()
    assert_scores(output, model)
    prompts, expected = ["Say" + " red dog" * 70, "Say blue", "Say cat sings"], []
    for prompt in prompts:
        inputs = tokenizer(alpaca_prompt({"instruction": prompt, "input": "cat"}), return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        expected.append({"prompt": prompt, "text": text, "finished": EOS in ids})
    assert any(each["finished"] for each in expected)
    assert answers(capsys, output.path, *prompts, "--input=cat", "--max_new_tokens=12") == expected
    main(["generate", f"--model_name_or_path={output.path}", "--device=cpu", *prompts, "--input=cat", "--max_new=12"])
    assert capsys.readouterr().out == "".join(each["text"] + "\n" for each in expected)


def test_sampling_follows_its_seed(tiny_llama, capsys):
    def text(*flags):
        return answers(capsys, tiny_llama, "red", "--max_new_tokens=10", *flags)[0]["text"]

    assert text("--temperature=1") == text("--temperature=1") != text("--temperature=1", "--seed=1")
    assert text("--temperature=1", "--top_p=0") == text() != text("--temperature=1")


def test_a_wrong_packed_forward_falls_back(lora, monkeypatch):
    right = lora(*EXACT)
    monkeypatch.setattr(Rule, "mix", lambda *arguments, mix=Rule.mix: 1.1 * mix(*arguments))
    fallen = lora(*EXACT, out="fallen")
    assert [each["wanted"] for each in fallen.run["fallbacks"]] == ["a packed forward pass"]
    assert_same_run(fallen, right)


MISTAKES = {
    "--model_name_or_path=no/such-model": "Cannot load the config of no/such-model",
    "--train_file=columns.json": "has the columns 'ask', 'say', which make no known form",
    "--train_file=broken.jsonl": "broken.jsonl, line 2: not valid JSON",
    "--lora_target_modules=q_proj,v_porj": "'v_porj', which is no layer of this model. Did you mean v_proj?",
    "--output_column_name=answer": "has no column 'answer'",
    "--peft_type=prefix_tuning": "--peft_type prefix_tuning is not supported: it lengthens each row",
    "--model_name_or_path=bare": "tokenizer",
    "--model_name_or_path=small": "and the model has 100 tokens",
    "--model_name_or_path=short": "Give --max_seq_length 32",
    "--model_name_or_path=orphan": "--base_model says where it is now",
    "--model_name_or_path=short --chat_prompt": "Chat needs a chat template",
}


@pytest.mark.parametrize("flags", MISTAKES)
def test_a_mistake_ends_with_its_cause_and_writes_nothing(lora, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "columns.json", [{"ask": "a", "say": "b"}])
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b}\n{"text": "c"}\n')
    make_llama().save_pretrained("bare")
    write_llama("small", make_llama(vocab_size=100))
    write_llama("short", make_llama(max_position_embeddings=32), make_tokenizer(chat_template=None))
    peft.LoraConfig(base_model_name_or_path="moved").save_pretrained("orphan")
    output = lora(*TRAIN, *flags.split(), code=2)
    assert MISTAKES[flags] in capsys.readouterr().err
    assert not output.path.exists()


@pytest.mark.slow
def test_a_gated_model_is_named_as_such(instructions, tmp_path):
    class Gated(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Gated) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        words = ["lora", "--do_train", "--model_name_or_path=a/b", "--train_file", instructions / "train.json"]
        environment = os.environ | variables | {"HF_HOME": str(tmp_path), "no_proxy": "*"}
        command = [sys.executable, "-m", "gaudi_llm", *words, "--token=hf_secret"]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 2
    assert "You are trying to access a gated repo" in result.stderr
    assert "Traceback" not in result.stderr
    assert "hf_secret" not in result.stderr


@pytest.mark.thorough
def test_the_demo_learns_and_answers(tmp_path, capsys):
    assert main(["demo", "--device=cpu", f"--output_dir={tmp_path}"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    rows = json.loads((tmp_path / "numbers.json").read_text())
    assert [(line["text"], line["finished"]) for line in lines] == [(row["output"], True) for row in rows[:3]]


def test_an_answer_after_a_character_spelt_in_bytes_is_whole():
    tokenizer = make_sentencepiece_tokenizer()
    streamer = _Streamer(tokenizer, tokenizer("a 日本語").input_ids, prints=False)
    for token in tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "です".encode()]):
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert streamer.text == "です"


def test_a_merged_model_stops_at_its_adapters_eos(lora, tmp_path):
    base = write_llama(tmp_path / "base", make_llama(eos_token_id=7))
    adapter = lora("--do_train", "--max_steps=1", "--model_name_or_path", base).path
    assert main(["merge", f"--model_name_or_path={adapter}", f"--output_dir={tmp_path / 'merged'}"]) == 0
    assert load_stock(tmp_path / "merged").generation_config.eos_token_id == [EOS, 7]


def write_stock_adapter(base, folder, vocabulary=None, safe=True, **options):
    model = load_stock(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=bool(vocabulary))
    return folder


@pytest.mark.parametrize(
    "options", [{"safe": False, "init_lora_weights": False}, {"init_lora_weights": "orthogonal"}, {"use_dora": True}]
)
def test_other_kinds_of_stock_adapter_score_as_in_stock(lora, tiny_llama, tmp_path, options):
    adapter = write_stock_adapter(tiny_llama, tmp_path / "adapter", **options)
    assert_scores(lora(*TRAIN, "--do_train=False", "--model_name_or_path", adapter), load_stock(tiny_llama, adapter))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "DoRA adapter"),
        ({"vocabulary": 410}, "vocabulary of 410 tokens, and its base model has 400"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(lora, tiny_llama, tmp_path, options, message, capsys):
    lora("--do_eval", "--fp8", "--model_name", write_stock_adapter(tiny_llama, tmp_path / "adapter", **options), code=2)
    assert message in capsys.readouterr().err


def test_another_form_than_the_adapters_and_trained_rows_are_announced(lora, tmp_path, capsys):
    adapter = lora("--do_train", "--max_steps=1").path
    file = write_rows(tmp_path / "a.json", [{"text": "red dog"}] * 4)
    flags = ["--model_name_or_path", adapter, "--train_file", file, "--validation_split_percentage=50"]
    lora("--do_eval", *flags, data=False, out="scored")
    messages = capsys.readouterr().err
    assert "was trained on the alpaca form, and these rows have the text form" in messages
    assert "held out no rows" in messages
    assert "--chat_prompt" not in messages


@pytest.mark.parametrize("columns", [("instruction", "output"), ("prompt", "completion")])
def test_rows_that_would_lose_a_models_chat_template_are_told_how_to_keep_it(lora, tmp_path, capsys, columns):
    adapter = lora("--do_train", "--max_steps=1", "--chat_prompt").path
    (tmp_path / "rows.csv").write_text(f"{','.join(columns)}\nSay yes,yes\n")
    flags = ["--do_eval", "--model_name_or_path", adapter, "--validation_file", tmp_path / "rows.csv"]
    lora(*flags, out="plain")
    (advice,) = re.findall(r"To keep the chat template, add (.*)\.", capsys.readouterr().err)
    lora(*flags, *advice.split(), out="advised")
    assert "was trained on the" not in capsys.readouterr().err


def test_linear_rope_stretches_the_positions(lora, tmp_path):
    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}
    base = write_llama(tmp_path / "base", make_llama(max_position_embeddings=32, rope_parameters=rope))
    assert_scores(lora(*TRAIN, "--do_train=False", "--model_name_or_path", base), load_stock(base))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytorch_model.bin", "version 1"),
        ("tokenizer.json", "{}"),
        ("config.json", '{"model_type": "llama", "hidden_size": "a"}'),
    ],
)
def test_a_damaged_model_file_is_named(lora, tmp_path, name, content, capsys):
    base = write_llama(tmp_path / "base")
    (base / "model.safetensors").unlink()
    (base / name).write_text(content)
    lora(*TRAIN, "--model_name_or_path", base, code=2)
    assert f"Cannot load the {name.split('.')[0].replace('pytorch_model', 'weights')} of" in capsys.readouterr().err

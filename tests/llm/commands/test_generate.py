"""`generate` on many prompts, and beside the base model."""

import io
import json
import shutil

import peft
import pytest
import torch

from gaudi_llm.cli import main
from gaudi_llm.models.decoding import StaticDecoder
from gaudi_llm.models.loading import Source
from tests.adapting import load_stock
from tests.llamas import EOS, alpaca_prompt, make_llama, make_rows, make_tokenizer, write_llama, write_rows
from tests.support import thorough

MOST = 6


@pytest.fixture
def generate(tiny_llama, capsys):
    def run(*words, model=tiny_llama, code=0, as_json=True):
        capsys.readouterr()
        start = ["generate", f"--model_name_or_path={model}", "--device=cpu", f"--max_new_tokens={MOST}"]
        assert main([*start, f"--json={as_json}", *map(str, words)]) == code
        out, run.said = capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()] if as_json else out

    return run


def stock_text(model, text):
    tokenizer = make_tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    answer = model.generate(input_ids=ids, max_new_tokens=MOST, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True)


def calls(monkeypatch, owner, name):
    made, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: made.append(name) or method(*arguments))
    return made


def test_batched_answers_are_the_single_ones_and_take_fewer_passes(generate, tmp_path, monkeypatch):
    # With many stops, answers end at different times, and lanes change hands.
    model = write_llama(tmp_path / "model", make_llama(eos_token_id=[EOS, *range(2, 400, 9)]))
    prompts = [" dog" * 140, *(row["instruction"] for row in make_rows(10, seed=2))]
    (file := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-16")
    flags, passes = ["--prompt_form=text", "--max_new_tokens=12"], calls(monkeypatch, StaticDecoder, "advance")
    single, single_passes = generate(*flags, *prompts, model=model), len(passes)
    assert {each["finished"] for each in single} == {True, False}
    assert generate(*flags, "--prompt_file", file, "--batch_size=4", model=model) == single
    assert len(passes) - single_passes < single_passes / 2


CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
ASKED = "[user]\na</s>\n[assistant]\n"
ALPACA = {"instruction": "a", "input": "b", "output": "c"}
ROWS = {
    "alpaca": (ALPACA, "alpaca", alpaca_prompt(ALPACA), "c"),
    "alpaca for a chat model": (ALPACA, "messages", "[user]\na\n\nb</s>\n[assistant]\n", "c"),
    "completion": ({"prompt": "a ", "completion": "c"}, "completion", "a ", "c"),
    "chat": (
        {"messages": CHAT, "system": "s"},
        "alpaca",
        f"[system]\ns</s>\n{ASKED}b</s>\n{ASKED.replace('a<', 'c<')}",
        "d",
    ),
    "open chat": ({"conversations": [{"from": "human", "value": "a"}]}, "messages", ASKED, None),
    "pair": ({"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:]}, "messages", ASKED, "b"),
}


def test_the_rows_of_training_files_are_asked_as_they_were_trained(generate, tmp_path, monkeypatch):
    asked, begin = [], StaticDecoder.begin
    monkeypatch.setattr(StaticDecoder, "begin", lambda *call: asked.append(list(call[2])) or begin(*call))
    for name, (row, form, text, reference) in ROWS.items():
        (line,) = generate("--prompt_file", write_rows(tmp_path / "rows.jsonl", [row]), "--prompt_form", form)
        assert (make_tokenizer().decode(asked.pop()), line.get("reference")) == (text, reference), name


@pytest.mark.parametrize("piped", [b"red\n\nblue", b'\xef\xbb\xbf{"prompt": "red"}\r\n{"prompt": "blue"}\r\n'])
def test_standard_input_holds_lines_or_json(generate, tiny_llama, monkeypatch, piped):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    found = [(each["prompt"], each["text"]) for each in generate("--prompt_form=text")]
    assert found == [(each, stock_text(load_stock(tiny_llama), each)) for each in ("red", "blue")]


def test_rows_that_do_not_take_the_input_flag_are_named(generate, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"instruction": "a"}, ALPACA])
    generate("--prompt_file", file, "--prompt_form=alpaca", "--input=c")
    assert f"have their own: {file}, line 2.\n" in generate.said


def test_faulty_rows_are_named_together_or_left_out(generate, tmp_path):
    rows = [{"prompt": " cat" * 600}, {"prompt": "red"}, {"prompt": None}, {"prompt": "a", "input": "b"}]
    words = ["--prompt_form=text", "--prompt_file", write_rows(tmp_path / "rows.jsonl", rows)]
    for flags, code, prompts in ([], 2, []), (["--skip_bad_samples"], 0, ["red"]):
        assert [each["prompt"] for each in generate(*words, *flags, code=code)] == prompts
        for fault in "line 1: it has 600 tokens", "line 3: it has no prompt", "line 4: its input has no place":
            assert fault in generate.said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompt_file=gone.txt"], "gone.txt does not exist"),
        (["--prompt_file=" + "a" * 300], "a does not exist"),
        (["gone.jsonl"], "'gone.jsonl' looks like the name of a file"),
        (["red", "my prompts.txt"], "'my prompts.txt' is the name of a file"),
        (["--prompt_file=my prompts.txt"], "my prompts.txt holds no prompt"),
        (["--prompt_file=my prompts.txt", "red"], "Keep one"),
        (["--prompt_file=other.csv"], "Name the right one with --instruction_column_name"),
        ([], "Standard input holds no prompt"),
    ],
)
def test_a_mistake_in_the_prompts_shows_before_the_model_is_looked_for(generate, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    (tmp_path / "my prompts.txt").write_text("\n")
    (tmp_path / "other.csv").write_text("ask\nred\n")
    generate(*words, model="no/such-model", code=2)
    assert message in generate.said


def test_other_names_of_files_are_answered_with_a_note(generate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts").touch()
    assert len(generate("prompts", "gone.md", "What is in notes.txt", "a" * 300)) == 4
    assert generate.said.count("no file of that name is read") == 2


def write_adapter(base, folder, config, embeddings=False):
    model = peft.get_peft_model(load_stock(base), config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad or (embeddings and "embed_tokens" in name):
                weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "embeddings", "loads"),
    [
        (peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]), False, 1),
        (peft.LoraConfig(), True, 2),
        thorough(peft.LoraConfig(layer_replication=[[0, 2], [1, 2]]), False, 2),
        thorough(peft.LoraConfig(use_dora=True), False, 1),
        thorough(peft.LoraConfig(target_modules=["embed_tokens", "lm_head"]), False, 1),
        thorough(peft.AdaLoraConfig(total_step=9), False, 1),
        thorough(peft.IA3Config(), False, 1),
        thorough(peft.VeraConfig(), False, 1),
        thorough(peft.LNTuningConfig(), False, 1),
    ],
)
def test_the_base_models_answer_is_its_own(generate, tiny_llama, tmp_path, monkeypatch, config, embeddings, loads):
    adapter = write_adapter(tiny_llama, tmp_path / "adapter", config, embeddings)
    loaded, prompts = calls(monkeypatch, Source, "load_frozen"), ["red", "a cat sings"]
    found = generate(*prompts, "--compare_base", "--prompt_form=text", "--batch_size=2", model=adapter)
    assert (len(loaded), "loaded again" in generate.said) == (loads, loads == 2)
    for key, model in {"text": load_stock(tiny_llama, adapter), "base_text": load_stock(tiny_llama)}.items():
        assert [each[key] for each in found] == [stock_text(model, each) for each in prompts]
    assert all(each["text"] != each["base_text"] for each in found)


def test_a_whole_models_base_is_in_its_run_json(generate, sft, tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    tuned = sft("--do_train", "--max_steps=2", "--learning_rate=0.05", "--model_name_or_path", base).path
    texts = [stock_text(load_stock(each), alpaca_prompt({"instruction": "red"})) for each in (base, tuned)]
    assert texts[0] != texts[1]
    (line,) = generate("red", "--compare_base", model=tuned / "checkpoint-2")
    assert [line["base_text"], line["text"]] == texts

    moved = base.rename(tmp_path / "moved")
    generate("red", "--compare_base", model=tuned, code=2)
    assert "--base_model says where it is now" in generate.said
    shown = generate("red", "--compare_base", "--base_model", moved, model=tuned, as_json=False)
    assert shown.split() == f"Prompt: red Base: {texts[0]} Tuned: {texts[1]}".split()
    generate("red", "--compare_base", model=moved, code=2)
    assert "has no run.json of its training" in generate.said
    other = write_llama(tmp_path / "other", make_llama(vocab_size=410))
    generate("red", "--compare_base", "--base_model", other, model=tuned, code=2)
    assert "is not its base model" in generate.said

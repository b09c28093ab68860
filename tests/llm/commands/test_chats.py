"""Chat templates and added tokens, through whole commands."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from gaudi_llm.cli import main
from tests.llamas import CHAT_TEMPLATE, EOS, VOCABULARY, make_llama, make_tokenizer, write_llama, write_rows
from tests.support import assert_identical

pytestmark = pytest.mark.model

CHAT = {"messages": [{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}]}


@pytest.fixture
def train(lora, tmp_path):
    file = write_rows(tmp_path / "chats.jsonl", [CHAT] * 2)
    start = ["--do_train", "--max_steps=1", "--train_on_inputs=False", "--train_file", file]
    return lambda *flags, **options: lora(*start, *flags, data=False, **options)


def write_base(folder, untrained=False):
    """Its template ends a turn with a token that is no EOS."""
    tokenizer = make_tokenizer(chat_template=CHAT_TEMPLATE.replace("</s>", "<end>"))
    tokenizer.add_tokens(["<end>", "<spare>"], special_tokens=True)
    model, (end, spare) = make_llama(vocab_size=VOCABULARY + 2), tokenizer.convert_tokens_to_ids(["<end>", "<spare>"])
    if untrained:
        model.lm_head.weight.data[end] = model.lm_head.weight.data[spare]
    return write_llama(folder, model, tokenizer), end


def test_the_template_comes_from_a_file_or_another_model_and_is_saved(train, tmp_path, capsys):
    source = CHAT_TEMPLATE.replace("[", "(").replace("]", ")")
    (tmp_path / "round.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "round.json").write_text(json.dumps({"chat_template": source}))
    other = write_llama(tmp_path / "other", tokenizer=make_tokenizer(chat_template=source))
    for name, given in {"file": tmp_path / "round.jinja", "json": tmp_path / "round.json", "model": other}.items():
        output = train("--chat_template", given, out=name)
        assert "(user)\nred</s>\n(assistant)\n«cat</s>»" in capsys.readouterr().err
        saved = transformers.AutoTokenizer.from_pretrained(output.path)
        assert saved.apply_chat_template(CHAT["messages"][:1], tokenize=False) == "(user)\nred</s>\n"
    none = write_llama(tmp_path / "none", tokenizer=make_tokenizer(chat_template=None))
    for given, cause in ((none, "has no chat template"), (tmp_path / "missing.jinja", "missing.jinja")):
        train("--chat_template", given, code=2)
        assert cause in capsys.readouterr().err


def test_a_dated_template_resumes_at_another_time(train, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%H:%M:%S.%f') }}" + CHAT_TEMPLATE)
    flags = ["--chat_template", tmp_path / "dated.jinja", "--max_steps=4", "--save_steps=2"]
    whole = train(*flags)
    shutil.copytree(whole.path / "checkpoint-2", tmp_path / "resumed" / "checkpoint-2")
    assert_identical(train(*flags, out="resumed"), whole)


def test_answers_stop_at_the_templates_end_of_turn(train, tmp_path, capsys):
    base, end = write_base(tmp_path / "base")
    adapter = train("--model_name_or_path", base, "--max_steps=40", "--lora_target_modules", "lm_head", "v_proj").path
    assert "«cat<end>»\n" in capsys.readouterr().err
    assert main(["generate", f"--model_name_or_path={adapter}", "--device=cpu", "--json", "red"]) == 0
    assert json.loads(capsys.readouterr().out) == {"prompt": "red", "text": "cat", "finished": True}
    assert main(["merge", f"--model_name_or_path={adapter}", f"--output_dir={tmp_path / 'merged'}"]) == 0
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [EOS, end]


@pytest.mark.parametrize(
    ("untrained", "target", "warns"), [(True, "v_proj", True), (True, "lm_head", False), (False, "v_proj", False)]
)
def test_a_token_that_a_frozen_head_cannot_learn_is_named(train, tmp_path, untrained, target, warns, capsys):
    train("--model_name_or_path", write_base(tmp_path / "base", untrained)[0], "--lora_target_modules", target)
    assert ("cannot learn to write <end>" in capsys.readouterr().err) == warns


def test_an_adapter_keeps_the_embeddings_that_it_came_with(train, tiny_llama, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    for layer in (theirs.get_input_embeddings(), theirs.lm_head):
        layer.weight.data *= 2
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(task_type="CAUSAL_LM"))
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    output = train("--model_name_or_path", tmp_path / "theirs", "--learning_rate=0")
    ids = torch.arange(9)[None]
    for folder in (output.path, output.path / "checkpoint-1"):
        ours = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), folder)
        torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)

"""A long row gives the tokens of the whole row's cut, without being tokenised whole."""

import numpy as np
import pytest

from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.preparation import prepare, read_rows
from gaudi_llm.trl_arguments import DpoArguments, SftArguments
from tests.llamas import CHAT_TEMPLATE, WORDS, make_sentencepiece_tokenizer, make_tokenizer, write_rows
from tests.support import thorough

pytestmark = pytest.mark.model

TOKENIZERS = {"bytes": lambda: make_tokenizer(adds_bos=True), "pieces": make_sentencepiece_tokenizer}


def prose(size, seed=0):
    parts = [*(f" {word}" for word in WORDS), "\n\n", "   ", "</s>", " です", "🙂", " 1234567", "a" * 40, " r"]
    return "".join(np.random.default_rng(seed).choice(parts, size // 3))[:size].strip() + "."


def chat(*texts, **last):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    turns[1] |= last
    return {"messages": turns}


def jobs(size):
    long, other = prose(size), prose(size, 1)
    alpaca = [("a", "b"), (long, "b"), ("a", long), (long, other), (long, "")]
    chats = [chat("a", "b"), chat(long, "b"), chat("a", long, "c", "d"), chat("a", long, "c", "d", weight=0)]
    pairs = [
        ("a", "b", "c"),
        (long, "b", "c"),
        ("a", long, other),
        (long, other + "b", other + "c"),
        (long, "b", other),
    ]
    pairs = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in pairs]
    texts = [{"text": each} for each in ("a", long, "r" * size, "で" * size, " " * size + "a")]
    answers_only = {"train_on_inputs": False}
    return {
        "text": (LoraArguments, texts, {}),
        "alpaca": (LoraArguments, [{"instruction": a, "output": b} for a, b in alpaca], answers_only),
        "completion": (SftArguments, [{"prompt": a, "completion": b} for a, b in alpaca], answers_only),
        "all of a completion": (LoraArguments, [{"prompt": a, "completion": b} for a, b in alpaca], {}),
        "chat": (SftArguments, chats, answers_only),
        "all of a chat": (LoraArguments, chats, {}),
        "joined": (LoraArguments, texts, {"dataset_concatenation": True}),
        "packed": (SftArguments, texts, {"packing": True}),
        "pairs": (DpoArguments, pairs, {}),
        "prompt's end": (DpoArguments, pairs, {"max_prompt_length": 20}),
        "chat's end": (DpoArguments, pairs, {"max_prompt_length": 20, "chat_prompt": True}),
    }


def outcome(tokenizer, job, folder, capsys):
    kind, rows, flags = job
    write_rows(file := folder / "rows.json", rows)
    args = kind(model_name_or_path="a", do_train=True, train_file=str(file), max_seq_length=200, **flags)
    tokenizer.chat_template = CHAT_TEMPLATE
    splits, skipped = prepare(read_rows(args), Encoder(tokenizer, None, args.train_on_inputs), args)
    return [(each.ids.tolist(), each.scored.tolist()) for each in splits["train"]], skipped, capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bytes", thorough("pieces")])
@pytest.mark.parametrize("name", jobs(3))
def test_examples_and_messages_are_those_of_whole_rows(tmp_path, capsys, monkeypatch, name, kind):
    tokenizer, job = TOKENIZERS[kind](), jobs(12_000)[name]
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "abridge", lambda _, sides, *__: sides)
        whole = outcome(tokenizer, job, tmp_path, capsys)
    monkeypatch.setattr("gaudi_llm.data.long_texts._CHARACTERS_PER_CALL", 2500)
    monkeypatch.setattr("gaudi_llm.data.long_texts._LONGEST_WORD", 100)
    assert outcome(tokenizer, job, tmp_path, capsys) == whole


@pytest.mark.parametrize("name", ["text", "chat", "prompt's end", thorough("alpaca"), thorough("packed")])
def test_the_tokenizer_sees_little_of_a_long_row(tmp_path, capsys, monkeypatch, name):
    tokenizer, sizes = make_tokenizer(), []
    call = type(tokenizer).__call__

    def counting(self, texts, **options):
        sizes.append(len("".join(texts)))
        return call(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    kind, rows, flags = jobs(600_000)[name]
    outcome(tokenizer, (kind, rows[:3], flags), tmp_path, capsys)
    # Packing uses every token, so only the size of one call is bounded.
    assert max(sizes) < 300_000 if name == "packed" else sum(sizes) < 60_000

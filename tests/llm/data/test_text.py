"""From files to tokens: what the model sees, and what is scored."""

from types import SimpleNamespace

import pytest

from gaudi_core import UserError
from gaudi_core.data.splits import stream_split
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.preparation import read_rows
from gaudi_llm.data.reading import TextReader
from tests.llamas import (
    ALPACA,
    BOS,
    EOS,
    alpaca_prompt,
    make_rows,
    make_sentencepiece_tokenizer,
    make_tokenizer,
    write_rows,
)
from tests.texts import prepared, shown, write

pytestmark = pytest.mark.model

TOKENIZER = make_tokenizer()
ROWS = [
    {"instruction": "Say None", "input": None, "output": " None"},
    {"instruction": 'Say "café",\nplease', "input": "007", "output": "    indented\nlines "},
]
CHAT = [("system", "be brief"), ("user", "red"), ("assistant", "green"), ("user", "cat"), ("assistant", "dog")]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]


@pytest.mark.parametrize("kind", ["json", "jsonl", "csv", "tsv", "parquet", "jsonl.gz"])
def test_each_file_form_keeps_the_text_and_a_null_input_is_no_input(tmp_path, kind):
    expected = [f"{alpaca_prompt(row)}«{row['output']}</s>»" for row in ROWS]
    assert "### Input" not in expected[0]
    file = write(tmp_path / f"train.{kind}", ROWS)
    assert shown(dataset_name=str(tmp_path)) == expected
    assert shown(train_file=file) == expected


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_only_the_assistants_turns_are_scored(tmp_path, kind):
    assert shown(train_file=write(tmp_path / f"rows.{kind}", [{"messages": MESSAGES}])) == [
        "[system]\nbe brief</s>\n[user]\nred</s>\n[assistant]\n«green</s>»\n[user]\ncat</s>\n[assistant]\n«dog</s>»"
    ]


FORMS = {
    "dolly": ({"Instruction": "a", "context": "", "response": "b"}, {}, ALPACA.format(instruction="a") + "«b</s>»"),
    "renamed": (
        {"ask": "a", "say": 42, "text": "unused"},
        {"instruction_column_name": "ask", "output_column_name": "say"},
        ALPACA.format(instruction="a") + "«42</s>»",
    ),
    "chat": (
        {"instruction": "a", "input": "b", "output": "c"},
        {"chat_prompt": True, "sql_prompt": True},
        "[user]\na\n\nb</s>\n[assistant]\n«c</s>»",
    ),
    "sql": (
        {"question": "a", "context": "b", "answer": "c"},
        {"sql_prompt": True},
        "\n\n### Question:\na\n\n### Context:\nb\n\n### Response:«c</s>»",
    ),
    "completion": ({"prompt": "a red", "completion": " cat</s>"}, {}, "a red« cat</s>»"),
    "text": ({"text": "a red cat"}, {}, "a« red cat</s>»"),
    "named text": ({"body": "a cat", "prompt": "", "completion": ""}, {"text_column_name": "body"}, "a« cat</s>»"),
    "with inputs": ({"prompt": "a red", "completion": " cat"}, {"train_on_inputs": True}, "a« red cat</s>»"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("adds_bos", [False, True])
def test_each_form_and_the_prompt_that_generate_builds_for_it(tmp_path, form, adds_bos, capsys):
    row, flags, expected = FORMS[form]
    flags = flags | {"train_file": str(write_rows(tmp_path / "rows.json", [row]))}
    encoder, splits, _ = prepared(make_tokenizer(adds_bos), **flags)
    (example,) = splits["train"]
    if adds_bos and expected.startswith("a«"):
        expected = "«a" + expected[2:]
    assert encoder.show(example).endswith(expected)
    assert f"{expected}\n" in capsys.readouterr().err
    assert example.ids.tolist().count(BOS) == (example.ids[0] == BOS) == (adds_bos and form != "chat")
    cells = read_rows(LoraArguments(model_name_or_path="", do_train=True, **flags))["train"][0].load()
    if "prompt" in cells and form != "with inputs":
        assert encoder.encode_prompt(cells) == example.ids[~example.scored].tolist()


def test_a_prompt_and_its_completion_are_tokenised_apart_and_a_typed_bos_is_not_doubled(tmp_path):
    tokenizer = make_tokenizer(adds_bos=True)
    rows = [{"prompt": "<s> sle", "completion": "eps"}]
    (example,) = prepared(tokenizer, train_file=write_rows(tmp_path / "rows.json", rows))[1]["train"]
    prompt, completion, joined = TOKENIZER([" sle", "eps", " sleeps"]).input_ids
    assert prompt + completion != joined
    assert example.ids.tolist() == [BOS, *prompt, *completion, EOS]


def test_the_eos_is_one_at_which_the_model_stops():
    chosen = [Encoder(TOKENIZER, SimpleNamespace(eos_token_id=each)).eos for each in (None, 7, [7, 8], [7, EOS])]
    assert chosen == [EOS, 7, 7, EOS]


@pytest.mark.parametrize(("keep", "ending"), [(True, "\n"), (False, "")])
def test_a_text_file_has_an_example_on_each_line(tmp_path, keep, ending):
    (tmp_path / "train.txt").write_bytes("a cat\r\n\r\na café, a dog".encode("utf-8-sig"))
    expected = [f"a« cat{ending}</s>»", f"a« café, a dog{ending}</s>»"]
    assert shown(train_file=tmp_path / "train.txt", keep_linebreaks=keep) == expected
    assert shown(dataset_name=str(tmp_path), keep_linebreaks=keep) == expected


def test_a_data_sets_options_and_the_encoding_apply_to_text_whole_or_streamed(tmp_path):
    (tmp_path / "README.md").write_text("---\nconfigs:\n- {config_name: a, data_files: '*.json', field: rows}\n---\n")
    (tmp_path / "a.json").write_bytes('{"rows": [{"text": "żółć"}, {"text": "None"}]}'.encode("cp1250"))
    args = LoraArguments(model_name_or_path="", do_train=True, dataset_name=str(tmp_path), encoding="cp1250")
    for rows in (read_rows(args)["train"], stream_split("train", args, TextReader(args), None, None)):
        assert [row.load()["text"] for row in rows] == ["żółć", "None"]


def test_blocks_are_the_cut_rows_joined_and_sliced(tmp_path):
    tokenizer, rows, window = make_tokenizer(adds_bos=True), make_rows(20, seed=0), 60
    whole = [tokenizer(alpaca_prompt(row) + row["output"]).input_ids for row in rows]
    assert min(map(len, whole)) < window < max(map(len, whole))
    stream = [token for ids in whole for token in [*ids, EOS][:window]]
    flags = {"dataset_concatenation": True, "max_seq_length": window, "train_on_inputs": True}
    flags["train_file"] = write_rows(tmp_path / "rows.json", rows)
    blocks = prepared(tokenizer, **flags)[1]["train"]
    assert [token for block in blocks for token in block.ids] == stream[: len(stream) // window * window]
    assert all(block.scored.tolist() == [False] + [True] * (window - 1) for block in blocks)
    assert len(prepared(tokenizer, **flags, max_train_samples=3)[1]["train"]) == 3
    with pytest.raises(UserError, match="do not fill one block of 5000"):
        prepared(**flags | {"max_seq_length": 5000})


def test_the_first_rows_are_held_out_only_when_needed(tmp_path):
    write_rows(tmp_path / "train.json", [{"text": f"a {number}"} for number in range(30)])

    def numbers(**flags):
        encoder, splits, _ = prepared(dataset_name=str(tmp_path), **{"validation_split_percentage": 9} | flags)
        return {name: [int(encoder.show(each)[2:-5]) for each in examples] for name, examples in splits.items()}

    assert numbers(do_eval=True) == {"train": list(range(3, 30)), "eval": [0, 1, 2]}
    assert numbers(do_eval=True, do_train=False) == {"eval": [0, 1, 2]}
    assert numbers() == {"train": list(range(30))}
    for percentage, message in ((0, "Evaluation needs data"), (1, "holds out 0 of 30")):
        with pytest.raises(UserError, match=message):
            numbers(do_eval=True, validation_split_percentage=percentage)
    write_rows(tmp_path / "validation.json", [{"text": "a 77"}])
    assert numbers(do_eval=True) == {"train": list(range(30)), "eval": [77]}


def test_faulty_rows_are_named_together_or_skipped(tmp_path):
    chats = [
        MESSAGES,
        None,
        [{"role": "user"}],
        [{"role": "cat", "content": ""}],
        [{"role": "user", "content": "\ud83d"}],
    ]
    file = write_rows(tmp_path / "rows.jsonl", [*({"messages": each} for each in [*chats, MESSAGES[:2]]), 3])
    reasons = ["no messages", "needs a role and a content", "no such role", "surrogate", "not a JSON object"]
    with pytest.raises(UserError, match="(?s)5 rows.*line 2.*" + ".*".join(reasons)):
        prepared(train_file=file)
    _, splits, skipped = prepared(train_file=file, skip_bad_samples=True)
    assert (len(splits["train"]), len(skipped)) == (1, 6)
    assert skipped[-1] == (f"{file}, line 6", "nothing to score, as it has no answer")


@pytest.mark.parametrize("completion", ["red", " red", "\nred", "é"])
def test_sentencepiece_puts_nothing_between_a_prompt_and_its_completion(tmp_path, completion):
    file = write_rows(tmp_path / "a.json", [{"prompt": "bo", "completion": completion}])
    (text,) = shown(tokenizer=make_sentencepiece_tokenizer(), train_file=file)
    assert text.removeprefix("<s>").lstrip() == f"bo«{completion}</s>»"


def test_a_row_without_its_text_is_a_fault(tmp_path):
    with pytest.raises(UserError, match="line 2: it has no text"):
        prepared(train_file=write_rows(tmp_path / "a.jsonl", [{"text": "red"}, {"txt": "dog"}, {"text": " "}]))

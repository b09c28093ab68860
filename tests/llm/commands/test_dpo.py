"""`dpo`, against TRL's `DPOTrainer` where that is installed."""

import math

import peft
import pytest
import torch

from gaudi_llm.data.messages import RowError
from gaudi_llm.data.pairs import pair_cells
from tests.decoders import make_decoder
from tests.llamas import CHAT_TEMPLATE, make_pairs, make_tokenizer, write_llama, write_rows
from tests.llm.commands.test_commands import load_stock
from tests.support import CLOSE, assert_identical, assert_same_run

TRAIN = ["--do_train", "--do_eval", "--max_steps=4", "--logging_steps=1"]
METRICS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"]


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def as_chats(rows):
    return [
        {"prompt": [user(row["prompt"])], "chosen": [answer(row["chosen"])], "rejected": [answer(row["rejected"])]}
        for row in rows
    ]


@pytest.mark.parametrize("kind", ["an adapter on text", "all weights on chats"])
def test_losses_rewards_and_gradients_are_trls(dpo, lora, tmp_path, kind):
    """An update is a step along the gradient, so the weights show it."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # TRL would also score a line break after the last turn's end.
    tokenizer = make_tokenizer(chat_template=CHAT_TEMPLATE.replace("</s>{{ '\n' }}", "</s>"))
    rows, start = make_pairs(8, seed=0), write_llama(tmp_path / "base", tokenizer=tokenizer)
    model = load_stock(start)
    if "adapter" in kind:  # one that is trained already, and so is its own reference
        start = lora("--do_train", "--max_steps=3", "--lora_dropout=0", "--model_name", start, out="first").path
        model = peft.PeftModel.from_pretrained(model, start, is_trainable=True)
    else:
        rows = as_chats(rows)
    shared = {"adam_beta1": 0.0, "adam_beta2": 0.0, "adam_epsilon": 1e3, "learning_rate": 10, "max_grad_norm": 0}
    shared |= {"max_steps": 3, "lr_scheduler_type": "constant", "beta": 0.3, "logging_steps": 1}
    flags = [f"--{name}={value}" for name, value in shared.items()] + [f"--use_peft={'adapter' in kind}"]
    file = write_rows(tmp_path / "pairs.json", rows)
    output = dpo(*TRAIN, *flags, "--model_name_or_path", start, "--train_file", file, "--validation_file", file)

    config = trl.DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **shared)
    data, before = datasets.Dataset.from_list(rows), {name: each.clone() for name, each in model.state_dict().items()}
    trainer = trl.DPOTrainer(model, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
    trainer.train()
    for name in ["loss", "grad_norm", *METRICS[:3]]:
        expected = [entry[name] for entry in trainer.state.log_history if name in entry]
        assert output.logged(name) == pytest.approx(expected, abs=2e-4), name
    scores = trainer.evaluate()
    for name in ["loss", *METRICS]:
        assert output.results[f"eval_{name}"] == pytest.approx(scores[f"eval_{name}"], abs=1e-4), name
    ours = load_stock(tmp_path / "base", output.path) if "adapter" in kind else load_stock(output.path)
    found, expected = ({name: each.state_dict()[name] - before[name] for name in before} for each in (ours, model))
    assert max(each.abs().max() for each in expected.values()) > 0.01
    torch.testing.assert_close(found, expected, **CLOSE[torch.float32])


@pytest.mark.model
def test_it_learns_the_same_in_any_batches_and_computes_a_prompt_once(dpo, capsys):
    output = dpo(*TRAIN, "--learning_rate=3e-3")
    assert output.logged("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert output.results["eval_rewards/margins"] > 0.05
    assert output.results["eval_rewards/accuracies"] > 0.7
    flags = ["--per_device_train_batch_size=4", "--gradient_accumulation_steps=2", "--per_device_eval_batch_size=2"]
    other = dpo(*TRAIN, "--learning_rate=3e-3", *flags, "--max_shapes=2", "--no_share_prefixes", out="other")
    assert other.logged("rewards/margins") == pytest.approx(output.logged("rewards/margins"), abs=1e-5)
    assert_same_run(other, output)
    prompts = sum(len(make_tokenizer()(row["prompt"]).input_ids) for row in make_pairs(32, seed=0))
    saved = other.results["total_flos"] - output.results["total_flos"]
    assert saved >= prompts * 4 * 2 * (3 * 32 * 48 + 3 * 32 * 32)  # for each of the two blocks' weights
    scored = dpo("--do_eval", "--model_name_or_path", output.path, out="scored")
    assert scored.results["eval_rewards/margins"] == pytest.approx(output.results["eval_rewards/margins"], abs=1e-5)


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_resumed_run_keeps_its_reference_and_the_model_has_no_dropout(dpo, tiny_llama, tmp_path, capsys, use_peft):
    base = write_llama(tmp_path / "base", make_decoder("gpt2", attn_pdrop=0.3, resid_pdrop=0.3))
    flags = [*TRAIN, f"--use_peft={use_peft}", "--model_name_or_path", base, "--save_steps=2", "--max_steps=3"]
    whole = dpo(*flags)
    assert whole.logged("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    flags += ["--resume_from_checkpoint", whole.path / "checkpoint-2"]
    assert_identical(dpo(*flags, out="resumed"), whole)
    dpo(*flags, "--model_name_or_path", whole.path / "checkpoint-2", out="moved", code=2)
    assert f"checkpoint-2 has other weights than {base} had" in capsys.readouterr().err


SYSTEM = {"role": "system", "content": "s"}
EARLIER = [user("hi"), answer("ho"), user("q")]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "opening"),
    [
        ([user("q")], "a", "b", [user("q")]),
        ("q", [answer("a")], [answer("b")], [user("q")]),
        ("q ", [user("q"), answer("a")], [user("q"), answer("b")], [user("q")]),
        ("", [*EARLIER, answer("a")], [*EARLIER, answer("b")], EARLIER),
        ([SYSTEM, user("q")], [user("q"), answer("a")], [user("q"), answer("b")], [SYSTEM, user("q")]),
        ([user("q")], [SYSTEM, user("q"), answer("a")], [SYSTEM, user("q"), answer("b")], [SYSTEM, user("q")]),
        (EARLIER, [*EARLIER, answer("a")], [*EARLIER, answer("b")], EARLIER),
    ],
)
def test_the_prompt_is_found_wherever_a_data_set_keeps_it(prompt, chosen, rejected, opening):
    sides = pair_cells({"opening": prompt, "chosen": chosen, "rejected": rejected}, as_chat=False)["sides"]
    opening = [each | {"is_prompt": True} for each in opening]
    assert [side["messages"] for side in sides] == [[*opening, answer("a")], [*opening, answer("b")]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            {"opening": "x", "chosen": [user("q"), answer("a")], "rejected": [user("q"), answer("b")]},
            "another",
        ),
        ({"chosen": [user("q"), answer("a")], "rejected": [user("r"), answer("b")]}, "differ before their answers"),
        ({"chosen": [user("q"), answer("a")], "rejected": [user("q")]}, "no rejected answer"),
        ({"chosen": "a", "rejected": "b"}, "no prompt"),
        ({"opening": "q", "chosen": "a", "rejected": "b", "system": "s"}, "needs --chat_prompt"),
    ],
)
def test_a_pair_that_is_none_is_faulty(cells, message):
    with pytest.raises(RowError, match=message):
        pair_cells(cells, as_chat=False)


def test_equal_and_missing_answers_stop_the_run_unless_they_are_skipped(dpo, tmp_path, capsys):
    rows = make_pairs(6, seed=0)
    rows[1]["rejected"], rows[2]["chosen"], rows[3]["rejected"] = rows[1]["chosen"], None, " "
    rows[4] |= {"prompt": "Say:", "chosen": " red" * 30 + " cat", "rejected": " red" * 31}
    flags = ["--do_train", "--max_steps=1", "--train_file", write_rows(tmp_path / "bad.json", rows), "--max_length=30"]
    assert not dpo(*flags, code=2).path.exists()
    messages = capsys.readouterr().err
    for cause in ("its chosen and rejected answers are the same", "it has no chosen", "it has no rejected answer"):
        assert cause in messages
    output = dpo(*flags, "--skip_bad_samples", "--max_prompt_length=4")
    assert "--max_prompt_length cuts off the beginning of 2 train rows" in capsys.readouterr().err
    assert output.results["train_samples"] == 2
    assert "the same tokens within --max_seq_length 30" in output.table("skipped.csv")[-1]["reason"]


def test_mistakes_are_named(dpo, tmp_path, instructions, capsys):
    (tmp_path / "t.jinja").write_text("{{ raise_exception('never') }}")
    for flags, message in [
        (["--do_train", "--chat_prompt", "--chat_template", tmp_path / "t.jinja"], "template refuses it (never)"),
        (["--do_train", "--peft_type=prefix_tuning"], "--peft_type prefix_tuning is not supported"),
        (["--do_train", "--train_file", instructions / "train.json"], "has no column 'chosen'"),
        (["--do_train", "--train_file", instructions / "train.json"], "Rename the right one in the data"),
        (["--do_train", "--beta=0"], "every gradient is zero"),
        (["--do_train", "--model_name_or_path", tmp_path / "out"], "is the starting model"),
        (["--do_eval"], "compares an adapter with its base model"),
    ]:
        assert not dpo(*flags, code=2).path.exists()
        assert message in capsys.readouterr().err


def test_a_routers_noise_is_off_too(dpo, tmp_path):
    base = write_llama(tmp_path / "base", make_decoder("mixtral", router_jitter_noise=0.1))
    output = dpo(*TRAIN, "--model_name_or_path", base, "--max_steps=1")
    assert output.logged("loss") == pytest.approx([math.log(2)], abs=1e-5)

"""`sft`, and the flags and rows that it shares with `lora`."""

import json
import shutil

import pytest
import torch
import transformers

from gaudi_llm.cli import main
from tests.decoders import make_decoder
from tests.llamas import (
    EOS,
    VOCABULARY,
    alpaca_prompt,
    make_llama,
    make_rows,
    make_tokenizer,
    stock_scores,
    write_llama,
    write_rows,
)
from tests.llm.commands.test_commands import answers, assert_scores, load_stock
from tests.support import Output, assert_identical, assert_same_run

TRAIN = ["--do_train", "--do_eval", "--train_on_inputs=False", "--max_steps=4", "--logging_steps=1"]


def tokenised(rows, width=0):
    tokenizer, found = make_tokenizer(), []
    for row in rows:
        start = len(tokenizer(alpaca_prompt(row)).input_ids)
        ids = [*tokenizer(alpaca_prompt(row) + row["output"]).input_ids, EOS]
        spare = max(0, width - len(ids))
        cells = {"input_ids": [EOS] * spare + ids, "labels": [-100] * (spare + start) + ids[start:]}
        found.append(cells | ({"attention_mask": [0] * spare + [1] * len(ids)} if width else {}))
    return found


@pytest.mark.model
def test_all_weights_follow_a_plain_loop_and_stock_loads_them(sft, tiny_llama, capsys):
    flags = ["--per_device_train_batch_size=16", "--gradient_accumulation_steps=2", "--lr_scheduler_type=constant"]
    output = sft(*TRAIN, *flags, "--max_grad_norm=0", "--adam_epsilon=1e-3", "--max_steps=2")
    model, rows = load_stock(tiny_llama), tokenised(make_rows(32, seed=0))
    assert f"Training the whole model: {model.num_parameters():,} weights" in capsys.readouterr().err
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, weight_decay=0)
    batch = transformers.DataCollatorForSeq2Seq(make_tokenizer())(rows)
    for logged in output.logged("loss"):
        loss = model(**batch).loss
        assert logged == pytest.approx(loss.item(), rel=1e-5)
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    saved = load_stock(output.path)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=2e-6)
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    assert "gaudi" not in (output.path / "config.json").read_text()
    assert_scores(output, saved)
    assert len(answers(capsys, output.path, "Say red", "--max_new_tokens=2")) == 1


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_a_resume_is_exact_with_noise_and_a_tower_stays_as_it_is(sft, tiny_llama, tmp_path, family):
    base = write_llama(tmp_path / "base", make_decoder(family))
    flags = [*TRAIN, "--model_name_or_path", base, "--tokenizer_name", tiny_llama, "--save_steps=2", "--max_shapes=1"]
    flags += ["--neftune_noise_alpha=5", "--weight_decay=0.1", "--gradient_checkpointing"]
    whole = sft(*flags)
    assert_identical(sft(*flags, "--resume_from_checkpoint", whole.path / "checkpoint-2", out="resumed"), whole)
    assert_scores(whole, trained := load_stock(whole.path))
    for (name, after), before in zip(trained.named_parameters(), load_stock(base).parameters(), strict=True):
        assert torch.equal(after, before) == ("vision" in name or "multi_modal" in name), name


def test_any_flag_of_an_adapter_selects_one_as_in_sft_py(sft, lora, capsys):
    words = ["--lora_alpha=16", "--streaming", "False", "--subset", "", "--optim=paged_adamw_32bit", "--num_workers=4"]
    assert_same_run(sft(*TRAIN, *words), lora(*TRAIN, "--learning_rate=1e-3", out="lora"))
    assert capsys.readouterr().err.count("Training an adapter (lora): 1,792 weights") == 2
    assert (sft(*TRAIN, "--use_peft", out="asked").path / "adapter_config.json").exists()
    assert (sft(*TRAIN, "--use_peft=False", "--lora_r=4", out="whole").path / "config.json").exists()
    assert "no adapter is made, so these have no effect: --lora_rank" in capsys.readouterr().err


@pytest.mark.parametrize(("command", "name"), [("sft", "rows.jsonl"), ("lora", "rows.json")])
def test_tokenised_rows_train_as_their_text_does(request, tmp_path, command, name):
    run, width = request.getfixturevalue(command), 120 * (command == "lora")
    train = write_rows(tmp_path / name, tokenised(make_rows(32, seed=0), width))
    test = write_rows(tmp_path / f"test-{name}", tokenised(make_rows(9, seed=1)))
    assert_identical(run(*TRAIN, "--train_file", train, "--validation_file", test, out="tokens"), run(*TRAIN))


def test_without_labels_every_token_is_scored_and_faulty_rows_are_named(sft, tmp_path, capsys):
    rows = [{"input_ids": [5, 9, 3, 7]}, {"input_ids": [4, 4, 8]}]
    output = sft("--do_eval", "--validation_file", write_rows(tmp_path / "good.json", rows))
    losses = [make_llama()(ids, labels=ids).loss.item() for row in rows for ids in [torch.tensor([row["input_ids"]])]]
    assert output.results["eval_loss"] == pytest.approx((3 * losses[0] + 2 * losses[1]) / 5, rel=1e-5)
    faults = {
        "with no shift": {"input_ids": [1, 2, 3], "labels": [2, 3, -100]},
        "differ in length": {"input_ids": [1, 2, 3], "labels": [1]},
        "are not a list of whole numbers": {"input_ids": [1.5, 2]},
        "it has the token id -4": {"input_ids": [1, -4]},
        "it has no input_ids": {"input_ids": []},
    }
    sft("--do_eval", "--validation_file", write_rows(tmp_path / "bad.json", list(faults.values())), code=2)
    messages = capsys.readouterr().err
    assert [fault for fault in faults if fault not in messages] == []
    sft("--do_eval", "--validation_file", write_rows(tmp_path / "far.json", [{"input_ids": [1, 400]}]), code=2)
    assert "the id 400" in capsys.readouterr().err


def test_a_model_starts_at_random_on_blocks_of_running_text(tmp_path, tiny_llama, capsys):
    lines = [row["output"] * 3 + "\n" * (1 + number % 2) for number, row in enumerate(make_rows(40, seed=0))]
    (tmp_path / "book.txt").write_text(text := "".join(lines))
    words = ["sft", f"--tokenizer_name={tiny_llama}", "--block_size=16", "--do_train", "--do_eval", "--device=cpu"]
    words += [f"--{name}_file={tmp_path / 'book.txt'}" for name in ("train", "validation")]
    words += ["--max_steps=30", "--learning_rate=1e-2", "--report_to=none"]
    sizes = "--config_overrides=n_layer=1,n_embd=16,n_head=2,vocab_size=100"
    assert main([*words, "--model_type=gpt2", sizes, f"--output_dir={tmp_path / 'gpt2'}"]) == 0
    assert "which start at random" in capsys.readouterr().err
    output, model = Output(tmp_path / "gpt2"), load_stock(tmp_path / "gpt2")
    assert (model.config.n_layer, model.config.eos_token_id) == (1, EOS)
    ids = torch.tensor([each for line in text.splitlines(True) for each in make_tokenizer()(line).input_ids])
    blocks = ids[: len(ids) // 16 * 16].view(-1, 16)
    assert output.results["eval_loss"] == pytest.approx(model(blocks, labels=blocks).loss.item(), rel=1e-5)
    assert output.results["eval_loss"] < 4
    assert main([*words, f"--config_name={tiny_llama}", "--max_steps=1", f"--output_dir={tmp_path / 'llama'}"]) == 0
    assert json.loads((tmp_path / "llama" / "config.json").read_text())["vocab_size"] == VOCABULARY
    assert not load_stock(tmp_path / "llama").lm_head.weight.allclose(make_llama().lm_head.weight, atol=0.1)


def test_packing_keeps_whole_rows_and_the_default_holds_out_rows(sft, instructions):
    rows = [len(row["input_ids"]) for row in tokenised(make_rows(32, seed=0))]
    flags = ["--train_file", instructions / "train.json", "--do_train", "--do_eval", "--max_steps=1"]
    output = sft(*flags, "--packing", "--train_on_inputs", "--max_seq_length=20", "--size_valid_set=3", data=False)
    assert (output.results["train_samples"], output.results["eval_samples"]) == (
        sum(rows[3:]) // 20,
        sum(rows[:3]) // 20,
    )
    assert sft(*flags, data=False, out="usual").results["eval_samples"] == 2


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("lora", ["--block_size=16"], "it belongs to run_clm.py, whose command is `gaudi-llm sft`"),
        ("lora", ["--router_aux_loss_coef=0.1"], "A llama model has no routers to balance"),
        ("sft", ["--fp8"], "--fp8 stores frozen weights, and this run trains them all"),
        ("sft", ["--model_type=gpt2"], "--model_type is for a start at random"),
        ("sft", ["--model_name_or_path="], "Give --model_name_or_path or, to start at random"),
        ("sft", ["--model_name_or_path=", "--model_type=gpt2"], "needs --tokenizer_name"),
        ("sft", ["--model_name_or_path=", "--model_type=lama", "--tokenizer_name=x"], "Did you mean llama"),
        ("sft", ["--model_name_or_path=", "--model_type=gpt2", "--tokenizer_name=x", "--config_overrides=a=1"], "a=1"),
        ("sft", ["--block_size=16", "--max_seq_length=32"], "two sizes for a block"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(request, capsys, command, flags, message):
    assert not request.getfixturevalue(command)("--do_train", *flags, code=2).path.exists()
    assert message in capsys.readouterr().err


def test_an_adapter_and_a_whole_model_never_share_a_folder(sft, lora, capsys):
    adapter = lora("--do_train", "--max_steps=1").path
    sft("--do_train", "--overwrite_output_dir", code=2)
    assert "holds an adapter, which would mask a whole model" in capsys.readouterr().err
    sft("--do_train", "--model_name_or_path", adapter, out="other", code=2)
    assert "is an adapter. Train it on with --use_peft" in capsys.readouterr().err


def test_a_mixtures_routers_train_as_copies_and_its_narrow_experts_do_not(lora, tmp_path, capsys):
    flags = [*TRAIN, "--max_steps=1", "--model_name_or_path", write_llama(tmp_path / "base", make_decoder("mixtral"))]
    assert any("mlp.gate." in name for name in lora(*flags, "--modules_to_save=gate").weights)
    for flag in ("--fp8", "--load_in_4bit"):
        lora(*flags, "--modules_to_save=experts", flag, out="narrow", code=2)
        assert "trains a copy of the experts" in capsys.readouterr().err


def test_overrides_reach_what_follows_from_them_or_are_refused(sft, tiny_llama, tmp_path, capsys):
    make_decoder("qwen2").config.save_pretrained(tmp_path / "qwen")
    flags = [*TRAIN, "--model_name_or_path=", "--tokenizer_name", tiny_llama, "--config_name", tmp_path / "qwen"]
    assert len(sft(*flags, "--config_overrides=num_hidden_layers=1").json("config.json")["layer_types"]) == 1
    sft(*flags, "--config_overrides=num_attention_heads=1", out="odd", code=2)
    assert "must be a multiple of num_key_value_heads" in capsys.readouterr().err


def test_no_block_is_without_a_scored_token(sft):
    output = sft(*TRAIN, "--block_size=8", "--per_device_train_batch_size=1", "--max_steps=12")
    assert min(output.logged("loss")) > 0


def test_noise_leaves_a_stock_model_its_own_way_from_ids_to_embeddings(lora, tmp_path):
    sizes = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY, "head_dim": 8}
    base = write_llama(tmp_path / "base", make_decoder("gemma4_text", global_head_dim=16, **sizes))
    flags = [*TRAIN, "--max_steps=1", "--model_name_or_path", base, "--lora_dropout=0"]
    quiet, faint, loud = (lora(*flags, f"--neftune_noise_alpha={each}", out=str(each)) for each in (0, 1e-6, 50))
    assert quiet.run["kernels"]["forward"] == "stock"
    assert faint.logged("loss") == pytest.approx(quiet.logged("loss"), abs=1e-4)
    assert loud.logged("loss") != pytest.approx(quiet.logged("loss"), abs=1e-4)


def test_sft_scores_only_answers_and_lora_says_that_it_scores_prompts(sft, lora, tiny_llama, capsys):
    output, answers = sft("--do_eval"), stock_scores(load_stock(tiny_llama), make_tokenizer(), make_rows(9, seed=1))
    assert output.results["eval_loss"] == pytest.approx(answers["eval_loss"], rel=1e-5)
    assert output.run["arguments"]["train_on_inputs"] is False
    everything = sft("--do_eval", "--train_on_inputs", out="all").results["eval_loss"]
    lora("--do_eval", "--train_on_inputs=True", out="asked")
    assert "The prompts are scored too" not in capsys.readouterr().err
    assert lora("--do_eval", out="lora").results["eval_loss"] == everything != output.results["eval_loss"]
    assert "The prompts are scored too" in capsys.readouterr().err


def test_plain_text_is_all_scored_without_a_note(sft, lora, tmp_path, capsys):
    flags = ["--do_eval", "--validation_file", write_rows(tmp_path / "rows.json", [{"text": "red cat"}] * 9)]
    flags += ["--tokenizer_name", write_llama(tmp_path / "bos", tokenizer=make_tokenizer(adds_bos=True))]
    flags += ["--dataset_concatenation", "--max_seq_length=7"]  # inside a block, a BOS is scored too
    assert sft(*flags, data=False).results["eval_loss"] == lora(*flags, data=False, out="lora").results["eval_loss"]
    assert "--train_on_inputs" not in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], pytest.param(["--streaming"], marks=pytest.mark.thorough)])
def test_a_run_that_scored_prompts_resumes_only_with_that_flag(sft, tmp_path, capsys, flags):
    flags = ["--do_train", "--max_steps=2", "--save_steps=1", *flags]
    whole = sft(*flags, "--train_on_inputs")
    path = shutil.copytree(whole.path / "checkpoint-1", tmp_path / "resumed" / "checkpoint-1") / "checkpoint.json"
    sft(*flags, out="resumed", code=2)
    assert "--train_on_inputs has changed from True to False" in capsys.readouterr().err
    manifest = json.loads(path.read_text())
    del manifest["settings"]["--train_on_inputs"]  # as an earlier version wrote it
    path.write_text(json.dumps(manifest))
    sft(*flags, out="resumed", code=2)
    assert "scored the prompts too, add --train_on_inputs True" in capsys.readouterr().err
    torch.testing.assert_close(sft(*flags, "--train_on_inputs", out="resumed").weights, whole.weights, rtol=0, atol=0)

"""Several ranks under FSDP end where one process does. Each test makes one launch."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

from gaudi_core.runtime.world import World, free_port
from tests import warm
from tests.launching import fsdp_file, listed, run, run_here, run_ranks
from tests.llamas import make_llama, write_llama
from tests.pictures import make_classifier, write_classifier
from tests.ranks.test_agreement import recipes  # noqa: F401 - a fixture
from tests.support import Output, assert_identical, assert_same_run

pytestmark = pytest.mark.slow

FSDP = ["--fsdp", "full_shard auto_wrap"]


def assert_follows(folder, command, name):
    """The run in `folder`, against `command` in one process."""
    print(folder.name)
    if not (folder.parent / name).exists():
        run_here(command, folder.parent / name)
    shared, alone = Output(folder), Output(folder.parent / name)
    assert (shared.run["fsdp"] is None, alone.run["fsdp"] is None) == (False, True)
    assert_same_run(shared, alone)
    assert shared.logged("grad_norm") == pytest.approx(alone.logged("grad_norm"), rel=1e-3)


def moments(folder):
    return load_file(folder / "checkpoint-2" / "optimizer.safetensors")


@pytest.mark.model
def test_two_ranks_match_one_and_resume_exactly(recipes, tmp_path):  # noqa: F811
    recipes["lora"] += ["--fp8", "--gradient_checkpointing", "--gradient_accumulation_steps=2"]
    recipes["swin"] += ["--eval_strategy=steps", "--load_best_model_at_end", "--greater_is_better"]
    recipes = {name: [*command, "--save_steps=2"] for name, command in recipes.items()}
    commands = {f"fsdp-{name}": [*each, *FSDP, "--per_device_train_batch_size=2"] for name, each in recipes.items()}
    commands["fsdp-lora"] += ["--fsdp_config", json.dumps(fsdp_file())]
    commands["fsdp-swin"] += ["--fsdp=shard_grad_op"]
    for name, dropout in {"asr": "--hidden_dropout=0.2", "lora": "--lora_dropout=0.2"}.items():
        commands[f"whole-{name}"] = whole = [*commands[f"fsdp-{name}"], dropout]
        commands[f"resumed-{name}"] = [*whole, "--resume_from_checkpoint", tmp_path / f"whole-{name}" / "checkpoint-2"]
    commands["scored"] = [*commands["fsdp-lora"], "--do_train=False", "--model_name_or_path", tmp_path / "fsdp-lora"]
    result = run_ranks(tmp_path, commands)

    assert "Warning" not in result.stderr
    assert "GaudiLlamaDecoderLayer" not in result.stderr
    for name, command in recipes.items():
        assert_follows(tmp_path / f"fsdp-{name}", [*command, "--per_device_train_batch_size=4"], name)
        torch.testing.assert_close(moments(tmp_path / f"fsdp-{name}"), moments(tmp_path / name), rtol=1e-3, atol=1e-6)
    for name in ("asr", "lora"):
        assert_identical(Output(tmp_path / f"resumed-{name}"), Output(tmp_path / f"whole-{name}"))
    best = Output(tmp_path / "fsdp-swin")
    state = best.json("trainer_state.json")
    assert (state["best_global_step"] < 5, best.results["eval_loss"]) == (True, state["best_metric"])
    assert Output(tmp_path / "scored").results["eval_loss"] == Output(tmp_path / "fsdp-lora").results["eval_loss"]


@pytest.mark.thorough
def test_three_ranks_match_one_with_stock_models_and_each_setting(recipes, tmp_path):  # noqa: F811
    qwen = write_llama(tmp_path / "qwen", make_llama(transformers.Qwen2Config, tie_word_embeddings=True))
    lora, tokenizer = recipes["lora"], write_llama(tmp_path / "tokenizer")
    convnext = make_classifier("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2)
    cases = {
        "stock": [*lora, "--model_name_or_path", qwen, "--tokenizer_name", tokenizer, "--gradient_checkpointing"],
        "head": [*lora, "--lora_target_modules", "lm_head", "layers.1.mlp.up_proj", "--eval_strategy=steps"],
        "tiny": [*lora, "--lora_target_modules", "layers.0.self_attn.v_proj", "--lora_rank=1"],
        "cached": [*recipes["asr"], "--gradient_checkpointing", "--max_shapes=2"],
        "convnext": [*recipes["swin"], "--model_name_or_path", write_classifier(tmp_path / "start-c", convnext)],
    }
    commands = {f"fsdp-{name}": [*each, *FSDP, "--per_device_train_batch_size=1"] for name, each in cases.items()}
    commands["fsdp-stock"] += ["--fsdp_config", '{"forward_prefetch": true, "backward_prefetch": "no_prefetch"}']
    commands["fsdp-cached"] += ["--fsdp_config", '{"transformer_layer_cls_to_wrap": "Wav2Vec2Attention"}']
    result = run_ranks(tmp_path, commands, ranks=3)
    assert result.stderr.count("so it is whole during each pass") == 1
    assert "Wav2Vec2Attention in --fsdp_config has no effect" in result.stderr
    for name, command in cases.items():
        assert_follows(tmp_path / f"fsdp-{name}", [*command, "--per_device_train_batch_size=3"], name)


@pytest.mark.thorough
def test_a_checkpoint_resumes_with_or_without_fsdp(recipes, tmp_path):  # noqa: F811
    ways = {"fsdp": FSDP, "ddp": []}
    common = [*recipes["swin"], "--save_steps=2", "--per_device_train_batch_size=2"]
    commands = {way: [*common, *flags] for way, flags in ways.items()}
    for way, other in zip(ways, reversed(ways), strict=True):
        commands[f"to-{way}"] = [*commands[way], "--resume_from_checkpoint", tmp_path / other / "checkpoint-2"]
    assert run_ranks(tmp_path, commands).stderr.count("after step 2 of 5") == 2
    for way in ways:
        assert_same_run(Output(tmp_path / f"to-{way}"), Output(tmp_path / way))


@pytest.mark.thorough
def test_two_machines_that_each_hold_all_shards_match_one_process(recipes, tmp_path):  # noqa: F811
    cases = {name: [*recipes[name], "--save_steps=2"] for name in ("lora", "swin")}
    flags = ["--fsdp=hybrid_shard", "--per_device_train_batch_size=1"]
    commands = {f"fsdp-{name}": [*each, *flags] for name, each in cases.items()}
    words, port = warm.command([sys.executable, "-m", *listed(tmp_path, commands)]), str(free_port())
    places = [World(rank, 4, rank % 2, 2).variables() for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda place: run(words, tmp_path, MASTER_PORT=port, **place), places))
    for name, command in cases.items():
        assert_follows(tmp_path / f"fsdp-{name}", [*command, "--per_device_train_batch_size=4"], name)
        torch.testing.assert_close(moments(tmp_path / f"fsdp-{name}"), moments(tmp_path / name), rtol=1e-3, atol=1e-6)


@pytest.mark.thorough
def test_a_layer_that_the_model_lacks_is_refused(recipes, tmp_path):  # noqa: F811
    settings = '{"transformer_layer_cls_to_wrap": "GaudiLamaDecoderLayer"}'
    words = [*recipes["lora"], *FSDP, "--fsdp_config", settings, "--world_size=2", "--output_dir=out"]
    assert "no such layer. Did you mean LlamaDecoderLayer?" in run(words, tmp_path, code=2).stderr
    assert not (tmp_path / "out").exists()

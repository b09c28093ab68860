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
from tests.decoders import make_decoder
from tests.launching import fsdp_file, listed, run, run_here, run_ranks
from tests.llamas import make_llama, write_llama
from tests.pictures import make_classifier, write_classifier
from tests.ranks.test_agreement import recipes  # noqa: F401 - a fixture
from tests.support import CLOSE, Output, assert_identical, assert_same_run, thorough, tiny_config, write_model

pytestmark = pytest.mark.slow

FSDP = ["--fsdp", "full_shard auto_wrap"]


def assert_follows(folder, command, name):
    """The run in `folder`, against `command` in one process."""
    print(folder.name)
    if not (folder.parent / name).exists():
        run_here(command, folder.parent / name)
    shared, alone = Output(folder), Output(folder.parent / name)
    assert (shared.run["fsdp"] is None, alone.run["fsdp"] is None) == (False, True)
    assert min(alone.logged("grad_norm")) > 0
    assert_same_run(shared, alone)
    assert shared.logged("grad_norm") == pytest.approx(alone.logged("grad_norm"), rel=1e-3)


def run_module(words, folder, places):
    words, port = warm.command([sys.executable, "-m", *words]), str(free_port())
    with ThreadPoolExecutor(len(places)) as pool:
        list(pool.map(lambda place: run(words, folder, MASTER_PORT=port, **place.variables()), places))


def moments(folder):
    return load_file(folder / "checkpoint-2" / "optimizer.safetensors")


@pytest.mark.model
@pytest.mark.parametrize("names", ["lora asr", thorough("classify swin")])
def test_two_ranks_match_one_and_resume_exactly(recipes, tmp_path, names):  # noqa: F811
    recipes["lora"] += ["--fp8", "--gradient_checkpointing", "--gradient_accumulation_steps=2"]
    recipes["swin"] += ["--eval_strategy=steps", "--load_best_model_at_end", "--greater_is_better"]
    recipes = {name: [*recipes[name], "--save_steps=2"] for name in names.split()}
    settings = {"lora": ["--fsdp_config", json.dumps(fsdp_file())], "swin": ["--fsdp=shard_grad_op"]}
    sharded = {
        name: [*command, *FSDP, *settings.get(name, []), "--per_device_train_batch_size=2"]
        for name, command in recipes.items()
    }
    commands, first = {f"fsdp-{name}": command for name, command in sharded.items()}, names.split()[0]
    commands["whole"] = [*sharded[first], "--lora_dropout=0.2" if first == "lora" else "--hidden_dropout=0.2"]
    commands["resumed"] = [*commands["whole"], "--resume_from_checkpoint", tmp_path / "whole" / "checkpoint-2"]
    commands["scored"] = [*sharded[first], "--do_train=False", "--model_name_or_path", tmp_path / "whole"]
    result = run_ranks(tmp_path, commands)

    assert "Warning" not in result.stderr
    assert "GaudiLlamaDecoderLayer" not in result.stderr
    for name, command in recipes.items():
        assert_follows(tmp_path / f"fsdp-{name}", [*command, "--per_device_train_batch_size=4"], name)
        torch.testing.assert_close(moments(tmp_path / f"fsdp-{name}"), moments(tmp_path / name), rtol=1e-3, atol=1e-6)
    assert_identical(Output(tmp_path / "resumed"), whole := Output(tmp_path / "whole"))
    assert Output(tmp_path / "scored").results["eval_loss"] == pytest.approx(whole.results["eval_loss"], rel=1e-6)
    if "swin" in recipes:
        best = Output(tmp_path / "fsdp-swin")
        state = best.json("trainer_state.json")
        assert (state["best_global_step"] < 5, best.results["eval_loss"]) == (True, state["best_metric"])


@pytest.mark.model
@pytest.mark.thorough
def test_a_tied_model_that_was_sharded_as_it_loaded_trains_every_weight(tmp_path):
    for size in (1, 2):
        places = [World(rank, size, rank, size) for rank in range(size)]
        run_module(["tests.ranks.whole_model", str(size)], tmp_path, places)
    alone, shared = Output(tmp_path / "1").weights, Output(tmp_path / "2").weights
    torch.testing.assert_close(shared, alone, **CLOSE[torch.float32])
    assert "lm_head.weight" not in shared
    assert shared["rare"] != 1.5


@pytest.mark.thorough
def test_three_ranks_match_one_with_stock_models_and_each_setting(recipes, tmp_path):  # noqa: F811
    bloom = write_llama(tmp_path / "bloom", make_llama(transformers.BloomConfig, tie_word_embeddings=True))
    lora, tokenizer = recipes["lora"], write_llama(tmp_path / "tokenizer")
    convnext = make_classifier("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2, drop_path_rate=0.0)
    # With a group norm, the stock model's result would depend on each batch's padding.
    config = tiny_config(transformers.WavLMConfig, mask_time_prob=0.0, feat_extract_norm="layer")
    wavlm = write_model(tmp_path / "start-w", config)
    cases = {
        "stock": [*lora, "--model_name_or_path", bloom, "--tokenizer_name", tokenizer, "--gradient_checkpointing"],
        "head": [*lora, "--lora_target_modules", "lm_head", "layers.1.mlp.up_proj", "--eval_strategy=steps"],
        "tiny": [*lora, "--lora_target_modules", "layers.0.self_attn.v_proj", "--lora_rank=1"],
        "cached": [*recipes["asr"], "--gradient_checkpointing", "--max_shapes=2"],
        "wavlm": [*recipes["classify"], "--model_name_or_path", wavlm, "--layerdrop=0"],
        "convnext": [*recipes["swin"], "--model_name_or_path", write_classifier(tmp_path / "start-c", convnext)],
    }
    commands = {f"fsdp-{name}": [*each, *FSDP, "--per_device_train_batch_size=1"] for name, each in cases.items()}
    commands["fsdp-stock"] += ["--fsdp_config", '{"forward_prefetch": true, "backward_prefetch": "no_prefetch"}']
    commands["fsdp-cached"] += ["--fsdp_config", '{"transformer_layer_cls_to_wrap": "Wav2Vec2Attention"}']
    result = run_ranks(tmp_path, commands, ranks=3)
    assert result.stderr.count("so it is whole during each pass") == 1  # ConvNeXt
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
    run_module(listed(tmp_path, commands), tmp_path, [World(rank, 4, rank % 2, 2) for rank in range(4)])
    for name, command in cases.items():
        assert_follows(tmp_path / f"fsdp-{name}", [*command, "--per_device_train_batch_size=4"], name)
        torch.testing.assert_close(moments(tmp_path / f"fsdp-{name}"), moments(tmp_path / name), rtol=1e-3, atol=1e-6)


@pytest.mark.thorough
def test_a_layer_that_the_model_lacks_is_refused(recipes, tmp_path):  # noqa: F811
    settings = '{"transformer_layer_cls_to_wrap": "GaudiLamaDecoderLayer"}'
    words = [*recipes["lora"], *FSDP, "--fsdp_config", settings, "--world_size=2", "--output_dir=out"]
    assert "no such layer. Did you mean LlamaDecoderLayer?" in run(words, tmp_path, code=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ways", ["fsdp", thorough("zero3 zero2 ddp")])
def test_sft_and_dpo_on_two_ranks_match_one(tiny_llama, instructions, pairs, tmp_path, ways):
    mixture = write_llama(tmp_path / "mixtral", make_decoder("mixtral"))
    common = ["--do_train", "--do_eval", "--max_steps=5", "--logging_steps=1", "--learning_rate=1e-3", "--device=cpu"]
    common += ["--report_to=none", "--adam_epsilon=1e-4", "--model_name_or_path", tiny_llama, "--max_train_samples=17"]
    jobs = {}
    for name, data, *flags in [
        ("sft", instructions, "--model_name", mixture, "--router_aux_loss_coef=0", "--max_shapes=1"),
        ("dpo", pairs, "--gradient_checkpointing"),
    ]:
        files = ["--train_file", data / "train.json", "--validation_file", data / "test.json"]
        jobs[name] = ["gaudi-llm", name, *common, *files, *flags]
    flags = {"fsdp": FSDP, "ddp": [], "zero2": ["--deepspeed=zero2"], "zero3": ["--deepspeed=zero3"]}
    commands = {
        f"{way}-{name}": [*command, *flags[way], "--per_device_train_batch_size=2"]
        for way in ways.split()
        for name, command in jobs.items()
    }
    run_ranks(tmp_path, commands)
    for name, command in jobs.items():
        run_here([*command, "--per_device_train_batch_size=4"], tmp_path / name)
        for way in ways.split():
            shared, alone = Output(tmp_path / f"{way}-{name}"), Output(tmp_path / name)
            assert_same_run(shared, alone)
            assert shared.logged("rewards/margins") == pytest.approx(alone.logged("rewards/margins"), abs=1e-4)

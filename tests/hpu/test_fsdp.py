"""FSDP on the simulated Gaudi."""

import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import transformers

from gaudi_core.runtime.world import World, free_port
from tests.launching import fsdp_file, listed, write_json
from tests.llamas import alpaca_prompt, make_llama, make_rows, make_tokenizer, write_llama, write_rows
from tests.ranks.test_agreement import recipes  # noqa: F401 - a fixture
from tests.recomputing import assert_same_adapters, with_and_without
from tests.simulation import MODES, SIXTY_STEPS, Running, simulated, static_faults
from tests.support import Output, assert_identical, assert_same_run, thorough

pytestmark = simulated

PUBLISHED = """gaudi-llm lora --world_size 2 --model_name_or_path {} --dataset_name {} --bf16 True --output_dir out
--max_seq_len 128 --gradient_checkpointing --per_device_train_batch_size 5 --save_strategy no --learning_rate 0.0018
--warmup_ratio 0.03 --lr_scheduler_type constant --logging_steps 1 --dataset_concatenation --do_train --use_habana
--throughput_warmup_steps 3 --lora_rank 4 --lora_target_modules q_proj v_proj k_proj o_proj --attn_softmax_bf16 True
--validation_split_percentage 4 --use_lazy_mode False --fsdp_config {} --fsdp auto_wrap --num_train_epochs 2
--eval_strategy epoch --per_device_eval_batch_size 1 --eval_delay 2 --do_eval --pipelining_fwd_bwd False
--use_fused_rope False --torch_compile_backend hpu_backend --torch_compile --gradient_accumulation_steps 2
--attn_implementation gaudi_fused_sdpa --flash_attention_causal_mask True"""
WITH_PEAK = """import runpy, sys
runpy.run_module(sys.argv[1], run_name="__main__")
print(sys.modules["torch"].hpu.max_memory_allocated())"""


def simulate(folder, commands, ranks):
    """Each of `commands`, as for `listed`. Returns the first rank's simulation."""
    words, port = [sys.executable, "-c", WITH_PEAK, *listed(folder, commands)], str(free_port())
    places = [World(rank, ranks, rank, ranks).variables() if ranks > 1 else {} for rank in range(ranks)]
    started = [Running(folder / f"rank-{at}", words, MASTER_PORT=port, **place) for at, place in enumerate(places)]
    with ThreadPoolExecutor(ranks) as pool:
        first, *_ = pool.map(Running.result, started)
    assert (first.report["cpu_fallbacks"], first.report["doubts"]) == (0, [])
    return first


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("eager", "lora"),
        pytest.param("eager", "classify asr swin", marks=pytest.mark.thorough),
        pytest.param("compile", "lora asr swin", marks=pytest.mark.thorough),
    ],
)
def test_two_ranks_match_one_and_resume_exactly(recipes, tmp_path, mode, names):  # noqa: F811
    flags = ["--device=hpu", *MODES[mode], "--max_shapes=1", "--save_steps=2"]
    alone = {name: [*recipes[name], *flags, "--per_device_train_batch_size=4"] for name in names.split()}
    commands = {name: [*each, "--fsdp=auto_wrap", "--per_device_train_batch_size=2"] for name, each in alone.items()}
    for name in alone:
        commands[f"{name}-resumed"] = [*commands[name], "--resume_from_checkpoint", tmp_path / name / "checkpoint-2"]
    simulate(tmp_path, commands, ranks=2)
    simulate(tmp_path / "alone", alone, ranks=1)
    for name in alone:
        shared, single = Output(tmp_path / name), Output(tmp_path / "alone" / name)
        assert (shared.run["mode"], shared.run["kernels"]["optimizer"]) == (mode, "FusedAdamW")
        assert (shared.run["fallbacks"], shared.run["fsdp"]["reshards_after_forward"]) == ([], True)
        assert_same_run(shared, single)
        assert shared.logged("grad_norm") == pytest.approx(single.logged("grad_norm"), rel=1e-3)
        assert_identical(Output(tmp_path / f"{name}-resumed"), shared)


@pytest.mark.thorough
def test_the_published_70b_command_learns(tiny_llama, tmp_path):
    write_rows(tmp_path / "alpaca" / "train.json", make_rows(250, seed=0))
    words = PUBLISHED.format(tiny_llama, tmp_path / "alpaca", write_json(tmp_path / "fsdp.json", fsdp_file())).split()
    report, output = Running(tmp_path, words, cold=True).result().report, Output(tmp_path / "out")
    assert (report["cpu_fallbacks"], report["doubts"], output.run["fallbacks"]) == (0, [], [])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    ids = make_tokenizer()([alpaca_prompt(make_rows(9, seed=1)[1])], return_tensors="pt").input_ids
    before = model(ids, labels=ids).loss.item()
    assert peft.PeftModel.from_pretrained(model, output.path)(input_ids=ids, labels=ids).loss.item() < before - 0.1


@pytest.mark.parametrize("case", [thorough("lora"), thorough("classify")])
def test_two_compiled_ranks_are_static(lora_on_hpu, on_hpu, case):
    flags = [*SIXTY_STEPS, "--bf16", "--world_size=2", "--fsdp=full_shard", "--per_device_train_batch_size=2"]
    if case == "lora":
        running = lora_on_hpu(case, *flags, "--fp8", "--gradient_checkpointing", "--gradient_accumulation_steps=2")
    else:
        running = on_hpu(case, *flags)
    simulation, output = running()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert min(simulation.compiled_calls) > 0
    assert output.logged("loss")[-1] < output.logged("loss")[0]


@pytest.mark.thorough
def test_a_compiled_block_recomputes_with_the_same_masks(tiny_llama, instructions, tmp_path):
    commands = with_and_without(tiny_llama, instructions)
    commands = {name: [*each, "--deepspeed=", "--fsdp=full_shard"] for name, each in commands.items()}
    assert_same_adapters(tmp_path, simulate(tmp_path, commands, ranks=2))


@pytest.mark.thorough
def test_a_frozen_model_is_never_whole_on_a_card(recipes, tmp_path):  # noqa: F811
    model = make_llama(hidden_size=128, intermediate_size=1024, num_hidden_layers=32)
    flags = ["--model_name_or_path", write_llama(tmp_path / "base", model), "--device=hpu", *MODES["eager"]]
    flags += ["--fsdp=full_shard", "--gradient_checkpointing", "--lora_rank=2", "--max_steps=2", "--save_steps=1"]
    flags += ["--per_device_train_batch_size=1", "--per_device_eval_batch_size=1", "--max_eval_samples=2"]
    peak = float(simulate(tmp_path, {"out": [*recipes["lora"], *flags]}, ranks=2).stdout.split()[-1])
    print("Peak over the weights:", share := peak / sum(weight.nbytes for weight in model.parameters()))
    assert 0.5 < share < 0.8


def test_lazy_mode_is_refused(lora_on_hpu):
    running = lora_on_hpu("lazy", "--do_train", "--fsdp=auto_wrap", "--use_lazy_mode", WORLD_SIZE="2", RANK="0")
    simulation, _ = running(code=2)
    assert "--fsdp does not work in lazy mode" in simulation.stderr

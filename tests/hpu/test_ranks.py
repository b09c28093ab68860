"""Several processes, and DeepSpeed, on the simulated Gaudi."""

import re
import sys

import peft
import pytest
import transformers

from tests.launching import launcher, listed, run, write_json, zero_file
from tests.llamas import alpaca_prompt, make_llama, make_rows, make_tokenizer, write_llama, write_rows
from tests.recomputing import assert_same_adapters, with_and_without
from tests.simulation import AROUND_THE_MODEL, MODES, SIXTY_STEPS, Running, simulated, static_faults
from tests.support import Output

pytestmark = simulated

PUBLISHED = """gaudi-llm lora --use_deepspeed --world_size 2
--model_name_or_path {} --deepspeed {} --dataset_name {} --bf16 True
--output_dir out --num_train_epochs 2 --max_seq_len 128 --per_device_train_batch_size 10
--per_device_eval_batch_size 1 --gradient_checkpointing --eval_strategy epoch --eval_delay 2 --save_strategy no
--learning_rate 0.0018 --warmup_ratio 0.03 --lr_scheduler_type cosine --logging_steps 1 --dataset_concatenation
--attn_softmax_bf16 True --do_train --do_eval --use_habana --use_lazy_mode --pipelining_fwd_bwd
--throughput_warmup_steps 3 --lora_rank 4 --lora_target_modules q_proj v_proj k_proj o_proj
--validation_split_percentage 4 --use_flash_attention True --flash_attention_causal_mask True --fp8 True"""


@pytest.mark.parametrize("device", ["hpu", pytest.param("cpu", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_the_published_70b_command_learns(tiny_llama, tmp_path, device):
    write_rows(tmp_path / "alpaca" / "train.json", make_rows(250, seed=0))
    words = PUBLISHED.format(tiny_llama, write_json(tmp_path / "L3.json", zero_file("L3")), tmp_path / "alpaca").split()
    if device == "cpu":
        run([*words, "--device", "cpu"], tmp_path)
    else:
        report = Running(tmp_path, words, cold=True, PT_HPU_MAX_COMPOUND_OP_SIZE="10").result().report
        assert (report["missing_mark_steps"], report["cpu_fallbacks"], report["doubts"]) == ([], 0, [])
        # DeepSpeed's prefetching changes one graph in step 3, and step 5 has the epoch's short batch.
        assert [step["new_graphs"] for step in report["steps"][2:4] + report["steps"][5:]] == [1] + [0] * 6
    output, rows = Output(tmp_path / "out"), make_rows(9, seed=1)
    if device == "hpu":
        assert (output.run["kernels"]["linear"], output.run["precision"], output.run["fallbacks"]) == (
            "fp8_gemm_v2",
            "bf16",
            [],
        )
    assert output.logged("loss")[-1] < output.logged("loss")[0] - 0.1
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    ids = make_tokenizer()([alpaca_prompt(rows[1])], return_tensors="pt").input_ids
    before = model(ids, labels=ids).loss.item()
    assert peft.PeftModel.from_pretrained(model, output.path)(input_ids=ids, labels=ids).loss.item() < before - 0.1


def test_zero_2_leaves_fp8_weights_as_they_are(lora_on_hpu):
    flags = [
        "--do_train",
        "--max_steps=2",
        "--logging_steps=1",
        "--use_lazy_mode",
        "--bf16",
        "--fp8",
        "--lora_dropout=0",
    ]
    runs = [lora_on_hpu(way or "plain", *flags, f"--deepspeed={way}") for way in ("", "zero2")]
    (_, plain), (simulation, sharded) = (each() for each in runs)
    assert simulation.report["doubts"] == []
    assert sharded.logged("loss") == pytest.approx(plain.logged("loss"), rel=0.02)


@pytest.mark.thorough
def test_under_zero_3_a_compiled_block_recomputes_with_the_same_masks(tiny_llama, instructions, tmp_path):
    words = listed(tmp_path, with_and_without(tiny_llama, instructions))
    assert_same_adapters(tmp_path, Running(tmp_path, [sys.executable, "-m", *words]).result())


def test_our_timers_wait_for_the_device_less_often(lora_on_hpu, tmp_path):
    timers = {"throughput": {"synchronized": True}}
    waits = {"ours": {}, "theirs": {"timers": timers}}
    flags = ["--do_train", "--max_steps=8", "--save_strategy=no", "--use_lazy_mode", "--bf16", "--deepspeed"]
    runs = [
        lora_on_hpu(name, *flags, write_json(tmp_path / f"{name}.json", content | {"zero_optimization": {"stage": 3}}))
        for name, content in waits.items()
    ]
    ours, theirs = (run()[0] for run in runs)
    assert max(ours.each_step("host_syncs")[3:]) < min(theirs.each_step("host_syncs")[3:])
    assert set(ours.each_step("host_syncs")[2:]) == {1}  # DeepSpeed's own look at the norm


@pytest.mark.thorough
def test_two_ranks_with_graphs_are_static(on_hpu):
    flags = [*SIXTY_STEPS, *MODES["graphs"], "--world_size=2", "--per_device_train_batch_size=2"]
    flags += ["--max_length_seconds=0.4", "--attention_mask", "False", "--gaudi_config_name=Habana/wav2vec2"]
    simulation, output = on_hpu("graphs", *flags, "--gradient_accumulation_steps=2")()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert (output.run["kernels"]["training"], output.run["world_size"]) == ("HPU graphs", 2)


@pytest.mark.thorough
def test_two_compiled_ranks_are_static(lora_on_hpu):
    simulation, output = lora_on_hpu(
        "compile", *SIXTY_STEPS, "--bf16", "--world_size=2", "--per_device_train_batch_size=3"
    )()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {AROUND_THE_MODEL + 2 * 3}  # two blocks and the head


@pytest.mark.parametrize("mode", ["lazy", "compile"])
@pytest.mark.thorough
def test_each_stage_follows_ddp(tiny_model, tiny_vit, tiny_llama, speech, images, instructions, tmp_path, mode):
    recipes = {
        "asr": ["gaudi-audio", "asr", "--model_name", tiny_model, "--train_dir", speech / "train", "--layerdrop=0.3"],
        "vit": ["gaudi-vision", "classify", "--model_name", tiny_vit, "--train_dir", images / "train"],
        "lora": ["gaudi-llm", "lora", "--model_name", tiny_llama, "--train_file", instructions / "train.json"],
    }
    if mode == "compile":
        recipes = {"lora": [*recipes["lora"], "--gradient_checkpointing"]}
    offloaded = write_json(tmp_path / "W3.json", zero_file("W3") | {"scheduler": {}})
    ways = {"ddp": "", "zero2": "zero2", "zero3": "zero3", **({"offloaded": offloaded} if mode == "lazy" else {})}
    flags = ["--do_train", "--max_steps=4", "--logging_steps=1", "--bf16", "--learning_rate=1e-3", *MODES[mode]]
    flags += ["--use_habana", "--report_to=none", "--max_shapes=1", "--weight_decay=0.01"]
    commands = {
        f"{way}-{name}": [*words, *flags, f"--deepspeed={file}"]
        for way, file in ways.items()
        for name, words in recipes.items()
    }
    report = Running(tmp_path, [*launcher("torchrun", 2), *listed(tmp_path, commands)], cold=True).result().report
    assert (report["missing_mark_steps"], report["cpu_fallbacks"], report["doubts"]) == ([], 0, [])
    for key in commands:
        expected = Output(tmp_path / f"ddp-{key.partition('-')[2]}").logged("loss")
        assert Output(tmp_path / key).logged("loss") == pytest.approx(expected, rel=0.02), key


def test_the_memory_estimate_is_near_and_below_the_peak(lora_on_hpu, tmp_path):
    # Few heads, because the simulated FusedSDPA keeps the scores, which a card's does not.
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 6}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    flags = ["--model_name_or_path", write_llama(tmp_path / "base", make_llama(**sizes)), "--do_train", "--max_steps=2"]
    flags += ["--bf16", "--use_lazy_mode", "--dataset_concatenation", "--max_seq_length=128", "--save_strategy=no"]
    patch = """
def after_start():
    import atexit, torch
    from gaudi_llm.commands import tuning as recipe
    from gaudi_core.training.memory import Setup
    def show(estimate, args, *_, **__):
        print("estimate", estimate(Setup(8, 2, recomputes=args.gradient_checkpointing)))
    recipe.check_fit = show
    atexit.register(lambda: print("peak", torch.hpu.max_memory_allocated()))
"""
    shares = []
    for running in [lora_on_hpu(each, *flags, f"--gradient_checkpointing={each}", patch=patch) for each in "01"]:
        estimate, peak = map(float, re.findall(r"^(?:estimate|peak) (.*)", running()[0].stdout, re.MULTILINE))
        shares.append(estimate / peak)
    assert 0.5 < min(shares) <= max(shares) <= 1, shares

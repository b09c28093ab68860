"""Several ranks, under DDP and each ZeRO stage, end where one process does.

Each test makes one launch and then checks all its runs, so that a parallel test run never launches twice.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.audio_families import write_family
from tests.launching import run_here, run_ranks, write_json
from tests.llamas import make_llama, write_llama
from tests.pictures import make_classifier, write_classifier
from tests.support import (
    NO_DROPOUT,
    NO_RANDOMNESS,
    STORED,
    Output,
    assert_identical,
    assert_same_run,
    thorough,
    write_saws,
)

pytestmark = pytest.mark.slow

# With the defaults, ZeRO-3 would keep weights as small as these whole.
SHARDS_ALL = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


@pytest.fixture
def recipes(tiny_model, tiny_llama, sounds, speech, images, instructions, tmp_path):
    """Without dropout. The rows do not fill the last update, so that one rank has none."""

    def folders(data):
        return ["--train_dir", data / "train", "--validation_dir", data / "test"]

    swin = write_classifier(tmp_path / "start", make_classifier("swin", drop_path_rate=0.0))
    audio = ["--model_name_or_path", tiny_model, *NO_DROPOUT, "--layerdrop=0.5"]
    text = ["--train_file", instructions / "train.json", "--validation_file", instructions / "test.json"]
    commands = {
        "classify": ["gaudi-audio", "classify", *audio, *folders(sounds), "--no_freeze_feature_encoder"],
        "asr": ["gaudi-audio", "asr", *audio, *folders(speech), "--final_dropout=0"],
        "swin": ["gaudi-vision", "classify", "--model_name_or_path", swin, *folders(images)],
        "lora": ["gaudi-llm", "lora", "--model_name_or_path", tiny_llama, *text, "--lora_dropout=0"],
    }
    common = ["--device=cpu", "--report_to=none", "--do_train", "--do_eval", "--max_train_samples=9", "--max_steps=5"]
    common += ["--learning_rate=1e-3", "--adam_epsilon=1e-4", "--weight_decay=0.1", "--max_grad_norm=0.5"]
    return {name: [*command, *common, "--logging_steps=1"] for name, command in commands.items()}


@pytest.fixture
def strategies(tmp_path):
    zero3 = write_json(tmp_path / "zero3.json", {"zero_optimization": SHARDS_ALL})
    return {"ddp": [], "zero1": ["--deepspeed=zero1"], "zero2": ["--deepspeed=zero2"], "zero3": ["--deepspeed", zero3]}


# Our code treats stages 1 and 2 alike.
EACH_WAY = pytest.mark.parametrize("ways", ["ddp zero2 zero3", thorough("zero1")])


@EACH_WAY
def test_two_ranks_at_half_the_batch_end_with_the_same_weights(recipes, strategies, tmp_path, ways):
    strategies = {way: strategies[way] for way in ways.split()}
    bloom = write_llama(tmp_path / "bloom", make_llama(transformers.BloomConfig))
    recipes["recomputed"] = [*recipes["lora"], "--gradient_checkpointing", "--fp8", "--gradient_accumulation_steps=2"]
    recipes["stock"] = [
        *recipes["lora"],
        "--model_name_or_path",
        bloom,
        "--tokenizer_name",
        write_llama(tmp_path / "t"),
    ]
    commands = {
        f"{strategy}-{name}": [*command, *flags, "--per_device_train_batch_size=2"]
        for strategy, flags in strategies.items()
        for name, command in recipes.items()
    }
    result = run_ranks(tmp_path, commands)
    assert result.stdout.count("***** train metrics") == result.stderr.count("Device: CPU") == len(commands)
    for name, command in recipes.items():
        run_here([*command, "--per_device_train_batch_size=4"], tmp_path / name)
        alone = Output(tmp_path / name)
        for strategy in strategies:
            print(strategy, name)
            shared = Output(tmp_path / f"{strategy}-{name}")
            assert_same_run(shared, alone)
            assert shared.logged("grad_norm") == pytest.approx(alone.logged("grad_norm"), rel=1e-3)
            assert (shared.run["world_size"], shared.run["kernels"].get("encoder")) == (
                2,
                alone.run["kernels"].get("encoder"),
            )
            for key in ("num_input_tokens_seen", "epoch"):
                assert shared.json("trainer_state.json")[key] == alone.json("trainer_state.json")[key]


@EACH_WAY
def test_a_resume_is_bit_identical_and_the_best_weights_come_back(recipes, strategies, tmp_path, ways):
    strategies = {way: strategies[way] for way in ways.split()}
    dropout = {"asr": ["--hidden_dropout=0.2"], "lora": ["--lora_dropout=0.2"]}
    commands = {}
    for strategy, flags in strategies.items():
        for name, rates in dropout.items():
            key, command = f"{strategy}-{name}", [*recipes[name], *flags, *rates, "--per_device_train_batch_size=2"]
            commands[key] = [*command, "--save_steps=2"]
            commands[f"{key}-resumed"] = [*command, "--resume_from_checkpoint", tmp_path / key / "checkpoint-2"]
        commands[f"{strategy}-best"] = [*recipes["swin"], *flags, "--eval_strategy=steps", "--load_best_model_at_end"]
        commands[f"{strategy}-best"] += ["--greater_is_better"]
    run_ranks(tmp_path, commands)
    for key in (key for key in commands if key.endswith("-resumed")):
        whole, resumed = Output(tmp_path / key.removesuffix("-resumed")), Output(tmp_path / key)
        assert_identical(resumed, whole)
    for strategy in strategies:
        output = Output(tmp_path / f"{strategy}-best")
        state = output.json("trainer_state.json")
        assert state["best_global_step"] < 5
        assert output.results["eval_loss"] == state["best_metric"]
        torch.testing.assert_close(
            output.weights, Output(output.path / f"checkpoint-{state['best_global_step']}").weights
        )


@pytest.mark.thorough
def test_fp16_adapters_and_dropped_layers_train_under_zero(recipes, strategies, tiny_model, tmp_path):
    commands = {}
    resnet = make_classifier("resnet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    half = ["--fp16", "--deepspeed", write_json(tmp_path / "fp16.json", {"fp16": {"initial_scale_power": 4}})]
    commands["fp16-lora"] = [*recipes["lora"], *half]
    commands["fp16-resnet"] = [*recipes["swin"], *half, "--model_name", write_classifier(tmp_path / "resnet", resnet)]
    commands["adapter"] = [*recipes["asr"], *strategies["zero2"], "--add_adapter", "--ctc_zero_infinity"]
    commands["dropped"] = [*recipes["classify"], *strategies["zero3"], "--layerdrop=1", "--weight_decay=0"]
    run_ranks(tmp_path, commands)
    for key in ("fp16-lora", "fp16-resnet"):
        assert Output(tmp_path / key).run["precision"] == "fp16"
        assert Output(tmp_path / key).logged("loss")[-1] < Output(tmp_path / key).logged("loss")[0]
    assert Output(tmp_path / "adapter").run["fallbacks"] == []
    start, dropped = Output(tiny_model).weights, Output(tmp_path / "dropped").weights
    changed = {name for name in start if not torch.equal(start[name], dropped[f"wav2vec2.{name}"])}
    assert changed
    assert not any(name.startswith("encoder.layers.") for name in changed)


@pytest.mark.thorough
def test_other_audio_families_end_with_the_same_weights_when_sharded(recipes, strategies, tmp_path):
    ways = {"ddp": [], "zero3": strategies["zero3"], "fsdp": ["--fsdp", "full_shard auto_wrap"]}
    own = {"wavlm": ["--gradient_checkpointing"], "mms": ["--target_language=rus"], "w2v-bert": []}
    for family, flags in own.items():
        model = write_family(tmp_path / f"{family}-start", family, conformer_conv_dropout=0.0)
        flags[:0] = [*recipes["asr"], "--model_name_or_path", model]
    halved = "--per_device_train_batch_size=2"
    run_ranks(tmp_path, {f"{way}-{name}": [*own[name], *ways[way], halved] for way in ways for name in own})
    for name, command in own.items():
        run_here([*command, "--per_device_train_batch_size=4"], tmp_path / name)
        for way in ways:
            assert_same_run(Output(tmp_path / f"{way}-{name}"), Output(tmp_path / name))
    for way in ways:
        adapter = load_file(tmp_path / f"{way}-mms" / "adapter.rus.safetensors")
        torch.testing.assert_close(adapter, {name: Output(tmp_path / f"{way}-mms").weights[name] for name in adapter})


def test_stored_deepspeed_checkpoints_of_format_1_resume(tmp_path):
    start = [
        "gaudi-audio",
        "classify",
        "--device=cpu",
        "--report_to=none",
        *NO_RANDOMNESS,
        *write_saws(tmp_path / "saws"),
    ]
    commands = {}
    for stage in ("zero2", "zero3"):
        folder = STORED / f"format-1-{stage}" / "checkpoint-2"
        commands[stage] = [*start, "--deepspeed", stage, "--model_name_or_path", folder]
        commands[stage] += ["--resume_from_checkpoint", folder]
    result = run_ranks(tmp_path, commands)
    assert result.stderr.count("after step 2 of 4") == 2
    for stage in commands:
        expected = Output(STORED / f"format-1-{stage}").weights
        torch.testing.assert_close(Output(tmp_path / stage).weights, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("ranks", "rows"), [pytest.param(3, 22, marks=pytest.mark.thorough), (2, 1)])
@pytest.mark.thorough
def test_evaluation_does_not_depend_on_the_ranks(
    recipes, strategies, speech, images, instructions, tmp_path, ranks, rows
):
    data = {"asr": ["--validation_dir", speech / "train"], "swin": ["--validation_dir", images / "train"]}
    data["lora"] = ["--validation_file", instructions / "train.json"]
    evaluations = {}
    for name, source in data.items():
        run_here([*recipes[name], "--max_train_samples=32"], tmp_path / f"model-{name}")
        evaluations[name] = [*recipes[name], *source, "--do_train=False", f"--max_eval_samples={rows}"]
        evaluations[name] += ["--model_name_or_path", tmp_path / f"model-{name}", "--per_device_eval_batch_size=3"]
        run_here(evaluations[name], tmp_path / name)
    ways = {"plain": [], "static": ["--max_shapes=2"], "zero3": strategies["zero3"]}
    commands = {f"{name}-{way}": [*each, *flags] for way, flags in ways.items() for name, each in evaluations.items()}
    run_ranks(tmp_path, commands, ranks)
    for key in commands:
        shared, alone = Output(tmp_path / key), Output(tmp_path / key.partition("-")[0])
        assert shared.results["eval_samples"] == rows
        for metric in {"eval_loss", "eval_accuracy", "eval_wer", "eval_cer"} & alone.results.keys():
            assert shared.results[metric] == pytest.approx(alone.results[metric], rel=1e-5), key
        for table in alone.path.glob("*.csv"):
            assert shared.table(table.name) == alone.table(table.name)


@pytest.mark.thorough
def test_a_zero2_checkpoint_resumes_whatever_names_its_blocks_had(recipes, tmp_path):
    command = [*recipes["lora"], "--deepspeed=zero2", "--save_steps=2"]
    run_ranks(tmp_path, {"whole": command})
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    saved = torch.load(file := checkpoint / "deepspeed" / "mp_rank_00_model_states.pt", weights_only=False)
    saved["module"] = {name.replace(".self_attn", ".layer.self_attn"): each for name, each in saved["module"].items()}
    torch.save(saved, file)
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(
        json.dumps({key: manifest[key] for key in manifest.keys() - {"checksums"}})
    )
    run_ranks(tmp_path, {"resumed": [*command, "--resume_from_checkpoint", checkpoint]})
    assert Output(tmp_path / "resumed").results["eval_loss"] == Output(tmp_path / "whole").results["eval_loss"]

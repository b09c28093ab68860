"""The recipes keep clear of the bridge's traps, which tests/sim/test_traps.py shows."""

import json
import sys

import pytest
import torch
import transformers

from tests.decoders import make_decoder
from tests.launching import listed
from tests.llamas import make_llama, write_llama
from tests.simulation import AROUND_THE_MODEL, SIXTY_STEPS, Running, run_script, simulated, static_faults
from tests.support import Output, assert_identical, thorough, tiny_config, write_model

pytestmark = simulated


def run_all(folder, commands, *flags):
    """In one process, which saves its start-up."""
    commands = {name: [*words, "--use_habana", "--report_to=none", *flags] for name, words in commands.items()}
    return Running(folder, [sys.executable, "-m", *listed(folder, commands)]).result()


def distance(first, second, start):
    """Between two runs' weights, as a share of how far training moved the second."""
    flat = [torch.cat([each[name].flatten() for name in second]) for each in (first, second, start)]
    return float((flat[0] - flat[1]).norm() / (flat[1] - flat[2]).norm())


@pytest.mark.parametrize("recipe", ["lora", *map(thorough, ("wav2vec2", "qwen3", "swin"))])
def test_compiled_dropout_is_the_same_when_recomputed_and_when_resumed(
    recipe, tiny_llama, tiny_model, tiny_swin, instructions, sounds, images, tmp_path
):
    lora = ["gaudi-llm", "lora", "--train_file", instructions / "train.json", "--lora_dropout=0.3", "--model_name"]
    words = {
        "lora": [*lora, tiny_llama],
        "qwen3": [*lora, write_llama(tmp_path / "base", make_llama(transformers.Qwen3Config, head_dim=8))],
        "wav2vec2": ["gaudi-audio", "classify", "--train_dir", sounds / "train", "--model_name", tiny_model],
        "swin": ["gaudi-vision", "classify", "--train_dir", images / "train", "--model_name", tiny_swin],
    }[recipe]
    commands = {
        "start": [*words, "--learning_rate=0", "--torch_compile=False"],
        "plain": words,
        "recomputed": [*words, "--gradient_checkpointing"],
        "resumed": [*words, "--resume_from_checkpoint", tmp_path / "plain" / "checkpoint-1"],
    }
    commands = {name: [*each[:2], "--learning_rate=1e-2", *each[2:]] for name, each in commands.items()}
    simulation = run_all(tmp_path, commands, "--do_train", "--max_steps=3", "--save_steps=1", "--max_shapes=1")
    start, plain, recomputed, resumed = (Output(tmp_path / name) for name in commands)
    assert simulation.report["mode"] == "compile"
    assert distance(recomputed.weights, plain.weights, start.weights) <= 0.02
    assert_identical(resumed, plain)


@pytest.mark.thorough
def test_recompute_in_gaudi_trainer_keeps_the_masks(tmp_path):
    def start(name, **options):
        options |= {"kind": "bert", "dropout": 0.3, "use_habana": True, "max_steps": 3, "max_shapes": 1}
        return Running(tmp_path / name, [sys.executable, "-m", "tests.text_models", json.dumps(options)])

    runs = {
        "recomputed": start("recomputed", gradient_checkpointing=True),
        "plain": start("plain"),
        "start": start("start", learning_rate=0, torch_compile=False),
    }
    assert [run.result().report["mode"] for run in runs.values()] == ["compile", "compile", "eager"]
    assert distance(*(Output(tmp_path / name / "out").weights for name in runs)) <= 0.02


@pytest.mark.thorough
def test_the_compiled_graphs_do_not_grow_with_the_layers_that_layerdrop_gates(on_hpu, tmp_path):
    """With a weighted sum, dropped layers are gated also where the blocks are compiled apart."""
    models = [
        write_model(tmp_path / f"{depth}-layers", tiny_config(num_hidden_layers=depth, use_weighted_layer_sum=True))
        for depth in (2, 6)
    ]
    flags = ["--do_train", "--max_steps=6", "--max_shapes=1", "--layerdrop=0.3", "--save_strategy=no"]
    flags += ["--use_regional_compilation"]
    runs = [on_hpu(f"run-{model.name}", *flags, "--model_name_or_path", model) for model in models]
    shallow, deep = (run()[0].report["graphs"] for run in runs)
    assert shallow == deep


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("MistralConfig", {}),
        pytest.param("MptConfig", {"hidden_size": 48, "num_attention_heads": 12}, marks=pytest.mark.thorough),
    ],
    ids=["rope", "alibi"],
)
def test_a_stock_model_counts_positions_exactly_in_bf16(tmp_path, kind, sizes):
    model = make_llama(getattr(transformers, kind), max_position_embeddings=1024, **sizes)
    folder = write_llama(tmp_path / "base", model)
    source = f"""
        import torch, gaudi_core, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
        rows = [{{"input_ids": torch.randint(400, (1024,), generator=torch.Generator().manual_seed(0))}}]
        expected = model(rows[0]["input_ids"][None]).logits.detach()
        args = gaudi_core.GaudiTrainingArguments(use_habana=True, bf16=True)
        found = torch.from_numpy(gaudi_core.GaudiTrainer(model, args=args).predict(rows).predictions)
        print(float((found - expected).norm() / expected.norm()))
    """
    assert float(run_script(tmp_path, source, lazy=False).stdout) < 0.05


UNPACKABLE = """
def after_start():
    from gaudi_llm.models import selfcheck
    selfcheck._examine = None
"""
ATTENTIONS = {"": "PyTorch attention", "eager": "plain attention", "gaudi_fused_sdpa": "FusedSDPA"}


@pytest.mark.parametrize("kinds", [["gaudi_fused_sdpa"], thorough(list(ATTENTIONS))])
@pytest.mark.thorough
def test_a_stock_decoder_is_compiled_and_static_and_gets_the_attention_that_is_asked_for(
    lora_on_hpu, lora, tmp_path, kinds
):
    qwen3 = write_llama(tmp_path / "base", make_decoder("qwen3"))
    flags = [*SIXTY_STEPS, "--model_name_or_path", qwen3, "--lora_dropout=0", "--adam_epsilon=1e-12"]
    flags += ["--learning_rate=1e-3", "--max_shapes=2"]
    runs = [
        lora_on_hpu(kind or "default", *flags, *[f"--attn_implementation={kind}"] * bool(kind), patch=UNPACKABLE)
        for kind in kinds
    ]
    on_cpu, ops = lora(*flags), set()
    for run, kind in zip(runs, kinds, strict=True):
        simulation, output = run()
        assert static_faults(simulation) == []
        assert simulation.compiled_calls == {AROUND_THE_MODEL + 4}
        assert output.run["kernels"]["attention"] == ATTENTIONS[kind]
        assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
        ops.add(simulation.report["work"][-1]["ops"])
    assert len(ops) == len(kinds)

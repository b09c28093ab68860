"""Every family of decoders, through the commands: its targets, its narrow weights, and YaRN."""

import json

import pytest
import torch
import transformers

from gaudi_llm.arguments import AdapterArguments
from gaudi_llm.models.anatomy import linear_layers
from gaudi_llm.models.targets import choose_targets
from tests.adapting import answer, assert_merges, assert_scores, load_stock
from tests.decoders import FAMILIES, make_decoder
from tests.llamas import write_llama
from tests.support import thorough

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TRAIN = ["--do_train", "--do_eval", "--train_on_inputs=False", "--max_steps=2"]
FUSED = {"deepseek_v3": {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}} | {
    "phi3": {"qkv_proj"},
    "gpt2": {"c_attn"},
    "gpt_neox": {"query_key_value"},
}


def adapted(output):
    return {name.split(".")[-3] for name in output.weights}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_targets_are_the_queries_and_values(family):
    names = choose_targets(make_decoder(family), AdapterArguments())["target_modules"]
    assert {name.rpartition(".")[2] for name in names} == FUSED.get(family, {"q_proj", "v_proj"})


def test_a_model_without_attention_gets_the_layers_that_read_its_hidden_states():
    assert choose_targets(make_decoder("mamba"), AdapterArguments())["target_modules"] == ["in_proj"]


@pytest.mark.parametrize(("family", "router"), [("phimoe", "router"), ("qwen2_moe", "shared_expert_gate")])
def test_a_router_that_is_a_linear_layer_is_left_alone(family, router):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.CONFIG_MAPPING[family](num_hidden_layers=1))
    every = {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    assert every - linear_layers(model).keys() == {f"model.layers.0.mlp.{router}"}


@pytest.mark.parametrize("family", [each if each in ("gemma3", "qwen3_moe") else thorough(each) for each in FAMILIES])
def test_all_linear_takes_the_text_model_and_merges(lora, tmp_path, family, capsys):
    base = write_llama(tmp_path / "base", make_decoder(family))
    (base / "preprocessor_config.json").write_text("{}")
    output = lora(*TRAIN, "--model_name_or_path", base, "--lora_target_modules=all-linear")
    assert all(".layers." in name or ".h." in name for name in output.weights)
    assert not any(part in name for name in output.weights for part in ("vision", ".experts", "mlp.gate."))
    assert len(adapted(output)) >= 3
    assert_scores(output, load_stock(base, output.path))
    assert_merges(output.path, base, capsys)
    assert (tmp_path / "merged" / "preprocessor_config.json").exists() == (family == "gemma3")


@pytest.mark.parametrize(
    ("family", "flag"),
    [
        each if each in [("gpt2", "--load_in_4bit"), ("gemma3", "--fp8")] else thorough(*each)
        for each in ((family, flag) for family in FAMILIES for flag in ("--fp8", "--load_in_4bit"))
    ],
)
def test_narrow_weights_train_answer_and_merge(lora, tmp_path, family, flag, capsys):
    base = write_llama(tmp_path / "base", make_decoder(family))
    output = lora(*TRAIN, "--model_name_or_path", base, flag)
    assert adapted(output) == FUSED.get(family, {"q_proj", "v_proj"})
    assert not any("vision" in name for name in output.weights)
    wide = lora(*TRAIN, "--do_train=False", "--model_name_or_path", output.path, out="wide")
    assert 0 < abs(output.results["eval_loss"] / wide.results["eval_loss"] - 1) < (0.02 if flag == "--fp8" else 0.05)
    assert answer(capsys, output.path, flag)["text"]
    assert_merges(output.path, base, capsys)


@pytest.mark.thorough
@pytest.mark.parametrize("targets", ["all-linear", "gate_proj,up_proj,down_proj"])
def test_dense_layers_named_like_experts_are_adapted_alone(lora, tmp_path, targets):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 7}
    base = write_llama(tmp_path / "base", make_decoder("qwen2_moe", shared_expert_intermediate_size=16, **sizes))
    output = lora(*TRAIN, "--model_name_or_path", base, "--lora_target_modules", targets)
    assert "down_proj" in adapted(output)
    assert not any(".experts." in name for name in output.weights)
    assert_scores(output, load_stock(base, output.path))


@pytest.mark.parametrize(
    ("family", "declared"), [("llama", 32), thorough("qwen2", 32), thorough("qwen3", 256), thorough("gemma3_text", 32)]
)
def test_yarn_stretches_the_positions(lora, tmp_path, family, declared, capsys):
    """The config is as the models' cards tell users to write it."""
    base = write_llama(tmp_path / "base", make_decoder(family, max_position_embeddings=declared))
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]
    config["rope_scaling"] = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
    if family == "gemma3_text":
        config["rope_scaling"]["rope_type"] = config["rope_scaling"].pop("type")
        config["layer_types"] = ["sliding_attention", "full_attention"]
    (base / "config.json").write_text(json.dumps(config))
    output = lora(*TRAIN, "--model_name_or_path", base)
    assert_scores(output, load_stock(base, output.path))
    assert_merges(output.path, base, capsys)
    (tmp_path / "long.txt").write_text(" red" * 300)
    flags = ["--do_eval", "--model_name_or_path", base, "--validation_file", tmp_path / "long.txt"]
    lora(*flags, data=False, out="long", code=2)
    assert "the model has 256 positions" in capsys.readouterr().err

"""Every compiled block, and each of our models as a whole, is one graph.

Older torch gives up on more than the newest, and the simulator needs that one.
"""

import pytest
import torch
from torch._dynamo.utils import counters

from gaudi_audio.models import recognition
from gaudi_core.kernels.recompute import keep_attention_dropout
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.training import placement
from tests import decoders, llamas, support

pytestmark = [pytest.mark.model, pytest.mark.slow]

FLAGS = ["--do_train", "--do_eval", "--max_steps=1", "--max_train_samples=4", "--max_eval_samples=2", "--max_shapes=1"]
FLAGS += ["--torch_compile", "--torch_compile_backend=aot_eager", "--save_strategy=no", "--bf16"]
# Beside FusedSDPA, a block recomputes selectively. Each model has one of the ways in every run of the tests.
WAYS = ("kept", "recomputed", "selective")
USUAL = {"group-norm": "recomputed", "layer-norm": "selective", "llama": "selective", "llama in fp8": "recomputed"}
USUAL |= {"vit": "selective", "swin": "recomputed", "stock bloom": "recomputed", "qwen3_moe": "recomputed"}
USUAL_NAMES = {"vit"} if torch.__version__ >= "2.13" else set(USUAL)  # `make test-oldest` is the harder test
REGIONAL = {"layer-norm", "llama", "swin", "stock bloom"}
CASES = [
    pytest.param(name, way, regional, marks=[] if is_usual else pytest.mark.thorough)
    for name, usual in USUAL.items()
    for way in WAYS
    for regional in (False, True)
    for is_usual in [(way, regional) == (usual, name in REGIONAL) and name in USUAL_NAMES]
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize(("name", "way", "regional"), CASES)
def test_each_is_one_graph(request, monkeypatch, tmp_path, name, way, regional):
    """With dropout or stochastic depth wherever the model has it."""

    def compile_as_on_a_gaudi(module, blocks, runtime, original=placement._compile):
        original(module, blocks, runtime)
        for block in blocks if way == "selective" else ():
            keep_attention_dropout(block)

    monkeypatch.setattr(placement, "_compile", compile_as_on_a_gaudi)
    monkeypatch.setattr(CpuRuntime, "compiles_all", True)
    monkeypatch.setattr(
        recognition, "choose_ctc", lambda _: lambda log_probs, *_: log_probs.mean(dim=(0, 2))
    )  # torch's breaks
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)
    if name in support.FAMILIES:
        model = support.write_model(tmp_path / "model", support.tiny_config(**support.FAMILIES[name]))
        recipe, flags = "classify" if name == "group-norm" else "asr", ["--no_freeze_feature_encoder"]
    elif name in ("vit", "swin"):
        recipe, model, flags = "classify_images", request.getfixturevalue(f"tiny_{name}"), []
    else:
        family = name.removeprefix("stock ").removesuffix(" in fp8")
        model = llamas.write_llama(tmp_path / "model", decoders.make_decoder(family))
        recipe, flags = "lora", ["--lora_dropout=0.1", f"--fp8={'fp8' in name}"]
    flags += ["--model_name_or_path", model, f"--gradient_checkpointing={way != 'kept'}"]
    flags += [f"--use_regional_compilation={regional}"]
    output = request.getfixturevalue(recipe)(*FLAGS, *flags)
    assert output.run["mode"] == "compile"
    assert "stock" in name or output.run["fallbacks"] == []
    assert counters["stats"]["unique_graphs"] >= 2  # for training and for evaluation
    assert [why for why in counters["graph_break"] if not (regional and "run_blocks" in why)] == []

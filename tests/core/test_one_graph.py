"""Every compiled block of every static forward pass is one graph. Older torch gives up on more than the newest."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests import support

pytestmark = pytest.mark.model

FLAGS = ["--do_train", "--do_eval", "--max_steps=1", "--max_train_samples=4", "--max_eval_samples=2", "--max_shapes=1"]
FLAGS += ["--torch_compile", "--torch_compile_backend=aot_eager", "--save_strategy=no"]


@pytest.fixture(autouse=True)
def _whole_graphs(monkeypatch):
    plain = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *words, **options: plain(*words, **options | {"fullgraph": True}))
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize("recompute", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", ["group-norm", "layer-norm", "llama", "llama in fp8", "vit", "swin"])
def test_each_block_is_one_graph(request, tmp_path, name, recompute):
    """With dropout or stochastic depth wherever the model has it."""
    if name in support.FAMILIES:
        model = support.write_model(tmp_path / "model", support.tiny_config(**support.FAMILIES[name]))
        recipe, flags = "classify" if name == "group-norm" else "asr", ["--no_freeze_feature_encoder"]
    elif name.startswith("llama"):
        model = request.getfixturevalue("tiny_llama")
        recipe, flags = "lora", ["--lora_dropout=0.1", *["--fp8", "--bf16"] * ("fp8" in name)]
    else:
        recipe, model, flags = "classify_images", request.getfixturevalue(f"tiny_{name}"), []
    flags += ["--model_name_or_path", model, f"--gradient_checkpointing={recompute}"]
    output = request.getfixturevalue(recipe)(*FLAGS, *flags)
    assert (output.run["mode"], output.run["fallbacks"]) == ("compile", [])
    assert counters["stats"]["unique_graphs"] >= 2  # for training and for evaluation
    assert not counters["graph_break"]

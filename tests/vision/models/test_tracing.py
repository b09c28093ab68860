"""Each family is one graph. Older torch gives up on more than the newest, and the simulator needs that one."""

import pytest
import torch
from torch._dynamo.utils import counters

from gaudi_core.runtime.cpu import CpuRuntime
from tests.pictures import SIZES, make_classifier, write_classifier
from tests.support import thorough

pytestmark = pytest.mark.model

USUAL = ("resnet", "dinov2") if torch.__version__ < "2.13" else ()
FLAGS = ["--do_train", "--do_eval", "--max_steps=1", "--max_train_samples=4", "--max_eval_samples=2"]
FLAGS += ["--torch_compile", "--torch_compile_backend=aot_eager", "--save_strategy=no", "--gradient_checkpointing"]


@pytest.mark.parametrize("family", [each if each in USUAL else thorough(each) for each in SIZES])
def test_a_family_traces_whole(classify_images, monkeypatch, tmp_path, family):
    monkeypatch.setattr(CpuRuntime, "compiles_all", True)
    torch._dynamo.reset()
    counters.clear()
    output = classify_images(*FLAGS, "--model_name", write_classifier(tmp_path / "start", make_classifier(family)))
    torch._dynamo.reset()
    assert output.run["kernels"]["graphs"] == "one for the whole model"
    assert output.run["fallbacks"] == list(counters["graph_break"]) == []
    assert counters["stats"]["unique_graphs"] >= 2  # for training and for evaluation

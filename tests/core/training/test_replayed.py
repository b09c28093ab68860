"""The bookkeeping of a step in CUDA graphs, on a CPU. `tests/gpu` has the graphs themselves."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from gaudi_core.runtime import cuda_graphs
from gaudi_core.runtime.cpu import CpuRuntime
from tests.support import assert_identical, assert_same_run

STEPS = ["--do_train", "--max_steps=6", "--logging_steps=2", "--per_device_train_batch_size=5", "--weight_decay=0.1"]
STEPS += ["--max_shapes=3", "--save_steps=3"]


@pytest.fixture
def replay_by_calling(monkeypatch):
    """In place of a graph, the function runs on the graph's buffers."""

    def capture(graphs):
        graphs._graphs = {key: Mock(replay=call.run) for key, call in graphs._calls.items()}

    def start():
        monkeypatch.setattr(CpuRuntime, "replays_training", True)
        monkeypatch.setattr("gaudi_core.training.replayed.find_obstacle", lambda *_: None)  # dropout draws on the host
        monkeypatch.setattr(cuda_graphs.CudaGraphs, "capture", capture)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        for name in ("Stream", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, Mock())
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)

    return start


@pytest.mark.parametrize(("recipe", "batches"), [("lora", 1), ("classify", 2)])
def test_the_warm_up_leaves_no_trace_all_forms_are_planned_and_a_resume_is_exact(
    request, replay_by_calling, recipe, batches
):
    run, flags = request.getfixturevalue(recipe), [*STEPS, f"--gradient_accumulation_steps={batches}"]
    flags += ["--layerdrop=0"] * (recipe == "classify")  # a gated layer would draw other dropout masks
    plain = run(*flags, out="plain")
    replay_by_calling()
    output = run(*flags)
    assert (output.run["kernels"]["training"], output.run["fallbacks"]) == ("CUDA graphs", [])
    assert output.logged("grad_norm") == pytest.approx(plain.logged("grad_norm"), rel=1e-5)
    assert_same_run(output, plain)
    assert_identical(run(*flags, "--resume_from_checkpoint", output.path / "checkpoint-3", out="resumed"), output)


def test_the_flag_is_announced_without_a_gpu(lora, capsys):
    assert "training" not in lora("--do_train", "--max_steps=1", "--cuda_graphs").run["kernels"]
    assert "No effect without a GPU: --cuda_graphs." in capsys.readouterr().err

import random
import threading
from collections import UserDict

import habana_frameworks.torch as htorch
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.skipif(not htorch.utils.internal.is_lazy(), reason="HPU graphs need lazy mode")


def full(value, size=2):
    return torch.full((size,), float(value)).to("hpu")


def test_python_is_frozen_but_inputs_and_weights_are_live():
    weight, factors = full(1), [2, 100]
    graphed = torch.hpu.wrap_in_hpu_graph_func(lambda x: x * weight * factors.pop(0) if x[0].item() > 0 else -x)
    assert graphed(full(1)).tolist() == [2, 2]
    weight.add_(1)
    assert graphed(full(-3)).tolist() == [-12, -12]
    assert graphed(full(1), bypass_hpu_graphs=True).tolist() == [200, 200]


def test_host_draws_are_frozen_and_device_draws_are_fresh():
    def draw(x):
        return x + torch.rand(64).to("hpu") + random.random(), nn.functional.dropout(x, 0.5)

    graphed = torch.hpu.wrap_in_hpu_graph_func(draw)
    first, second = ([each.tolist() for each in graphed(full(1, 64))] for _ in range(2))
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_input_and_output_buffers_are_reused():
    graphed = torch.hpu.wrap_in_hpu_graph_func(lambda x: x + 1)
    first_input = full(1)
    first_output = graphed(first_input)
    graphed(full(5))
    assert (first_input.tolist(), first_output.tolist()) == ([5, 5], [6, 6])


def test_the_key_has_shapes_and_numbers_but_no_dtype_and_a_full_cache_runs_python():
    calls = []
    graphed = torch.hpu.wrap_in_hpu_graph_func(lambda x, n: calls.append(n) or x * n, max_graphs=3)
    assert graphed(full(1), 1).dtype == graphed(full(1).bfloat16(), 1).dtype == torch.float32
    for size, number in ((2, 2), (3, 2), (3, 2), (4, 3), (4, 3)):
        graphed(full(1, size), number)
    assert calls == [1, 2, 2, 3, 3]


def test_a_user_dict_is_not_copied():
    graphed = torch.hpu.wrap_in_hpu_graph_func(lambda batch: batch["x"] + 0)
    assert [graphed(UserDict(x=full(value)))[0].item() for value in (1, 2)] == [1, 1]


def test_a_capture_must_stay_on_its_stream():
    graph = torch.hpu.HPUGraph()
    graph.capture_begin()
    with pytest.raises(RuntimeError, match="graph Capture already in progress"):
        graph.capture_begin()
    with torch.hpu.stream(torch.hpu.Stream()):
        full(1).sin()
        for action in (htorch.core.mark_step, graph.capture_end):
            with pytest.raises(RuntimeError, match="Capture must end on the same stream it began on"):
                action()


def test_a_flush_from_another_thread_breaks_a_side_stream_capture():
    errors = []

    def prefetch():
        with pytest.raises(RuntimeError) as caught:
            htorch.core.mark_step()
        errors.append(str(caught.value))

    with torch.hpu.graph(torch.hpu.HPUGraph()):
        full(1).sin()
        thread = threading.Thread(target=prefetch)
        thread.start()
        thread.join()
    assert errors == ["Capture must end on the same stream it began on"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.unique_consecutive, "cpu fallback is not supported during hpu graph capturing"),
        (torch.nonzero, "value-dependent shape"),
    ],
)
def test_what_cannot_be_captured_and_leaves_the_capture_open(function, message):
    with pytest.raises(RuntimeError, match=message):
        torch.hpu.wrap_in_hpu_graph_func(function)(full(1))
    with pytest.raises(RuntimeError, match="already in progress"):
        torch.hpu.HPUGraph().capture_begin()


def test_a_call_in_warmup_mode_is_not_replayed():
    doubled = torch.hpu.wrap_in_hpu_graph_func(lambda x: x * 2, free_inplace=False)
    first, stale = (doubled(full(value), warmup_mode=True).tolist() for value in (1, 2))
    assert first == stale != doubled(full(2)).tolist()


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.unused = nn.Parameter(torch.ones(2))
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        return {"loss": (batch["x"] * self.weight).sum()}


@pytest.mark.parametrize("told", [True, False])
def test_accumulation_is_right_only_if_the_cacher_is_told(told):
    model = torch.hpu.ModuleCacher()(Scale().to("hpu"), allow_unused_input=True, have_grad_accumulation=told)
    for index, value in enumerate((1, 10, 100)):
        model.set_iteration_count(index)
        model({"x": full(value)})["loss"].backward()
    assert (model.weight.grad[0].item() == 111) == told
    assert model.unused.grad.tolist() == [0, 0]
    assert model.calls == 1 + told
    model.eval()({"x": full(1)})
    assert model.calls == 2 + told


def test_the_rules_for_training_graphs():
    with pytest.raises(AssertionError, match="Unsupported argument"):
        torch.hpu.ModuleCacher()(type("Star", (nn.Module,), {"forward": lambda self, *args: args})())
    with pytest.raises(AssertionError, match="hooks"):
        torch.hpu.make_graphed_callables(nn.Sequential(nn.Linear(2, 2)).to("hpu")[0], (full(1),))
    layer = torch.hpu.make_graphed_callables(nn.Linear(2, 1).to("hpu"), (full(1),))
    layer(full(3)).sum().backward()
    assert layer.weight.grad.tolist() == [[3, 3]]
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.hpu.ModuleCacher()(Scale().to("hpu"))({"x": full(1)})

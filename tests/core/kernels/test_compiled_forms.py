"""Kernels that take another form in a graph, against their plain forms."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gaudi_core.kernels.dropout import dropout
from gaudi_core.kernels.grids import GridLayout, Grids
from gaudi_core.runtime.inductor import inductor_with_kernels, keep_kernels

pytestmark = pytest.mark.model


def results(function, values):
    torch.manual_seed(0)
    output = function(values := values.clone().requires_grad_())
    upstream = torch.linspace(-1, 2, output.numel()).view_as(output)
    return output, torch.autograd.grad(output, values, upstream)[0]


def assert_same_in_a_graph(function, values, backend="aot_eager"):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    torch.testing.assert_close(results(compiled, values), results(function, values))


def test_dropout_draws_the_same_mask():
    assert_same_in_a_graph(lambda values: dropout(values, 0.3), torch.randn(9, 11))


@pytest.mark.parametrize("shares", [False, True])
def test_grids_give_the_same_gradient_with_spare_and_shared_tokens(shares):
    places = np.array([0, 1, 2, 0, 1, 5, 6, 7, 8] if shares else range(9))
    inputs = GridLayout([3, 4, 2], ((1, 5), (3, 3))).inputs(places, 12) | {"shares_tokens": shares}
    grids, is_used = Grids.of(inputs), torch.tensor(np.isin(range(12), places))[:, None]
    assert_same_in_a_graph(
        lambda values: grids.map(lambda grid: grid.cumsum(1).sin(), [values]) * is_used, torch.randn(12, 2)
    )


def block(values):
    inner = checkpoint(lambda each: functional.gelu(each.t()).softmax(dim=-1), values, use_reentrant=False)
    return functional.gelu(inner, approximate="tanh").softmax(dim=0) + functional.gelu(inner)


def test_only_the_exact_gelu_and_a_softmax_over_the_last_dimension_keep_their_kernels():
    kept = []

    def backend(graph, inputs):
        keep_kernels(graph)
        kept.extend(str(node.target) for part in graph.modules() for node in part.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    assert_same_in_a_graph(block, torch.randn(5, 7), backend)
    assert sorted(each.split(".")[1] for each in kept if each.startswith("gaudi_core")) == ["gelu", "gelu", "softmax"]


@pytest.mark.thorough
def test_inductor_gives_the_same_result_and_a_recomputed_block_the_same_mask():
    assert_same_in_a_graph(block, torch.randn(5, 7), inductor_with_kernels)
    recomputed = torch.compile(
        lambda values: checkpoint(lambda each: dropout(each, 0.5).square(), values, use_reentrant=False),
        backend=inductor_with_kernels,
    )
    output, gradient = results(recomputed, torch.ones(1000))
    assert 400 < output.count_nonzero() < 600
    assert torch.equal(output != 0, gradient != 0)

"""Gradients that go through buckets are autograd's own."""

import copy
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gaudi_core.kernels.skipping import passing_over
from gaudi_core.training.buckets import Buckets

ONE = torch.ones(())


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("most_values", [1, 30, 10**6])
def test_with_unused_weights_two_dtypes_and_another_layout(most_values, batches):
    model = layers()
    model[1].bfloat16()
    model[2].weight = nn.Parameter(model[2].weight.detach().t())
    twin, buckets = copy.deepcopy(model), Buckets(list(model.parameters()), most_values, batches > 1)

    def loss(each, rows):
        return each[2](each[1](each[0](rows).bfloat16()).float()).square().sum()

    for update in torch.randn(2, batches, 5, 4):
        twin.zero_grad()
        model.zero_grad()
        for rows in update:
            buckets.run_backward(loss(model, rows), ONE / 4, None)
            assert [weight.grad for weight in model.parameters()] == [None] * 8  # no second copy is left
            (loss(twin, rows) / 4).backward()
        buckets.hand_out()
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            torch.testing.assert_close(weight.grad, torch.zeros_like(other) if other.grad is None else other.grad)
            assert weight.grad.stride() == weight.stride()
        buckets.clear()


@pytest.mark.parametrize("drops_the_last", [False, True])
def test_the_first_reduction_starts_before_the_backward_pass_ends(drops_the_last):
    model, events = layers(), []
    first = model[0](torch.randn(5, 4))
    first.register_hook(lambda _: events.append("first layer"))
    hidden = model[1:3](first)
    loss = (passing_over(hidden, model[3].parameters()) if drops_the_last else model[3](hidden)).sum()
    buckets = Buckets(list(model.parameters()), 40, accumulates=False)
    buckets.run_backward(loss, ONE, lambda flat: events.append(len(flat)) or Mock())
    assert events == [40, "first layer", 40]
    assert buckets.sums[0][:20].any() != drops_the_last


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gradient_that_comes_in_parts_is_whole_and_a_weight_may_be_frozen_later(ranks):
    layer, rows = nn.Linear(4, 4), torch.randn(5, 4, requires_grad=True)
    buckets = Buckets(list(layer.parameters()), 100, accumulates=False)
    layer.bias.requires_grad_(False)
    (expected,) = torch.autograd.grad(layer(layer(rows)).sum(), layer.weight)
    hidden = checkpoint(layer, checkpoint(layer, rows, use_reentrant=True), use_reentrant=True)
    buckets.run_backward(hidden.sum(), ONE, None if ranks == 1 else lambda flat: Mock(wait=lambda: flat.mul_(2)))
    buckets.wait()
    buckets.hand_out()
    torch.testing.assert_close(layer.weight.grad, ranks * expected)

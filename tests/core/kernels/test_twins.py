"""The CPU's attention and dropout against their plain twins."""

import pytest
import torch

from gaudi_core.kernels.attention import cpu_attention, masked_score, plain_attention
from gaudi_core.kernels.dropout import dropout
from tests.support import CLOSE


def assert_agrees_with_plain_attention(inputs, upstream, mask, rate, causal):
    """Outputs and gradients, in the inputs' dtype against fp32."""

    def results(kernel, precision):
        torch.manual_seed(1)  # the same places are dropped
        leaves = [each.to(precision).detach().requires_grad_() for each in inputs]
        output = kernel(*leaves, None if mask is None else mask.to(precision), rate, causal)
        return [each.float() for each in (output, *torch.autograd.grad(output, leaves, upstream.to(precision)))]

    dtype = upstream.dtype
    torch.testing.assert_close(results(cpu_attention, dtype), results(plain_attention, torch.float32), **CLOSE[dtype])


@pytest.mark.parametrize("dtype", CLOSE)
@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize("shared_heads", [1, 2, 4])
@pytest.mark.parametrize(
    ("queries", "keys", "masking"), [(9, 9, "causal"), (9, 9, "keys"), (1, 9, "keys"), (5, 9, None), (3, 600, "keys")]
)
def test_cpu_attention_is_plain_attention(queries, keys, masking, shared_heads, rate, dtype):
    torch.manual_seed(0)
    query, upstream = torch.randn(2, 3, queries, 4, 8).transpose(2, 3).to(dtype)
    key, value = torch.randn(2, 3, keys, shared_heads, 8).transpose(2, 3).to(dtype)
    padding = torch.where(torch.arange(keys) < torch.tensor([keys, 4, 1]).view(3, 1, 1, 1), 0, masked_score(dtype))
    mask = padding if masking == "keys" else None
    assert_agrees_with_plain_attention((query, key, value), upstream, mask, rate, masking == "causal")


@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize("causal", [False, True])
def test_what_all_keys_share_does_not_drown_the_scores_in_bf16(causal, rate):
    torch.manual_seed(0)
    query, key, value, upstream = torch.randn(4, 2, 4, 9, 8).bfloat16()
    assert_agrees_with_plain_attention((query, key + 200, value), upstream, None, rate, causal)


def test_long_rows_keep_no_scores_for_the_backward_pass():
    states, saved = torch.randn(1, 2, 600, 8).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        cpu_attention(states, states, states, None, 0.0, True)
    assert max(saved) == states.numel()


@pytest.mark.parametrize("rate", [0.05, 0.1, 0.5])
def test_dropout_has_its_twins_rate_scale_and_gradient(rate):
    torch.manual_seed(0)
    hidden = (torch.rand(999, 401) + 1).requires_grad_()
    output = dropout(hidden, rate)
    kept = output != 0
    assert kept.float().mean() == pytest.approx(1 - rate, abs=0.003)
    assert (kept[:, 1:] & kept[:, :-1]).float().mean() == pytest.approx((1 - rate) ** 2, abs=0.003)
    torch.testing.assert_close(output, hidden * kept / (1 - rate), **CLOSE[torch.float32])
    torch.testing.assert_close(torch.autograd.grad(output.sum(), hidden)[0], kept / (1 - rate), **CLOSE[torch.float32])


@pytest.mark.parametrize("rate", [0.001, 0.0036, 0.105, 0.25, 0.987])
def test_dropout_is_exact_between_the_rates_that_a_byte_holds(rate):
    torch.manual_seed(0)
    for half in (dropout(torch.ones(4_000_001), rate) == 0).chunk(2):
        assert half.double().mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / len(half)) ** 0.5)
    assert dropout(torch.ones(0, 3), rate).shape == (0, 3)

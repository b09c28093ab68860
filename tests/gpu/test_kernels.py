"""A GPU's own kernels at real sizes, against their twins in float64."""

import pytest
import torch

from gaudi_audio.kernels.ctc import cuda_ctc, plain_ctc
from gaudi_audio.kernels.positional import convolve_by_product
from gaudi_core.kernels.varlen import Runs, plain_varlen, run_inputs
from gaudi_core.runtime.parcel import map_tensors

LENGTHS, TOKENS = [497, 1, 130, 260], 1040


def assert_near(fast, plain, inputs, dtype, tolerance):
    """In the output and in each gradient, by the norm of the difference."""
    results = []
    for kernel, kind in ((fast, dtype), (plain, torch.float64)):
        leaves = [each.to(dtype).to("cuda", kind).requires_grad_() for each in inputs]
        output = kernel(*leaves)
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype).to(output)
        results.append([output, *torch.autograd.grad(output, leaves, upstream)])
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.fixture
def runs():
    """With spare examples and spare tokens."""
    torch.manual_seed(0)
    return Runs.of(map_tensors(torch.Tensor.cuda, run_inputs(LENGTHS, TOKENS, 6, 512)[0]))


@pytest.mark.parametrize(("causal", "key_heads"), [(False, 9), (True, 3)])
def test_variable_length_attention(runs, causal, key_heads):
    assert_near(
        lambda q, k, v: runs.attend(q, k, v, 0.0, causal),
        lambda q, k, v: plain_varlen(q, k, v, [*LENGTHS, 128, 24], causal),
        [torch.randn(TOKENS, heads, 64) for heads in (9, key_heads, key_heads)],
        torch.bfloat16,
        0.01,
    )


def test_its_dropout_is_new_in_each_replay_and_the_same_in_the_backward_pass(runs):
    q, k, v = torch.randn(3, TOKENS, 4, 64, device="cuda", dtype=torch.bfloat16)
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        output = runs.attend(q, k, v.requires_grad_(), 0.5, False)
        (gradient,) = torch.autograd.grad(output, v, output.detach())
    for _ in range(2):
        graph.replay()
        outputs.append(output.detach().float())
        # The output is linear in the values, so these agree only if both passes had one mask.
        assert (gradient.float() * v).sum().item() == pytest.approx(outputs[-1].square().sum().item(), rel=0.01)
    assert not torch.equal(*outputs)


def test_the_positional_product():
    torch.manual_seed(0)

    def convolve(cells, weight):
        rows = cells.split([497, 40, 40])
        return torch.cat([torch.conv1d(row.t(), weight, padding=64, groups=16).t()[: len(row)] for row in rows])

    assert_near(
        lambda cells, weight: convolve_by_product(cells, [(1, 497), (2, 40)], weight),
        convolve,
        [torch.randn(577, 768), torch.randn(768, 48, 128)],
        torch.bfloat16,
        0.01,
    )


def test_the_ctc_loss_with_more_states_than_one_block_holds():
    torch.manual_seed(0)
    others = [each.cuda() for each in (torch.randint(1, 32, (3, 300)), *torch.tensor([[750, 400, 90], [300, 149, 7]]))]
    assert_near(
        lambda logits: cuda_ctc(logits.log_softmax(dim=-1), *others, 0, False),
        lambda logits: plain_ctc(logits.log_softmax(dim=-1), *others, 0, False),
        [torch.randn(750, 3, 32)],
        torch.float32,
        0.002,
    )

"""The simulated kernels against PyTorch's own ops on the CPU."""

import math
import os

import pytest
import torch
from habana_frameworks.torch.hpex import kernels
from habana_frameworks.torch.hpex.kernels import CTCLoss, FusedSDPA
from habana_frameworks.torch.hpex.normalization import FusedClipNorm, FusedRMSNorm
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from torch.nn import functional

from gaudi_sim.ledger import ledger
from tests.support import CLOSE

E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_twins(kernel, twin, trained, *others):
    def run(function, device):
        leaves = [each.to(device).requires_grad_() for each in (tensor.clone() for tensor in trained)]
        output = function(*leaves, *(each.to(device) if torch.is_tensor(each) else each for each in others))
        upstream = torch.arange(1.0, output.numel() + 1).cos().view(output.shape).to(device)
        return [each.cpu() for each in (output, *torch.autograd.grad(output, leaves, upstream))]

    torch.testing.assert_close(run(kernel, "hpu"), run(twin, "cpu"), **CLOSE[torch.float32])


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("masking", ["additive", "bool", "2-D", "causal"])
def test_attention(masking, kv_heads):
    masks = {"additive": torch.randn(2, 1, 1, 5), "bool": torch.arange(5).expand(2, 1, 5, 5) < 3, "causal": None}
    masks["2-D"] = torch.randn(5, 5)
    tensors = [torch.randn(2, heads, 5, size) for heads, size in ((4, 8), (kv_heads, 8), (kv_heads, 6))]

    def twin(*args):
        return functional.scaled_dot_product_attention(*args, enable_gqa=True)

    assert_twins(FusedSDPA.apply, twin, tensors, masks[masking], 0.0, masking == "causal")


def test_attention_takes_all_fifteen_arguments():
    def kernel(q, k, v):
        return FusedSDPA.apply(
            q, k, v, None, 0.0, False, None, "None", None, None, "None", False, False, (-1, -1), None
        )

    assert_twins(kernel, functional.scaled_dot_product_attention, list(torch.randn(3, 1, 2, 5, 8)))


def test_attention_returns_its_probabilities_before_its_dropout_mask():
    q = torch.randn(1, 2, 5, 8).to("hpu")
    output, weights, kept = FusedSDPA.apply(q, q, q, None, 0.5, False, None, "None", None, None, "left", True, True)
    torch.testing.assert_close(output.cpu(), (weights * kept * 2 @ q).cpu(), **CLOSE[torch.float32])
    assert (weights.dtype, kept.is_floating_point()) == (q.dtype, False)


def test_an_fp32_mask_for_attention_in_bf16_is_a_doubt():
    q, mask, before = torch.randn(1, 2, 5, 8).bfloat16(), torch.randn(1, 1, 5, 5), ledger.totals["doubt"]
    output = FusedSDPA.apply(*(each.to("hpu") for each in (q, q, q, mask)))
    expected = functional.scaled_dot_product_attention(q, q, q, mask)
    torch.testing.assert_close(output.cpu(), expected, **CLOSE[torch.bfloat16])
    assert ledger.totals["doubt"] == before + 1


def test_attention_dropout_and_the_mask_without_a_gradient():
    q, k, v, mask = (torch.randn(shape).to("hpu").requires_grad_() for shape in [(1, 2, 40, 8)] * 3 + [(1, 1, 1, 40)])
    output, kept = FusedSDPA.apply(q, k, v, mask, 0.25, False, None, "None", False, None, "left", True)
    expected = ((q @ k.mT / math.sqrt(8) + mask).softmax(-1) * kept / 0.75) @ v
    found, wanted = (
        [each.cpu() for each in (y, *torch.autograd.grad(y.sum(), [q, k, v], retain_graph=True))]
        for y in (output, expected)
    )
    torch.testing.assert_close(found, wanted, **CLOSE[torch.float32])
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert torch.autograd.grad(output.sum(), mask, allow_unused=True) == (None,)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda q, mask: FusedSDPA.apply(q, q, q, is_causal=True), TypeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, mask, 0.0, True), RuntimeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q.bfloat16()), RuntimeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, mask.bfloat16()), RuntimeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, mask.cpu()), RuntimeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, None, 0.0, False, None, None), AttributeError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, None, 0.0, False, None, "fast"), AssertionError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, None, 0.0, False, None, "fp32"), AssertionError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, mask[0, 0]), AssertionError),
        (lambda q, mask: FusedSDPA.apply(q, q, q, None, 0.0, True, None, "None", True, mask), AssertionError),
        (lambda q, mask: FusedRMSNorm.apply(q, q[0, 0, 0].bfloat16(), 1e-6), RuntimeError),
        (lambda q, mask: kernels.RotaryPosEmbeddingHelperV2.apply(q, q[0], q[0], mask[0, 0].long()), RuntimeError),
        (lambda q, mask: CTCLoss.apply(q[0], mask[0, 0].long(), [2], [1]), RuntimeError),
        (lambda q, mask: FusedAdamW([q], fused=True), TypeError),
        (lambda q, mask: FusedAdamW([q], betas=(0.9, 1)), ValueError),
        (lambda q, mask: torch.ops.hpu.cast_to_fp8_v2(mask), RuntimeError),
        (lambda q, mask: torch.ops.hpu.fp8_gemm_v2(mask, False, mask, True, None, torch.float32), RuntimeError),
    ],
)
def test_arguments_are_checked(call, error):
    with pytest.raises(error):
        call(torch.ones(1, 2, 4, 4, device="hpu", requires_grad=True), torch.zeros(1, 1, 1, 4, device="hpu"))


def test_rms_norm():
    def twin(data, gamma, eps):
        return functional.rms_norm(data, [8], gamma, eps)

    assert_twins(FusedRMSNorm.apply, twin, [torch.randn(2, 3, 8), torch.randn(8)], 0.1)


def turned(p, cos, sin):
    return p * cos + torch.cat([-p[..., 4:], p[..., :4]], -1) * sin


@pytest.mark.parametrize("rows", [2, 1])
def test_rotary_embeddings(rows):
    p, cos, sin, positions = torch.randn(2, 3, 5, 8), *torch.randn(2, 1, 1, 9, 8), torch.randint(9, (rows, 5))
    v1, v2, v3 = (getattr(kernels, f"RotaryPosEmbeddingHelperV{number}").apply for number in (1, 2, 3))
    assert_twins(
        v2,
        lambda p, c, s, i: turned(p, c[0, :, i].transpose(0, 1), s[0, :, i].transpose(0, 1)),
        [p],
        cos,
        sin,
        positions,
    )
    assert_twins(
        v1, lambda p, c, s, i: turned(p, c[i : i + 2], s[i : i + 2]), [p], cos.view(9, 1, 1, 8), sin.view(9, 1, 1, 8), 3
    )

    def by_complex_product(p, cache):
        return torch.view_as_real(
            torch.view_as_complex(p.view(2, 3, 5, 4, 2)) * torch.view_as_complex(cache)[:, :, None]
        ).flatten(-2)

    assert_twins(v3, by_complex_product, [p], torch.randn(2, 1, 4, 2))
    assert v2(*(each.to("hpu") for each in (p.bfloat16(), cos, sin, positions))).dtype == torch.float32


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("flat", [False, True])
def test_ctc_loss(reduction, flat):
    # A repeat, an empty target, and a target too long for its frames.
    targets = torch.tensor([1, 1, 2, 3, 2, 2, 2] if flat else [[1, 1, 2], [3, -100, -100], [0, 0, 0], [2, 2, 2]])
    lengths = torch.tensor([9, 5, 4, 4]), torch.tensor([3, 1, 0, 3])
    log_probs = torch.randn(9, 4, 5).log_softmax(-1)
    assert_twins(CTCLoss.apply, functional.ctc_loss, [log_probs], targets, *lengths, 0, reduction, True)


def test_adamw_adds_epsilon_before_bias_correction():
    start, gradients = torch.randn(6), 1e-3 * torch.randn(4, 6)
    fused, plain = torch.nn.Parameter(start.to("hpu")), torch.nn.Parameter(start.clone())
    optimizers = FusedAdamW([fused], 0.1, eps=1e-4, weight_decay=0.3), torch.optim.AdamW([plain], 0.1, weight_decay=0.3)
    optimizers[0].add_param_group({"params": []})
    for step, gradient in enumerate(gradients, 1):
        fused.grad, plain.grad = gradient.to("hpu"), gradient
        optimizers[1].param_groups[0]["eps"] = 1e-4 / math.sqrt(1 - 0.999**step)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(fused.cpu(), plain, **CLOSE[torch.float32])
    assert (optimizers[0].param_groups[0]["step"], optimizers[0].state[fused]["step"]) == (4, 0)


def test_clipping_returns_the_norm_before_it():
    weights = [torch.zeros(1, device="hpu", requires_grad=True) for _ in range(2)]
    clipper = FusedClipNorm(weights, 1.0)
    assert clipper.clip_norm(weights).is_cpu
    weights[0].grad, weights[1].grad = torch.tensor([3.0]).to("hpu"), torch.tensor([4.0]).to("hpu")
    assert clipper.clip_norm(weights).tolist() == [5]
    assert [weight.grad.item() for weight in weights] == pytest.approx([0.6, 0.8])


def test_fp8_saturates_at_the_cards_largest_value():
    largest = {"gaudi2": 240, "gaudi3": 448}[os.environ["GAUDI_SIM_CARD"]]
    narrow, amax = torch.ops.hpu.cast_to_fp8_v2(torch.tensor([1.05, -500]).to("hpu"), 2.0, False, True, E4M3)
    assert torch.ops.hpu.cast_from_fp8(narrow, None, torch.float32).tolist() == [2, -largest]
    assert amax.item() == 500
    stored = torch.tensor([448.0]).to(E4M3).to("hpu")
    assert torch.ops.hpu.cast_from_fp8(stored, None, torch.float32).isnan().item() == (largest == 240)


def test_fp8_product():
    a, b = torch.randn(12, 24).to(E4M3), torch.randn(6, 24).to(torch.float8_e5m2)
    d, row_scales, bias = torch.randn(12, 6), torch.rand(6), torch.randn(6)
    on_card = [each.to("hpu") for each in (a, b, d, torch.tensor(0.5), row_scales, bias)]
    product = torch.ops.hpu.fp8_gemm_v2(
        on_card[0], False, on_card[1], True, on_card[2], torch.float32, *on_card[3:], True
    )
    expected = functional.linear(a.float() / 2, b.float() * row_scales[:, None], bias) + d
    torch.testing.assert_close(product.cpu(), expected, **CLOSE[torch.float32])

"""The static forward passes against the stock models."""

from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gaudi_core.kernels.attention import cpu_attention
from gaudi_vision.models.layers import Kernels
from gaudi_vision.models.task import STATIC_KINDS
from tests.pictures import OURS, make_classifier
from tests.support import CLOSE

pytestmark = pytest.mark.model

CASES = {
    "vit": ("vit", (32, 32), {}),
    "vit, oblong, no bias": ("vit", (24, 40), {"image_size": [40, 24], "qkv_bias": False}),
    "deit": ("deit", (32, 32), {}),
    "distilled deit": ("distilled deit", (32, 32), {}),
    "dinov2, oblong": ("dinov2", (24, 40), {}),
    "dinov2, its own size, gated": ("dinov2", (48, 48), {"use_swiglu_ffn": True, "use_mask_token": False}),
    "dinov2 with registers": ("dinov2_with_registers", (32, 32), {}),
    "swin": ("swin", (32, 32), {}),
    "swin, no multiple of the patch or the window": ("swin", (45, 26), {}),
    "swin, one window at the end": ("swin", (16, 16), {"image_size": 16, "use_absolute_embeddings": True}),
    "swin, no bias": ("swin", (32, 32), {"qkv_bias": False}),
    "swin, odd window": ("swin", (28, 58), {"window_size": 3, "depths": [3, 2, 2], "num_heads": [1, 2, 4]}),
}


def static(model, size=(32, 32), recompute=False, dtype=torch.float32):
    return STATIC_KINDS[type(model)](model, size, Kernels(cpu_attention, dtype, dtype), recompute).train(model.training)


def images(size=(32, 32), count=3):
    return torch.randn(count, 3, size[1], size[0], generator=torch.Generator().manual_seed(0))


def with_gradients(model, logits):
    names, weights = zip(*model.named_parameters(), strict=True)
    loss = torch.nn.functional.cross_entropy(logits.float(), torch.arange(len(logits)) % 5)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)  # DINOv2's mask token is not used
    return {"logits": logits.float(), **dict(zip(names, gradients, strict=True))}


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_are_stocks(case):
    family, size, changes = CASES[case]
    model = make_classifier(family, **changes)
    ours, stock = (
        with_gradients(model, static(model, size)(images(size))),
        with_gradients(model, model(images(size)).logits),
    )
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])
    biases = [name for name in stock if "position_bias" in name]
    assert bool(biases) == (family == "swin")
    for name in biases:  # small, so judged against their own size
        assert (ours[name] - stock[name]).norm() < 1e-3 * stock[name].norm()


@pytest.mark.parametrize("family", ["vit", "swin", "dinov2"])
def test_bf16_stays_near_stock(family):
    model = make_classifier(family)
    with torch.autocast("cpu", torch.bfloat16):
        logits = static(model, dtype=torch.bfloat16)(images())
    assert logits.dtype == torch.bfloat16
    expected = with_gradients(model, model(images()).logits)
    torch.testing.assert_close(with_gradients(model, logits), expected, **CLOSE[torch.bfloat16])


@pytest.mark.parametrize(
    ("family", "rate"),
    [
        *product(["vit", "swin"], ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
        *product(["dinov2"], ["drop_path_rate", "attention_probs_dropout_prob"]),
    ],
)
def test_dropouts_act_in_training_only_and_a_recomputed_block_draws_the_same(family, rate):
    def results(model, recompute=False):
        torch.manual_seed(1)
        return with_gradients(model, static(model, recompute=recompute)(images()))

    model = make_classifier(family, **{"drop_path_rate": 0.0, rate: 0.3})
    model.base_model.embeddings.dropout.p = 0.0  # so that only the blocks' can show
    quiet = results(model)["logits"]
    torch.testing.assert_close(quiet, model(images()).logits, **CLOSE[torch.float32])
    assert (results(model.train())["logits"] - quiet).abs().max() > 1e-4
    torch.testing.assert_close(results(model, recompute=True), results(model), rtol=0, atol=0)


def test_stochastic_depth_gives_stocks_two_outcomes_at_its_rate():
    model = make_classifier("swin", depths=[2], num_heads=[1], drop_path_rate=0.25).train()
    copies = images((16, 16), count=1).expand(600, -1, -1, -1)
    with torch.no_grad():
        ours, stock = static(model, (16, 16))(copies), model(copies).logits

    def outcomes(logits):
        is_like_first = (logits - logits[0]).abs().amax(dim=1) < 1e-5
        rare, common = sorted([logits[is_like_first], logits[~is_like_first]], key=len)
        return len(rare) / len(logits), torch.stack([rare.mean(dim=0), common.mean(dim=0)])

    assert outcomes(ours)[0] == pytest.approx(0.25, abs=0.05)
    torch.testing.assert_close(outcomes(ours)[1], outcomes(stock)[1], **CLOSE[torch.float32])


@pytest.mark.parametrize(
    ("family", "rate"),
    [("vit", "hidden_dropout_prob"), ("dinov2", "hidden_dropout_prob"), ("dinov2", "drop_path_rate")],
)
def test_noise_acts_where_stocks_does_and_at_its_rate(family, rate):
    model = make_classifier(family, **{rate: 0.3}).train()
    copies = images(count=1).expand(1500, -1, -1, -1)
    with torch.no_grad():
        ours, stock = static(model)(copies), model(copies).logits
    torch.testing.assert_close(ours.std(dim=0), stock.std(dim=0), rtol=0.1, atol=1e-5)


class Adapted(torch.nn.Linear):
    """Like an adapter, it shows its base's weight and computes more."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features)
        self.extra = torch.nn.Linear(base.in_features, base.out_features)

    def forward(self, hidden):
        return super().forward(hidden) + self.extra(hidden)


@pytest.mark.parametrize("family", OURS)
def test_a_replaced_linear_layer_is_called(family):
    model = make_classifier(family)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and not name.endswith(("k_proj", "key")):
            model.set_submodule(name, Adapted(layer))
    ours, stock = with_gradients(model, static(model)(images())), with_gradients(model, model(images()).logits)
    torch.testing.assert_close(ours, stock, **CLOSE[torch.float32])
    assert all(gradient.any() for name, gradient in ours.items() if name.endswith("extra.weight"))


def test_vits_last_block_computes_only_keys_and_values_for_the_patches():
    model = make_classifier("vit")

    def linear_flops(forward):
        with FlopCounterMode(display=False) as counter:
            forward(images(count=1))
        return sum(
            count for op, count in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm")
        )

    patches, per_token = 16, 2 * (2 * 32 * 32 + 2 * 32 * 48)
    assert linear_flops(model) - linear_flops(static(model)) == patches * per_token

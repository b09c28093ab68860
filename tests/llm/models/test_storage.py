"""Frozen weights in NF4, and the interface that it shares with fp8."""

import pytest
import torch

from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.kernels import nf4
from gaudi_llm.kernels.storage import choose_storage
from tests.support import CLOSE

pytestmark = pytest.mark.model


def storage(name):
    runtime = CpuRuntime(LoraArguments(model_name_or_path="unused", output_dir="out"), GaudiConfig())
    torch.manual_seed(0)
    return choose_storage(runtime, name != "nf4", name == "nf4", fp8_as_bytes=name == "bytes")


def test_the_levels_are_those_that_gaudis_op_decodes():
    codes = torch.tensor([[0x01, 0x67, 0x8E, 0xF7]], dtype=torch.uint8)
    published = [-1, -0.6961928, -0.09105, 0, 0.0795803, 0.7229568, 1, 0]
    assert nf4.plain_widen(codes, torch.ones(1, 1), torch.float32)[0].tolist() == pytest.approx(published, abs=1e-6)


@pytest.mark.parametrize(("name", "error", "share"), [("nf4", 0.085, 0.3), ("fp8", 0.03, 0.52), ("bytes", 0.03, 0.52)])
def test_a_stack_of_weights_comes_back_whole_or_one_at_a_time(name, error, share):
    form = storage(name)
    weight = torch.randn(3, 400, 128) * torch.logspace(-4, 1, 400).unsqueeze(-1)
    weight[1, 2] = 0
    values, scale = form.narrow(weight)
    wide = form.widen(values, scale, torch.float32)
    assert (wide - weight).norm() < error * weight.norm()
    assert ((wide - weight).norm(dim=-1) <= 1.5 * error * weight.norm(dim=-1)).all()
    assert torch.equal(form.widen(values[2], scale[2], torch.float32), wide[2])
    assert values.nbytes + scale.nbytes < share * weight.bfloat16().nbytes


@pytest.mark.parametrize("width", [128, 48, 6])
def test_the_layer_is_its_twin_and_keeps_no_wide_weight(width):
    form, stock = storage("nf4"), torch.nn.Linear(width, 12)
    hidden, upstream, kept = torch.randn(3, 5, width, requires_grad=True), torch.randn(3, 5, 12), []
    layer = form.linear(stock)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        output = layer(hidden)
    twin = torch.nn.functional.linear(hidden, nf4.plain_widen(layer.weight, layer.scale, torch.float32), stock.bias)
    found, expected = ((each, torch.autograd.grad(each, hidden, upstream)) for each in (output, twin))
    torch.testing.assert_close(found, expected, **CLOSE[torch.float32])
    assert [each.dtype for each in kept] == [torch.uint8, torch.bfloat16]

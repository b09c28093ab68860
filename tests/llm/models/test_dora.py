"""Our DoRA, against PEFT's."""

import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

from gaudi_llm.models.dora import use_static_dora
from tests.support import CLOSE


@pytest.mark.model
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_output_and_the_gradients_are_pefts(is_transposed, dropout):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["0"], use_dora=True, lora_dropout=dropout, fan_in_fan_out=is_transposed)
    model = peft.get_peft_model(
        torch.nn.Sequential(Conv1D(12, 24) if is_transposed else torch.nn.Linear(24, 12)), config
    )
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    hidden, upstream = torch.randn(5, 24, requires_grad=True), torch.randn(5, 12)
    leaves = [hidden, *(each for each in model.parameters() if each.requires_grad)]

    def results():
        torch.manual_seed(1)
        output = model.train()(hidden)
        return output, torch.autograd.grad(output, leaves, upstream)

    expected = results()
    use_static_dora(model)
    torch.testing.assert_close(results(), expected, **CLOSE[torch.float32])
    torch._dynamo.reset()
    assert torch.compile(model.base_model.model, backend="eager", fullgraph=True)(hidden).shape == (5, 12)

"""Our static AdaLoRA, against PEFT's own penalty and allocator."""

import peft
import pytest
import torch

from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.models.adalora import AdaLora
from tests.llamas import make_llama
from tests.support import CLOSE

STEPS = 12


def train(is_ours):
    """The loss and the trained weights after each step."""
    schedule = {"init_r": 5, "target_r": 2, "tinit": 2, "tfinal": 3, "deltaT": 2, "total_step": STEPS}
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"], **schedule)
    model = peft.get_peft_model(make_llama(), config)
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = torch.optim.SGD(weights.values(), lr=0.3)
    ours = AdaLora(model, CpuRuntime(LoraArguments(model_name_or_path="unused", output_dir="out"), GaudiConfig()))
    if is_ours:
        ours.start(optimizer, STEPS)
    for step, ids in enumerate(torch.randint(400, (STEPS, 2, 9), generator=torch.Generator().manual_seed(0)), 1):
        if is_ours:
            ours.before_update(step)
        loss = model.get_base_model()(ids, labels=ids).loss + ours.penalty() if is_ours else model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        if not is_ours:
            model.base_model.update_and_allocate(step)
        optimizer.zero_grad()
        yield {"loss": loss.detach()} | {name: each.detach().clone() for name, each in weights.items()}


@pytest.mark.model
def test_each_step_is_pefts():
    ours, theirs = list(train(True)), list(train(False))
    torch.testing.assert_close(ours, theirs, **CLOSE[torch.float32])
    ranks = [sum(int(each.count_nonzero()) for name, each in step.items() if "lora_E" in name) for step in ours]
    assert ranks == [30, 30, 30, 18, 30, 13, 30, 12, 12, 12, 12, 12]

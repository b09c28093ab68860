import pytest
import torch

from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from gaudi_core.runtime.world import World
from tests.text_models import job


@pytest.fixture
def trainer(tmp_path):
    return GaudiTrainer(args=GaudiTrainingArguments(tmp_path, device="cpu", report_to="none"), **job("bert"))


def test_it_describes_the_process(trainer):
    accelerator = trainer.accelerator
    assert (accelerator.device, accelerator.mixed_precision) == (torch.device("cpu"), "no")
    assert (accelerator.is_main_process, accelerator.state.num_processes) == (True, 1)
    assert accelerator.unwrap_model(trainer.model) is trainer.model


def test_gather_joins_each_process_rows(trainer, monkeypatch):
    accelerator = trainer.accelerator
    monkeypatch.setattr("gaudi_core.api.accelerator.current_world", lambda: World(0, 2, 0, 2))
    monkeypatch.setattr(World, "gather", lambda _, value: [value, value + 10])
    gathered = accelerator.gather({"loss": torch.tensor(1), "rows": (torch.tensor([[1, 2]]),)})
    assert (gathered["loss"].tolist(), gathered["rows"][0].tolist()) == ([1, 11], [[1, 2], [11, 12]])


def test_the_rest_is_refused_by_name(trainer):
    with pytest.raises(AttributeError, match=r"does not support accelerator\.backward"):
        trainer.accelerator.backward(torch.ones(()))
    with pytest.raises(AttributeError, match=r"setting accelerator\.state\.mixed_precision"):
        trainer.accelerator.state.mixed_precision = "bf16"

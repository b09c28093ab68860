import pytest
import torch

from gaudi_core.training.step import Engine


@pytest.fixture(autouse=True)
def _needs_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # on by default, and far coarser than fp32


@pytest.fixture
def no_waiting(monkeypatch):
    """Makes any update after the first raise if it waits for the device."""
    update, seen = Engine.update, set()

    def watched(engine, *arguments):
        torch.cuda.set_sync_debug_mode("error" if engine in seen else "default")
        seen.add(engine)
        try:
            update(engine, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "update", watched)

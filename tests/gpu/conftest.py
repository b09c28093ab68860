from functools import partialmethod

import pytest
import torch

from gaudi_core.training.replayed import CudaGraphStep
from gaudi_core.training.step import Step


@pytest.fixture(autouse=True)
def _needs_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # on by default, and far coarser than fp32


@pytest.fixture
def no_waiting(monkeypatch):
    """Makes any update after the first raise if it waits for the device."""
    seen = set()

    def watched(step, update, *arguments):
        torch.cuda.set_sync_debug_mode("error" if step in seen else "default")
        seen.add(step)
        try:
            update(step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for kind in (Step, CudaGraphStep):
        monkeypatch.setattr(kind, "update", partialmethod(watched, kind.update))

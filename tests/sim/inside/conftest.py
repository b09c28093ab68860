import habana_frameworks.torch.core as htcore
import pytest

from gaudi_sim.recorder import recorder


@pytest.fixture(autouse=True)
def _nothing_left_over():
    yield
    recorder.capture = None
    htcore.mark_step()

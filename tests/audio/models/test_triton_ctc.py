"""The GPU's CTC loss against PyTorch's: on a GPU, or in Triton's interpreter with TRITON_INTERPRET=1."""

import os

import pytest
import torch

from gaudi_audio.kernels.ctc import cuda_ctc, plain_ctc

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("blank", [0, 4])
@pytest.mark.parametrize("states_at_once", [4, 512])
def test_losses_and_gradients_are_pytorchs(monkeypatch, states_at_once, blank):
    """With repeats, padding, a spare example and a target that its frames cannot hold."""
    monkeypatch.setattr("gaudi_audio.kernels.triton_ctc._STATES_AT_ONCE", states_at_once)
    generator = torch.Generator().manual_seed(0)
    logits, targets = torch.randn(20, 5, 5, generator=generator), torch.randint(1, 4, (5, 8), generator=generator)
    frames, lengths = torch.tensor([20, 13, 1, 3, 1]), torch.tensor([8, 3, 0, 6, 1])

    def run(kernel, device):
        leaf = logits.to(device, copy=True).requires_grad_()
        losses = kernel(
            leaf.log_softmax(dim=-1), *(each.to(device) for each in (targets, frames, lengths)), blank, True
        )
        return losses.cpu(), torch.autograd.grad(losses, leaf, torch.arange(1.0, 6, device=device))[0].cpu()

    torch.testing.assert_close(run(cuda_ctc, DEVICE), run(plain_ctc, "cpu"), rtol=1e-4, atol=1e-4)

"""A static forward pass against the stock one, on a small random copy of the run's architecture."""

import copy
from typing import Any

import torch
from torch import Tensor

from gaudi_core.errors import UserError, first_line
from gaudi_core.selfcheck import find_mismatch
from gaudi_vision.layers import Kernels, StaticClassifier


def check_static_forward(config: Any, size: tuple[int, int], kind: type[StaticClassifier]) -> str | None:
    """How logits or gradients differ, on the CPU in fp32. Leaves the random generators as they were."""
    narrow = copy.deepcopy(config)
    narrow.update(kind.narrow_sizes(config) | {"num_labels": 3})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, pixels = kind.stock_class(narrow).eval(), torch.randn(2, 3, size[1], size[0])
        with torch.no_grad():  # some start at 0, and all too small for every layer to matter
            for weight in model.parameters():
                weight += 0.2 * torch.randn_like(weight)
    try:
        expected = model(pixels).logits
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"The model cannot take the {size[0]} x {size[1]} RGB images that its preprocessor makes: "
            f"{first_line(error)}. Give --image_processor_name one of the model's size."
        ) from error

    def with_gradient(logits: Tensor) -> dict[str, Tensor]:
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()), materialize_grads=True)
        return {"logits": logits, "gradient": torch.cat([gradient.flatten() for gradient in gradients])}

    return find_mismatch(
        lambda: with_gradient(kind(model, size, Kernels()).eval()(pixels)), lambda: with_gradient(expected)
    )

"""A static forward pass against the stock one, on a small random copy of the run's architecture."""

from typing import Any

import torch

from gaudi_core.common.errors import first_line
from gaudi_core.runtime.selfcheck import find_mismatch, miniature, with_gradient
from gaudi_core.storage.adapters import adapt_like
from gaudi_vision.models.layers import Kernels, StaticClassifier
from gaudi_vision.models.resolution import unfit_images


def check_static_forward(
    config: Any, size: tuple[int, int], kind: type[StaticClassifier], like: Any = None
) -> str | None:
    """How logits or gradients differ, on the CPU in fp32, with adapters `like` those of the run's model."""
    with miniature(config, kind.narrow_sizes(config) | {"num_labels": 3}) as narrow:
        model, pixels = adapt_like(kind.stock_class(narrow), like).eval(), torch.randn(2, 3, size[1], size[0])
        with torch.no_grad():  # some start at 0, and all too small for every layer to matter
            for weight in model.parameters():
                weight += 0.2 * torch.randn_like(weight)
    try:
        expected = model(pixels).logits
    except (ValueError, RuntimeError) as error:
        raise unfit_images(size, first_line(error)) from error
    return find_mismatch(
        lambda: with_gradient(model, kind(model, size, Kernels()).eval()(pixels)),
        lambda: with_gradient(model, expected),
    )

"""Refusing weights that training has ruined. The files are read, as a device would compile a graph for each shape."""

import math
from pathlib import Path

from safetensors import safe_open
from torch import nn

from gaudi_core.common.errors import Diverged


def check_finite(model: nn.Module, folder: Path) -> None:
    """`folder` holds what the model saved. Masks hold minus infinity by design, and some buffers the other."""
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for path in sorted(folder.rglob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in sorted(set(file.keys()) - frozen):
                tensor = file.get_tensor(name)
                largest = (
                    float(tensor.max()) if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() else 0
                )
                if math.isnan(largest) or (largest == math.inf and name not in buffers):
                    raise Diverged(
                        f"Training has left values in {name} that are not finite, so these weights are not saved. "
                        "Lower --learning_rate, or add --warmup_ratio 0.1."
                    )

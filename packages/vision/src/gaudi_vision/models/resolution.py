"""Fitting a model to the size of its images."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.storage.pretrained import quiet_transformers

_MOST_SPECIAL_ENTRIES = 4


def find_refusal(model: Any, size: tuple[int, int]) -> str | None:
    """Why a model on the host cannot take RGB images of this width and height. It is left in evaluation mode."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()(torch.zeros(1, 3, size[1], size[0]))
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        return first_line(error)
    return None


def blank_image(model: Any, size: tuple[int, int]) -> dict[str, Tensor]:
    """As the model's input, once that is known to take it."""
    if refusal := find_refusal(model, size):
        raise unfit_images(size, refusal)
    return {"pixel_values": torch.zeros(1, 3, size[1], size[0])}


def unfit_images(size: tuple[int, int], reason: str) -> UserError:
    return UserError(
        f"The model cannot take the {size[0]} x {size[1]} RGB images that its preprocessor makes: {reason}. "
        "Set another size with --image_size, or name the model's own preprocessor with --image_processor_name."
    )


def at_resolution(model: Any, side: int, keeps_weights: bool = False) -> Any:
    """`model` if it takes such images as it is. Else one that is built for them, with its positions interpolated."""
    if (refusal := find_refusal(model, (side, side))) is None:
        return model
    config, weights = copy.deepcopy(model.config), model.state_dict()
    vision = getattr(config, "vision_config", config)
    earlier = getattr(vision, "image_size", None)
    is_pair = isinstance(earlier, list | tuple)
    if earlier is None or (is_pair and earlier[0] != earlier[1]):
        raise _unfit_size(side, refusal)
    vision.image_size = [side, side] if is_pair else side
    try:
        with quiet_transformers():
            resized = type(model)(config)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise _unfit_size(side, first_line(error)) from error
    shapes = {name: each.shape for name, each in resized.state_dict().items() if each.shape != weights[name].shape}
    if shapes and keeps_weights:
        raise UserError(
            f"--image_size {side} changes {listing(list(shapes), 3)}, which an adapter does not keep. "
            "Remove it or --lora_rank."
        )
    tables = {name: _interpolate(name, weights[name], shape, side) for name, shape in shapes.items()}
    resized.load_state_dict(weights | tables)
    if refusal := find_refusal(resized, (side, side)):
        raise _unfit_size(side, refusal)
    if tables:
        notice(f"For --image_size {side}, these weights are interpolated: {listing(list(tables), 3)}.")
    return resized


def _unfit_size(side: int, reason: str) -> UserError:
    return UserError(f"The model cannot run at --image_size {side}: {reason}. Choose another size, or remove the flag.")


def _interpolate(name: str, table: Tensor, shape: torch.Size, side: int) -> Tensor:
    """A table has an entry for each cell of a square grid, and a few for special tokens."""
    axis, *others = (index for index, sizes in enumerate(zip(table.shape, shape, strict=True)) if len(set(sizes)) > 1)
    for special in () if others else range(min(_MOST_SPECIAL_ENTRIES + 1, table.shape[axis], shape[axis])):
        cells = table.shape[axis] - special, shape[axis] - special
        old, new = map(math.isqrt, cells)
        if (old**2, new**2) == cells:
            # Those of relative positions have the special entries last.
            shift = special if "relative" in name else 0
            kept, grid = table.movedim(axis, -1).roll(shift, -1).split([special, cells[0]], dim=-1)
            grid = functional.interpolate(grid.reshape(1, -1, old, old), (new, new), mode="bicubic")
            return (
                torch.cat([kept, grid.reshape(*kept.shape[:-1], cells[1])], dim=-1).roll(-shift, -1).movedim(-1, axis)
            )
    raise _unfit_size(side, f"its {name} depends on the size, and is no square grid that could be interpolated")

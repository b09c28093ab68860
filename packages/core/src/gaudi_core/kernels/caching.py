"""A decoder's keys and values, in buffers of one size, so that every token takes the same graph."""

from torch import Tensor, nn

__all__ = ["remember"]


def remember(layer: nn.Module, k: Tensor, v: Tensor, positions: Tensor, size: int) -> list[Tensor]:
    """Write `[rows, heads, tokens, width]` at `positions`, and return all `size` slots. The first call makes them.

    Each layer holds its own, so that blocks compile alike. The caller masks the slots that are not yet written.
    """
    slots = []
    for name, new in (("cached_keys", k), ("cached_values", v)):
        shape = (len(new), new.shape[1], size, new.shape[3])
        if not hasattr(layer, name) or getattr(layer, name).shape != shape:
            layer.register_buffer(name, new.new_zeros(shape), persistent=False)
        slots.append(getattr(layer, name).index_copy_(2, positions, new))
    return slots

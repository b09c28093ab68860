"""Wav2Vec2's positional convolution by Fourier transform, for a CPU. Its twin is the stock module."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_REACH_STEP = 16  # so that few transforms are built and kept


def spectral_positions(stock: Any, packed: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> Tensor:
    """What `stock` gives each clip of `[tokens, channels]` alone.

    The kernel is 128 frames long, so products of spectra over overlapping blocks need far less arithmetic.
    """
    conv = stock.conv
    weight, gap, groups = conv.weight, conv.padding[0], conv.groups
    if (reach := -(-max(lengths) // _REACH_STEP) * _REACH_STEP) < gap:  # the outer taps would meet only zeros
        weight, gap = weight[..., gap - reach : gap + reach], reach
    taps = weight.shape[-1]
    block, hop, size = 2 * taps, taps + 1, conv.in_channels // groups

    # With `gap` zeros before each clip, the output for a frame lies `gap` places before that frame.
    clip_of_token = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths), output_size=len(packed))
    outputs = torch.arange(len(packed)) + gap * clip_of_token
    blocks = -(-(len(packed) + gap * (len(lengths) - 1)) // hop)
    signal = packed.new_zeros(blocks * hop + taps - 1, packed.shape[1], dtype=dtype)
    signal = signal.index_copy(0, outputs + gap, packed.to(dtype))
    places = torch.arange(block)[:, None] + hop * torch.arange(blocks)
    windows = signal.index_select(0, places.flatten()).view(block, blocks, groups, size).permute(2, 0, 1, 3)

    # Each result is `[groups, frequencies, real and imaginary, ...]`, which the next product reads without a copy.
    of_kernel, of_signal, inverse = _transforms(taps, groups, dtype)
    kernel = of_kernel.bmm(weight.to(dtype).reshape(groups, -1, taps).mT)
    spectra = of_signal.bmm(windows.flatten(2))
    terms = spectra.view(-1, 2 * blocks, size).bmm(kernel.view(-1, 2 * size, size).mT)
    (real_real, real_imag), (imag_real, imag_imag) = (
        each.unbind(2) for each in terms.view(-1, 2, blocks, 2, size).unbind(1)
    )
    # The signal times the kernel's conjugate, as a convolution layer correlates.
    product = torch.stack([real_real + imag_imag, imag_real - real_imag], dim=1)
    mixed = inverse.bmm(product.view(groups, -1, blocks * size)).view(groups, hop, blocks, size).permute(2, 1, 0, 3)
    return activate(stock, mixed.reshape(blocks * hop, -1).index_select(0, outputs) + conv.bias).to(dtype)


def activate(stock: Any, convolved: Tensor) -> Tensor:
    """What follows the convolution in `stock`, on `[tokens, channels]`."""
    result: Tensor = stock.activation(stock.layer_norm(convolved) if hasattr(stock, "layer_norm") else convolved)
    return result


@cache
def _transforms(taps: int, groups: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Real matrices, once for each group: from a kernel and a block to their spectra, and back to a block's outputs."""
    forward = torch.view_as_real(torch.fft.rfft(torch.eye(2 * taps))).flatten(1).t()
    inverse = torch.fft.irfft(torch.view_as_complex(torch.eye(len(forward)).view(len(forward), -1, 2)), 2 * taps).t()
    return tuple(each.to(dtype).repeat(groups, 1, 1) for each in (forward[:, :taps], forward, inverse[: taps + 1]))

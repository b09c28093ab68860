"""Wav2Vec2's positional convolution: by Fourier transform for a CPU, and as one product for a GPU.

Their twin is the stock module.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_REACH_STEP = 16  # so that few transforms are built and kept
_TAPS_AT_ONCE = 16


def spectral_positions(
    stock: Any, packed: Tensor, token_first: Tensor, sizes: Sequence[tuple[int, int]], dtype: torch.dtype
) -> Tensor:
    """What `stock` gives each clip of `[tokens, channels]` alone. `sizes` are those of the grids.

    The kernel is 128 frames long, so products of spectra over overlapping blocks need far less arithmetic.
    """
    conv = stock.conv
    weight, gap, groups = conv.weight, conv.padding[0], conv.groups
    if (reach := -(-sizes[0][1] // _REACH_STEP) * _REACH_STEP) < gap:  # the outer taps would meet only zeros
        weight, gap = weight[..., gap - reach : gap + reach], reach
    taps = weight.shape[-1]
    block, hop, size = 2 * taps, taps + 1, conv.in_channels // groups

    # With `gap` zeros before each clip, the output for a frame lies `gap` places before that frame.
    tokens, clips = torch.arange(len(packed)), sum(rows for rows, _ in sizes)
    outputs = tokens + gap * ((token_first == tokens).cumsum(0) - 1).clamp(max=clips)  # spare tokens are one more clip
    blocks = -(-(len(packed) + gap * clips) // hop)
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


def convolve_by_product(cells: Tensor, sizes: Sequence[tuple[int, int]], weight: Tensor) -> Tensor:
    """A centred, grouped convolution without its bias, over each row of the grids in `[cells, channels]`.

    cuDNN has no fast kernel for so many taps. A window for each frame would copy the signal once for each tap, so the
    product takes a few taps at a time, and its results are shifted and added.
    """
    channels, size, taps = weight.shape
    groups, gap, inner = channels // size, taps // 2, min(taps, _TAPS_AT_ONCE)
    outer = -(-taps // inner)
    weight = functional.pad(weight, (0, outer * inner - taps)) if taps % inner else weight
    kernel = weight.view(channels, size, outer, inner).transpose(1, 2).to(cells.dtype).reshape(groups, size * outer, -1)

    # All rows make one signal, with `gap` zeros before each. A row's results then start where its zeros do.
    grids = cells.split([rows * width for rows, width in sizes])
    parts = [functional.pad(each.unflatten(0, at), (0, 0, gap, 0)) for each, at in zip(grids, sizes, strict=True)]
    signal = torch.cat([each.flatten(0, 1) for each in parts])
    places = -(-(len(signal) + outer * inner) // 8) * 8  # the fast products want aligned rows
    windows = functional.pad(signal.t(), (0, places + inner - 1 - len(signal))).unfold(1, inner, 1).mT
    terms = kernel.bmm(windows.reshape(groups, size * inner, places)).view(channels, -1)
    # Read as longer rows, each row starts `inner` places later than the one before.
    sums = functional.pad(terms, (0, outer * inner)).view(channels, outer, -1).sum(dim=1, dtype=terms.dtype)
    results = sums.t()[: len(signal)].split([rows * (gap + width) for rows, width in sizes])
    return torch.cat(
        [
            each.unflatten(0, (rows, -1))[:, :width].flatten(0, 1)
            for each, (rows, width) in zip(results, sizes, strict=True)
        ]
    )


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

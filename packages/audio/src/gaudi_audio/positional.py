"""Wav2Vec2's positional convolution by Fourier transform, for a CPU in fp32. Its twin is the stock module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def spectral_positions(stock: Any, packed: Tensor, lengths: Sequence[int]) -> Tensor:
    """What `stock` gives each clip of `[tokens, channels]` alone.

    The kernel is 128 frames long, so products of spectra over overlapping blocks need far less arithmetic.
    """
    conv = stock.conv
    taps, gap = conv.kernel_size[0], conv.padding[0]
    block, hop = 2 * taps, taps + 1

    # With `gap` zeros before each clip, the output for a frame lies `gap` places before that frame.
    clip_of_token = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths), output_size=len(packed))
    outputs = torch.arange(len(packed)) + gap * clip_of_token
    blocks = -(-(len(packed) + gap * (len(lengths) - 1)) // hop)
    signal = packed.new_zeros(blocks * hop + taps - 1, packed.shape[1]).index_copy(0, outputs + gap, packed)

    # Real products with the transform's matrices, which leave the frequencies first, as the batched product needs.
    basis = torch.view_as_real(torch.fft.rfft(torch.eye(block, dtype=packed.dtype), dim=0)).transpose(1, 2)
    weight = conv.weight.unflatten(0, (conv.groups, -1))
    kernel = torch.einsum("fpt,goit->fgpoi", basis[..., :taps], weight)
    windows = signal.unfold(0, block, hop).unflatten(1, (conv.groups, -1))
    spectra = torch.einsum("fqt,bgit->fgqbi", basis, windows)
    terms = torch.einsum("fgqbi,fgpoi->qpbgof", spectra, kernel)
    # The signal times the kernel's conjugate, as a convolution layer correlates.
    product = torch.complex(terms[0, 0] + terms[1, 1], terms[1, 0] - terms[0, 1])
    mixed = torch.fft.irfft(product, block)[..., :hop].flatten(1, 2).transpose(1, 2).flatten(0, 1)
    result: Tensor = stock.activation(mixed.index_select(0, outputs) + conv.bias)
    return result

"""A static forward pass over a stock `SwinForImageClassification`.

Padding, shifting and cutting into windows together are one permutation of the tokens, built once.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SwinForImageClassification

from gaudi_core.kernels.attention import plain_attention
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.flops import score_flops, weight_flops
from gaudi_vision.models.layers import Kernels, StaticClassifier, drop_path, drop_rate_of, patch_flops

_APART = -100.0  # the stock model's mask between tokens that only the shift put in one window


class _Permute(torch.autograd.Function):
    """The backward pass gathers too, where that of `index_select` would zero a tensor and add into it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return hidden.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.index_select(1, ctx.saved_tensors[0]), None, None


class Windows(nn.Module):
    """Moves `[examples, tokens, channels]` into the order of its windows, and back."""

    order: Tensor
    inverse: Tensor
    mask: Tensor | None
    """`[windows, 1, cells, cells]`, where the windows are shifted."""

    def __init__(self, height: int, width: int, side: int, shift: int) -> None:
        super().__init__()
        self.tokens, self.cells = height * width, side * side
        rows, columns = (torch.arange(-(-size // side) * side) for size in (height, width))
        is_real = (rows < height)[:, None] & (columns < width)
        token_of_cell = (~is_real).flatten().argsort(stable=True).argsort().view_as(is_real)  # padding comes last

        def cut(grid: Tensor) -> Tensor:
            shifted = grid.roll((-shift, -shift), (0, 1))
            return shifted.view(len(rows) // side, side, -1, side).transpose(1, 2).reshape(-1, self.cells)

        order, wrapped = cut(token_of_cell).flatten(), cut(2 * (rows < shift)[:, None] + (columns < shift))
        mask = torch.where(wrapped[:, None, :, None] == wrapped[:, None, None, :], 0, _APART) if shift else None
        for name, tensor in (("order", order), ("inverse", order.argsort()), ("mask", mask)):
            self.register_buffer(name, tensor, persistent=False)

    def gather(self, hidden: Tensor) -> Tensor:
        if padding := len(self.order) - self.tokens:
            hidden = functional.pad(hidden, (0, 0, 0, padding))
        return cast(Tensor, _Permute.apply(hidden, self.order, self.inverse))  # type: ignore[no-untyped-call]

    def restore(self, hidden: Tensor) -> Tensor:
        hidden = _Permute.apply(hidden, self.inverse, self.order)  # type: ignore[no-untyped-call]
        return hidden if len(self.order) == self.tokens else hidden[:, : self.tokens]


def _project_together(hidden: Tensor, projections: Sequence[nn.Linear]) -> Tensor:
    """Their outputs side by side. The early stages are so narrow that reading `hidden` is much of the cost."""
    if any(type(each) is not nn.Linear for each in projections):  # such as an adapter, which is more than its weight
        return torch.cat([each(hidden) for each in projections], dim=-1)
    biases: list[Tensor] = [each.bias for each in projections if each.bias is not None]
    weight = torch.cat([each.weight for each in projections])
    return functional.linear(hidden, weight, torch.cat(biases) if biases else None)


class Block(nn.Module):
    drop_rate: Tensor | None

    def __init__(self, layer: Any, windows: Windows, kernels: Kernels) -> None:
        super().__init__()
        self.layer = layer
        self.windows = windows
        self.kernels = kernels
        self.register_buffer("drop_rate", drop_rate_of(layer), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        layer, dtype = self.layer, self.kernels.linear_dtype
        mixed = self._attend(self.windows.gather(layer.layernorm_before(hidden).to(dtype)))
        attended = dropout_like(layer.dropout, layer.attention.o_proj(self.windows.restore(mixed).to(dtype)))
        hidden = hidden + drop_path(attended, self.drop_rate if self.training else None)  # as stock, only here
        return hidden + dropout_like(layer.dropout, layer.mlp(layer.layernorm_after(hidden)))

    def _attend(self, hidden: Tensor) -> Tensor:
        stock, windows = self.layer.attention, self.windows
        projected = _project_together(hidden, (stock.q_proj, stock.k_proj, stock.v_proj))
        heads = projected.view(len(hidden), -1, windows.cells, 3, stock.num_attention_heads, stock.head_dim)
        q, k, v = (each.transpose(2, 3) for each in heads.unbind(3))
        bias = stock.relative_position_bias()
        bias = (bias if windows.mask is None else bias + windows.mask).to(q.dtype)
        # Never a fused kernel: the bias is learnt, and FusedSDPA gives its mask no gradient.
        mixed = plain_attention(q, k, v, bias, stock.attention_dropout if self.training else 0.0)
        return mixed.transpose(2, 3).reshape(hidden.shape)


class Merge(nn.Module):
    """Joins each square of four tokens, with one copy."""

    def __init__(self, stock: Any, height: int, width: int) -> None:
        super().__init__()
        self.stock = stock
        self.height, self.width = height, width

    def forward(self, hidden: Tensor) -> Tensor:
        grid = self.stock.maybe_pad(hidden.unflatten(1, (self.height, self.width)), self.height, self.width)
        squares = grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5)
        merged: Tensor = self.stock.reduction(self.stock.norm(squares.reshape(len(hidden), -1, 4 * hidden.shape[-1])))
        return merged


class StaticSwin(StaticClassifier):
    stock_class = SwinForImageClassification
    name = "static Swin"
    fuses_attention = False

    def __init__(self, model: Any, size: tuple[int, int], kernels: Kernels, recompute: bool = False) -> None:
        super().__init__(model, size, kernels, recompute)
        patch, side = model.swin.embeddings.patch_embeddings.patch_size, model.config.window_size
        height, width = -(-size[1] // patch[0]), -(-size[0] // patch[1])
        self.blocks, self.flops = nn.ModuleList(), height * width * patch_flops(model.swin.embeddings)
        for stage in model.swin.encoder.layers:
            shift = side // 2 if min(height, width) > side else 0
            windows = Windows(height, width, side, 0), Windows(height, width, side, shift)
            self.blocks.extend(Block(layer, windows[index % 2], kernels) for index, layer in enumerate(stage.blocks))
            matrices = [each for name, each in stage.blocks.named_parameters() if "position_bias" not in name]
            channels = sum(layer.layernorm_before.normalized_shape[0] for layer in stage.blocks)
            self.flops += height * width * (weight_flops(matrices) + side**2 * score_flops(channels))
            if stage.downsample is not None:
                self.blocks.append(Merge(stage.downsample, height, width))
                height, width = -(-height // 2), -(-width // 2)
                self.flops += height * width * weight_flops(stage.downsample.parameters())

    @staticmethod
    def narrow_sizes(config: Any) -> dict[str, int | Sequence[int]]:
        return {
            "embed_dim": 8,
            "depths": [2] * len(config.depths),
            "num_heads": [2] * len(config.depths),
            "mlp_ratio": 1,
        }

    def forward(self, pixel_values: Tensor) -> Tensor:
        hidden = self.run_blocks(self.model.swin.embeddings(pixel_values)[0])
        logits: Tensor = self.model.classifier(self.model.swin.layernorm(hidden).mean(dim=1))
        return logits

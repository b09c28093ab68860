"""A static forward pass over a stock Llama, with or without PEFT's LoRA layers.

Token-wise layers run on `[tokens, hidden]`. Only attention knows which tokens belong together.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from gaudi_core.kernels.attention import Attention, plain_attention
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows
from gaudi_llm.kernels.pointwise import Norm, Rope, plain_norm, plain_rope


@dataclass(frozen=True)
class Kernels:
    """The forms that the forward pass runs with. The defaults are the plain twins."""

    attention: Attention = plain_attention
    norm: Norm = plain_norm
    rope: Rope = plain_rope
    dtype: torch.dtype = torch.float32
    adapter_dtype: torch.dtype = torch.float32
    """See `Runtime.linear_dtype`."""


class Context(Protocol):
    """Tells attention which tokens belong together."""

    def attend(self, kernel: Attention, q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        """Takes and returns `[tokens, heads, size]`."""


class Rows(NamedTuple):
    """Gives each example a row in which it sees only itself. `data/batches.py` makes the indices."""

    grids: tuple[tuple[int, ...], ...]
    """The rows and width of each run of cells that attends in one call."""
    cell_token: Tensor | None
    token_cell: Tensor | None
    """Both are None where the tokens already lie in rows."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Rows":
        cell_token = inputs.get("cell_token")
        shape = (inputs["ids"] if cell_token is None else cell_token).shape
        return cls(inputs.get("grids", (tuple(shape),)), cell_token, inputs.get("token_cell"))

    def attend(self, kernel: Attention, q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        def mix(grid: tuple[int, ...], *cells: Tensor) -> Tensor:
            query, key, value = (each.unflatten(0, grid).transpose(1, 2) for each in cells)
            return kernel(query, key, value, None, rate, True).transpose(1, 2).flatten(0, 1)

        if self.cell_token is not None:
            q, k, v = (take_rows(each, self.cell_token.flatten()) for each in (q, k, v))
        if len(self.grids) == 1:
            mixed = mix(self.grids[0], q, k, v)
        else:
            sizes = [rows * width for rows, width in self.grids]
            mixed = torch.cat(list(map(mix, self.grids, *(each.split(sizes) for each in (q, k, v)))))
        return mixed if self.token_cell is None else take_rows(mixed, self.token_cell)


class Block(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.layer = layer
        self.kernels = kernels

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor, Tensor], context: Context) -> Tensor:
        layer, mlp = self.layer, self.layer.mlp
        hidden = hidden + self._attend(_normalize(layer.input_layernorm, hidden, self.kernels), rotation, context)
        normed = _normalize(layer.post_attention_layernorm, hidden, self.kernels)
        gated = mlp.act_fn(self._project(mlp.gate_proj, normed)) * self._project(mlp.up_proj, normed)
        return hidden + self._project(mlp.down_proj, gated)

    def _attend(self, hidden: Tensor, rotation: tuple[Tensor, Tensor, Tensor], context: Context) -> Tensor:
        stock, kernels = self.layer.self_attn, self.kernels
        q, k, v = (
            self._project(projection, hidden).unflatten(-1, (-1, stock.head_dim))
            for projection in (stock.q_proj, stock.k_proj, stock.v_proj)
        )
        q, k = (kernels.rope(each.transpose(0, 1)[None], *rotation)[0].transpose(0, 1) for each in (q, k))
        mixed = context.attend(kernels.attention, q, k, v, stock.attention_dropout if self.training else 0.0)
        return self._project(stock.o_proj, mixed.flatten(1))

    def _project(self, layer: Any, hidden: Tensor) -> Tensor:
        """`layer(hidden)`. A LoRA layer's own forward would widen its input to fp32, and scale its wide output."""
        dtype = self.kernels.dtype  # autocast does not reach fused kernels, so results are cast here
        if type(layer) is not lora.Linear or layer.lora_variant:
            return cast(Tensor, layer(hidden.to(dtype)).to(dtype))
        output = layer.base_layer(hidden.to(dtype))
        for name in layer.active_adapters:
            dropped = dropout_like(layer.lora_dropout[name], hidden.to(self.kernels.adapter_dtype))
            narrow = layer.lora_A[name](dropped) * layer.scaling[name]
            output = output + layer.lora_B[name](narrow.to(self.kernels.adapter_dtype))
        return cast(Tensor, output.to(dtype))


def _normalize(stock: Any, hidden: Tensor, kernels: Kernels) -> Tensor:
    return kernels.norm(hidden, stock.weight, stock.variance_epsilon)


class StaticLlama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, stock: Any, kernels: Kernels, positions: int, recompute: bool = False) -> None:
        """`stock` is a `LlamaForCausalLM` on the host, and `positions` the length of the longest example."""
        super().__init__()
        self.stock = stock
        self.kernels = kernels
        self.recompute = recompute
        self.blocks = nn.ModuleList(Block(layer, kernels) for layer in stock.model.layers)
        # From the stock module, which knows every kind of scaling, and on the host, where no autocast rounds angles.
        tables = stock.model.rotary_emb(torch.zeros((), dtype=kernels.dtype), torch.arange(positions)[None])
        for name, table in zip(("cos", "sin"), tables, strict=True):
            self.register_buffer(name, table[None], persistent=False)

    @staticmethod
    def obstacle(stock: Any, positions: int) -> str | None:
        """Why `stock` has no static forward pass, if it has none."""
        if type(stock) is not LlamaForCausalLM:
            return f"{type(stock).__name__} has none"
        kind = stock.model.rotary_emb.rope_type
        if kind == "longrope" or ("dynamic" in kind and positions > stock.config.max_position_embeddings):
            return f"{kind} RoPE, which depends on a batch's length, has none"
        return None

    def forward(self, ids: Tensor, positions: Tensor, wanted: Tensor, contexts: list[Context]) -> Tensor:
        """What the head reads for the tokens at the indices `wanted`. There is a context for each block."""
        with torch.autocast(ids.device.type, enabled=False):  # Gaudi's would widen the whole table
            hidden = self.stock.model.embed_tokens(ids.flatten()).to(self.kernels.dtype)
        rotation = self.cos, self.sin, positions[None]
        for block, context in zip(self.blocks, contexts, strict=True):
            hidden = run_block(block, hidden, rotation, context, recompute=self.recompute)
        return _normalize(self.stock.model.norm, take_rows(hidden, wanted), self.kernels)

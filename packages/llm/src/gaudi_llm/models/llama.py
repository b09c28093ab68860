"""A static forward pass over a stock Llama, with or without PEFT's LoRA layers.

Token-wise layers run on `[tokens, hidden]`. Only attention knows which tokens belong together.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from gaudi_core.kernels.attention import Attention, plain_attention
from gaudi_core.kernels.dropout import dropout_like
from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.recompute import run_block
from gaudi_core.kernels.rows import take_rows
from gaudi_core.kernels.varlen import Runs
from gaudi_llm.kernels.fp8 import call_together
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
    """Gives each example a row in which it sees only itself. Spare cells come last, where no causal query looks."""

    grids: Grids
    runs: Runs | None
    """With these, all examples lie end to end in one row."""

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> "Rows":
        return cls(Grids.of(inputs), Runs.of(inputs))

    def attend(self, kernel: Attention, q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        def mix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if self.runs is not None:
                return self.runs.attend(query.squeeze(0), key.squeeze(0), value.squeeze(0), rate, causal=True)[None]
            return kernel(
                query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, rate, True
            ).transpose(1, 2)

        return self.grids.map(mix, (q, k, v))


class Block(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.layer = layer
        self.kernels = kernels

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor, Tensor], context: Context) -> Tensor:
        layer, mlp = self.layer, self.layer.mlp
        hidden = hidden + self._attend(_normalize(layer.input_layernorm, hidden, self.kernels), rotation, context)
        normed = _normalize(layer.post_attention_layernorm, hidden, self.kernels)
        gate, up = self._project(normed, mlp.gate_proj, mlp.up_proj)
        return hidden + self._project(mlp.act_fn(gate) * up, mlp.down_proj)[0]

    def _attend(self, hidden: Tensor, rotation: tuple[Tensor, Tensor, Tensor], context: Context) -> Tensor:
        stock, kernels = self.layer.self_attn, self.kernels
        projected = self._project(hidden, stock.q_proj, stock.k_proj, stock.v_proj)
        q, k, v = (each.unflatten(-1, (-1, stock.head_dim)) for each in projected)
        q, k = (kernels.rope(each.transpose(0, 1)[None], *rotation).squeeze(0).transpose(0, 1) for each in (q, k))
        mixed = context.attend(kernels.attention, q, k, v, stock.attention_dropout if self.training else 0.0)
        return self._project(mixed.flatten(1), stock.o_proj)[0]

    def _project(self, hidden: Tensor, *layers: Any) -> list[Tensor]:
        """Each of `layers` on `hidden`. A LoRA layer's own forward would widen its input, and scale its wide output."""
        dtype = self.kernels.dtype  # autocast does not reach fused kernels, so results are cast here
        is_lora = [
            type(each) is lora.Linear and not each.lora_variant and not any(each.lora_bias.values()) for each in layers
        ]
        bases = [each.base_layer if adapted else each for each, adapted in zip(layers, is_lora, strict=True)]
        outputs = call_together(bases, hidden.to(dtype))
        for index, layer in enumerate(layers):
            for name in layer.active_adapters if is_lora[index] else ():
                dropped = dropout_like(layer.lora_dropout[name], hidden.to(self.kernels.adapter_dtype))
                narrow = layer.lora_A[name](dropped) * layer.scaling[name]
                outputs[index] = outputs[index] + layer.lora_B[name](narrow.to(self.kernels.adapter_dtype))
        return [each.to(dtype) for each in outputs]


def _normalize(stock: Any, hidden: Tensor, kernels: Kernels) -> Tensor:
    if any(stock.children()):  # PEFT has wrapped it, and trains a copy
        return stock(hidden).to(kernels.dtype)  # type: ignore[no-any-return]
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

    def run_blocks(self, ids: Tensor, positions: Tensor, contexts: Sequence[Context]) -> Tensor:
        """The last block's output. There is a context for each block."""
        with torch.autocast(ids.device.type, enabled=False):  # Gaudi's would widen the whole table
            hidden: Tensor = self.stock.model.embed_tokens(ids.flatten()).to(self.kernels.dtype)
        rotation = self.cos, self.sin, positions[None]
        for block, context in zip(self.blocks, contexts, strict=True):
            hidden = run_block(block, hidden, rotation, context, recompute=self.recompute)
        return hidden

    def read_out(self, hidden: Tensor, wanted: Tensor) -> Tensor:
        """What the head reads for the tokens at the indices `wanted`."""
        return _normalize(self.stock.model.norm, take_rows(hidden, wanted), self.kernels)

"""A stock decoder, run on examples that lie end to end as if they were one row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.lora import swap_lora
from gaudi_core.kernels.loss import Head
from gaudi_core.kernels.rows import take_rows
from gaudi_llm.models.attending import IMPLEMENTATION, Context, Packing
from gaudi_llm.models.swaps import Kernels, swap_norms, swap_rope


@dataclass(frozen=True)
class Anatomy:
    """What trials on a small copy have shown of a model."""

    logit_scale: float = 1.0
    logit_cap: float | None = None
    last_norm: str | None = None
    """The name of the decoder's child that gives its output."""
    norms: Mapping[type, int] = field(default_factory=dict)
    """See `find_rms_norms`."""
    has_usual_rope: bool = False
    head_size: int = 0
    has_window: bool = False
    needs_scores: bool = False
    mixes_tokens: bool = False
    """Outside attention, as a convolution or a state-space layer does. Each example then needs a row of its own."""


def embed(embedding: nn.Module, ids: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
    with torch.autocast(ids.device.type, enabled=False):  # Gaudi's would widen the whole table
        hidden: Tensor = embedding(ids)
        return (hidden if noise is None else with_noise(hidden, noise)).to(dtype)


def with_noise(hidden: Tensor, noise: Tensor) -> Tensor:
    """`noise` is how far each token's values may move either way, over the root of their number, as in NEFTune."""
    reach: Tensor = noise.view(*hidden.shape[:-1], 1) * hidden.shape[-1] ** -0.5
    return (hidden + (2 * torch.rand_like(hidden, dtype=torch.float32) - 1) * reach).to(hidden.dtype)


def unrecorded(config: Any) -> dict[str, bool]:
    """Arguments that keep a model from collecting what its config asks for, and no loss of ours reads."""
    names = ("output_router_logits", "output_hidden_states", "output_attentions")
    return {name: False for name in names if getattr(config.get_text_config(), name, False)}


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden


class PackedDecoder(nn.Module):
    def __init__(self, stock: Any, anatomy: Anatomy, kernels: Kernels, positions: int) -> None:
        """Takes over `stock`, whose own forward pass no longer runs. `positions` is the longest example's length."""
        super().__init__()
        self.anatomy, self.kernels, self.positions = anatomy, kernels, positions
        self.has_long_graphs = anatomy.mixes_tokens  # a scan over a row is unrolled
        self.decoder, self.embedding = stock.get_decoder(), stock.get_input_embeddings()
        self.head = Head(stock.get_output_embeddings(), anatomy.logit_scale, anatomy.logit_cap)
        self._options = unrecorded(stock.config)
        for module in self.decoder.modules():  # a layer that PEFT has replicated holds a config of its own
            if hasattr(module, "config"):
                module.config._attn_implementation = IMPLEMENTATION
        swap_norms(self.decoder, anatomy.norms, kernels)
        swap_lora(self, kernels.dtype, kernels.adapter_dtype)
        if anatomy.has_usual_rope:
            swap_rope(self.decoder, kernels, positions)
        self.last_norm: Any = getattr(self.decoder, anatomy.last_norm) if anatomy.last_norm else nn.Identity()
        # Put off, for the tokens that are read out. Older torch traces a method only through its own module.
        vars(self.last_norm).update(put_off=self.last_norm.forward, forward=_unchanged)

    def run_blocks(self, ids: Tensor, positions: Tensor, context: Context, noise: Tensor | None = None) -> Tensor:
        """The last block's output, as `[tokens, hidden]`."""
        kernels, rows = self.kernels, len(ids) if self.anatomy.mixes_tokens else 1
        outputs = self.decoder(
            inputs_embeds=embed(self.embedding, ids.view(rows, -1), kernels.dtype, noise),
            position_ids=positions.view(rows, -1),
            use_cache=False,
            return_dict=True,
            packing=Packing(context, kernels.attention, kernels.dtype),
            **self._options,
        )
        hidden: Tensor = outputs.last_hidden_state.flatten(0, 1)
        return hidden

    def read_out(self, hidden: Tensor, wanted: Tensor) -> Tensor:
        """What the head reads for the tokens at the indices `wanted`."""
        states: Tensor = self.last_norm.put_off(take_rows(hidden, wanted)[None]).squeeze(0)
        return states

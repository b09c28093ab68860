"""Producing an answer token by token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gaudi_core.kernels.attention import Attention, masked_score
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import Inference
from gaudi_core.training.task import Batch
from gaudi_llm.models.llama import StaticLlama

Step = Callable[[Sequence[int], int], Tensor]
"""Takes tokens and the position of the first, where 0 starts a new text. Returns the next logits, on the host."""

PROMPT_PIECE = 128
"""Prompts go in pieces of this many tokens, so that a run has two shapes whatever their lengths."""


class _Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    positions: Tensor
    mask: Tensor

    def attend(self, kernel: Attention, q: Tensor, k: Tensor, v: Tensor, rate: float) -> Tensor:
        self.keys.index_copy_(2, self.positions, k.transpose(0, 1)[None])
        self.values.index_copy_(2, self.positions, v.transpose(0, 1)[None])
        return kernel(q.transpose(0, 1)[None], self.keys, self.values, self.mask, rate)[0].transpose(0, 1)


class CachedLlama(nn.Module):
    """Keeps keys and values in buffers of one size, as long as the rotary tables."""

    def __init__(self, llama: StaticLlama) -> None:
        super().__init__()
        self.llama = llama
        shape = 1, llama.stock.config.num_key_value_heads, *llama.cos.shape[2:]
        self._names = [(f"keys_{index}", f"values_{index}") for index in range(len(llama.blocks))]
        for name in (name for pair in self._names for name in pair):
            self.register_buffer(name, llama.cos.new_zeros(shape), persistent=False)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        positions, llama = inputs["positions"], self.llama
        # This also hides what a piece's padding or an earlier text left in later slots, until it is overwritten.
        visible = torch.arange(llama.cos.shape[2], device=positions.device) <= positions[:, None]
        mask = torch.where(visible, 0, masked_score(llama.kernels.dtype)).to(llama.kernels.dtype)[None, None]
        caches = [_Cache(getattr(self, keys), getattr(self, values), positions, mask) for keys, values in self._names]
        hidden = llama.run_blocks(inputs["ids"], positions, caches)
        return {"logits": llama.stock.lm_head(llama.read_out(hidden, inputs["last"]))[0].float()}


def static_step(module: CachedLlama, runtime: Runtime) -> Step:
    """Decodes with a fixed cache, in two shapes: a piece of the prompt, and one token."""
    infer = Inference(module, runtime)

    def step(tokens: Sequence[int], position: int) -> Tensor:
        size = PROMPT_PIECE if position == 0 else 1
        for start in range(0, len(tokens), size):
            piece = list(tokens[start : start + size])
            inputs = {
                "ids": torch.tensor(piece + [0] * (size - len(piece))),
                "positions": position + start + torch.arange(size),
                "last": torch.tensor([len(piece) - 1]),
            }
            logits = infer(Batch(inputs, rows=(), count=0, tokens=len(piece), positions=size))["logits"]
        return logits.cpu()

    return step


def stock_step(stock: Any, runtime: Runtime) -> Step:
    """For a model with no static forward pass. Its cache grows, so each token is a new shape."""
    carried: dict[str, Any] = {}

    @torch.no_grad()
    def step(tokens: Sequence[int], position: int) -> Tensor:
        if position == 0:
            carried.clear()
        with runtime.autocast():
            outputs = stock.eval()(input_ids=runtime.to_device(torch.tensor([tokens])), use_cache=True, **carried)
        # The cache goes back in under the name that it came out with, which differs between models and releases.
        carried.update({name: value for name, value in outputs.items() if name != "logits"})
        runtime.mark_step()
        logits: Tensor = outputs.logits[0, -1].float().cpu()
        return logits

    return step

"""Producing an answer token by token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gaudi_core.kernels.caching import remember
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import Inference
from gaudi_core.training.task import Batch
from gaudi_llm.models.attending import Rule
from gaudi_llm.models.packed import PackedDecoder

Step = Callable[[Sequence[int], int], Tensor]
"""Takes tokens and the position of the first, where 0 starts a new text. Returns the next logits, on the host."""

PROMPT_PIECE = 128
"""Prompts go in pieces of this many tokens, so that a run has two shapes whatever their lengths."""


class _Cache(NamedTuple):
    """Attention over the tokens so far."""

    positions: Tensor
    size: int

    def attend(self, layer: Any, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        keys, values = remember(layer, k, v, self.positions, self.size)
        # This also hides what a piece's padding or an earlier text left in later slots, until it is overwritten.
        mask = rule.mask(self.positions, self.size, q.dtype)
        return rule.mix(q, keys, values, mask)[0].transpose(0, 1)


class CachedDecoder(nn.Module):
    """Maps some tokens of a text to the logits after one of them. Its first call makes the caches."""

    def __init__(self, packed: PackedDecoder) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        positions, packed = inputs["positions"], self.packed
        hidden = packed.run_blocks(inputs["ids"], positions, _Cache(positions, packed.positions))
        return {"logits": packed.head(packed.read_out(hidden, inputs["last"]))[0].float()}


def static_step(module: CachedDecoder, runtime: Runtime) -> Step:
    """Decodes with a fixed cache, in two shapes: a piece of the prompt, and one token."""
    # The caches must exist before anything is compiled or captured.
    with torch.no_grad(), runtime.autocast(), torch.compiler.set_stance("force_eager"):
        module.eval()(runtime.to_device({name: torch.tensor([0]) for name in ("ids", "positions", "last")}))
    runtime.mark_step()
    infer = Inference(module, runtime)

    def step(tokens: Sequence[int], position: int) -> Tensor:
        size = min(PROMPT_PIECE, module.packed.positions) if position == 0 else 1
        for start in range(0, len(tokens), size):
            start = min(start, module.packed.positions - size)  # no padding may lie past the model's last position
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
    """For a model with no packed forward pass. Its cache grows, so each token is a new shape."""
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

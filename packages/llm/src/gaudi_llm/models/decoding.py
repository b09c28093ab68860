"""Producing answers token by token, several at a time.

Each text has a lane, which is its own stretch of the cache. When its answer ends, the next prompt takes the lane.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gaudi_core.kernels.caching import remember
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.inference import Inference
from gaudi_core.training.task import Batch
from gaudi_llm.models.attending import Rule
from gaudi_llm.models.packed import PackedDecoder

PROMPT_PIECE = 128
"""Prompts go in pieces of this many tokens, so that a run has two shapes whatever their lengths."""


class Request(NamedTuple):
    ids: list[int]
    most: int
    """Tokens in the answer."""
    stops: Collection[int]


class Decoder(Protocol):
    """Both methods return logits on the host."""

    lanes: int

    def begin(self, lane: int, prompt: Sequence[int]) -> Tensor:
        """What follows a new text."""

    def advance(self, texts: Mapping[int, Sequence[int]]) -> Tensor:
        """A row for each lane. Of each of the `texts`, only the last token is new."""


def decode(
    decoder: Decoder, requests: Sequence[Request], choose: Callable[[Tensor], int]
) -> Iterator[tuple[int, int | None, bool]]:
    """A request's index with each of its tokens, and then with None and whether it ended at a stop."""
    owners, texts, taken = dict[int, int](), dict[int, list[int]](), 0
    while texts or taken < len(requests):
        if len(texts) < decoder.lanes and taken < len(requests):
            lane = min(set(range(decoder.lanes)) - texts.keys())
            owners[lane], texts[lane], taken = taken, list(requests[taken].ids), taken + 1
            logits = {lane: decoder.begin(lane, texts[lane])}
        else:
            logits = {lane: each for lane, each in enumerate(decoder.advance(texts)) if lane in texts}
        for lane, scores in logits.items():
            request, token = requests[owners[lane]], choose(scores)
            if not (stops := token in request.stops):
                texts[lane].append(token)
                yield owners[lane], token, False
            if stops or len(texts[lane]) == len(request.ids) + request.most:
                del texts[lane]
                yield owners[lane], None, stops


class _Cache(NamedTuple):
    """Attention over each lane's tokens so far."""

    positions: Tensor
    lanes: Tensor
    """Those that the tokens are in, as many in each: one lane, or all in their order."""
    slots: Tensor
    shape: tuple[int, int]
    """All lanes, and the slots of each."""

    def attend(self, layer: Any, rule: Rule, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (count, size), used = self.shape, len(self.lanes)
        held = remember(layer, k.transpose(0, 1)[None], v.transpose(0, 1)[None], self.slots, count * size)
        held = [each.view(-1, count, size, each.shape[-1]) for each in held]
        keys, values = ((each if used == count else each.index_select(1, self.lanes)).transpose(0, 1) for each in held)
        # This also hides what a piece's padding or an earlier text left in later slots, until it is overwritten.
        mask = rule.mask(self.positions, size, q.dtype).view(used, 1, -1, size)
        return rule.mix(q.unflatten(0, (used, -1)).transpose(1, 2), keys, values, mask).transpose(1, 2).flatten(0, 1)


class CachedDecoder(nn.Module):
    """Maps some tokens of each of some texts to the logits after one of them. Its first call makes the caches."""

    def __init__(self, packed: PackedDecoder, lanes: int = 1) -> None:
        super().__init__()
        self.packed, self.lanes = packed, lanes

    def inputs(self, lanes: Sequence[int], ids: Sequence[Sequence[int]], starts: Sequence[int], last: int) -> Batch:
        """For each lane as many `ids`, and the position of the first. `last` is the one whose logits are wanted."""
        width, numbers = len(ids[0]), torch.tensor(lanes)
        positions = torch.tensor(starts)[:, None] + torch.arange(width)
        inputs = {
            "ids": torch.tensor(ids).flatten(),
            "positions": positions.flatten(),
            "lanes": numbers,
            "slots": (numbers[:, None] * self.packed.positions + positions).flatten(),
            "last": torch.arange(len(lanes)) * width + last,
        }
        return Batch(inputs, rows=(), count=0, tokens=len(lanes) * (last + 1), positions=positions.numel())

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        positions, packed = inputs["positions"], self.packed
        cache = _Cache(positions, inputs["lanes"], inputs["slots"], (self.lanes, packed.positions))
        hidden = packed.run_blocks(inputs["ids"], positions, cache)
        return {"logits": packed.head(packed.read_out(hidden, inputs["last"])).float()}


class StaticDecoder:
    """Decodes with a fixed cache, in two shapes: a piece of one prompt, and one token in every lane."""

    def __init__(self, module: CachedDecoder, runtime: Runtime) -> None:
        self.lanes, self._module = module.lanes, module
        # The caches must exist before anything is compiled or captured.
        with torch.no_grad(), runtime.autocast(), torch.compiler.set_stance("force_eager"):
            module.eval()(runtime.to_device(self._next_tokens({}).inputs))
        runtime.mark_step()
        self._infer = Inference(module, runtime)

    def begin(self, lane: int, prompt: Sequence[int]) -> Tensor:
        positions = self._module.packed.positions
        size = min(PROMPT_PIECE, positions)
        for start in range(0, len(prompt), size):
            start = min(start, positions - size)  # no padding may lie past the model's last position
            piece = list(prompt[start : start + size])
            padded = piece + [0] * (size - len(piece))
            logits = self._infer(self._module.inputs([lane], [padded], [start], len(piece) - 1))["logits"]
        return logits.cpu()[0]

    def advance(self, texts: Mapping[int, Sequence[int]]) -> Tensor:
        return self._infer(self._next_tokens(texts))["logits"].cpu()

    def _next_tokens(self, texts: Mapping[int, Sequence[int]]) -> Batch:
        every = [texts.get(lane, [0]) for lane in range(self.lanes)]  # an idle lane writes to its own first slot
        return self._module.inputs(
            range(self.lanes), [each[-1:] for each in every], [len(each) - 1 for each in every], 0
        )


class StockDecoder:
    """For a model with no packed forward pass. Its cache grows, so each token is a new shape."""

    lanes = 1

    def __init__(self, stock: Any, runtime: Runtime) -> None:
        self._stock, self._runtime = stock, runtime
        self._carried: dict[str, Any] = {}

    def begin(self, lane: int, prompt: Sequence[int]) -> Tensor:
        self._carried.clear()
        return self._step(prompt)

    def advance(self, texts: Mapping[int, Sequence[int]]) -> Tensor:
        return self._step(texts[0][-1:])[None]

    @torch.no_grad()
    def _step(self, tokens: Sequence[int]) -> Tensor:
        with self._runtime.autocast():
            ids = self._runtime.to_device(torch.tensor([tokens]))
            outputs = self._stock.eval()(input_ids=ids, use_cache=True, **self._carried)
        # The cache goes back in under the name that it came out with, which differs between models and releases.
        self._carried.update({name: value for name, value in outputs.items() if name != "logits"})
        self._runtime.mark_step()
        logits: Tensor = outputs.logits[0, -1].float().cpu()
        return logits

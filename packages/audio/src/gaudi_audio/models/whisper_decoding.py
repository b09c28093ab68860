"""Greedy decoding of a batch. Its state stays on the device, so the host need not wait for each token."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_audio.data.whisper_text import OPEN, Prompt
from gaudi_audio.models.whisper import Decoder, Slot
from gaudi_core.common.prefetch import one_ahead
from gaudi_core.kernels.caching import remember
from gaudi_core.kernels.loss import Head
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.task import Batch

TOKENS_PER_LOOK = 8
"""How often the host of an accelerator looks whether all rows have ended."""
_LANGUAGE, _FIRST, _LATER = range(3)


class Search(nn.Module):
    """A step that is run twice does no harm, as a capture may do that."""

    allowed: Tensor
    tokens: Tensor
    states: Tensor

    def __init__(self, prompt: Prompt, vocabulary: int) -> None:
        super().__init__()
        self.prompt, self._end, self._size = prompt, prompt.end, prompt.most_tokens
        allowed = torch.ones(3, vocabulary, dtype=torch.bool)
        allowed[_LANGUAGE] = torch.isin(torch.arange(vocabulary), torch.tensor(prompt.languages, dtype=torch.int64))
        allowed[_FIRST:, [each for each in prompt.never if each < vocabulary]] = False
        allowed[_FIRST, [each for each in prompt.never_first if each < vocabulary]] = False
        self.register_buffer("allowed", allowed, persistent=False)

    def reserve(self, rows: int, decoder: Decoder) -> None:
        """Make the buffers, which must exist before a pass is compiled or captured."""
        if hasattr(self, "tokens") and len(self.tokens) == rows:
            return
        config, like = decoder.stock.config, torch.zeros((), dtype=decoder.dtype, device=self.allowed.device)
        states = like.new_zeros(rows, config.max_source_positions, config.d_model)
        self.register_buffer("states", states, persistent=False)
        self.register_buffer("tokens", like.new_zeros(rows, self._size, dtype=torch.int64), persistent=False)
        heads = config.decoder_attention_heads
        blank, first = like.new_zeros(rows, heads, 1, config.d_model // heads), self.tokens.new_zeros(1)
        for block in decoder.blocks:
            remember(block, blank, blank, first, self._size)

    def first_tokens(self, rows: int, examples: int) -> Tensor:
        """Each row's prompt, with `OPEN` where the model chooses. A spare row has ended already."""
        tokens = torch.full((examples, self._size), self._end)
        tokens[:rows] = torch.tensor(self.prompt.ids + [OPEN] * (self._size - len(self.prompt.ids)))
        return tokens

    def begin(self, tokens: Tensor, states: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.states.copy_(states)

    def step(self, inputs: Mapping[str, Any], decoder: Decoder, head: Head) -> Tensor:
        position, following = inputs["position"], inputs["position"] + 1
        last, given = (self.tokens.index_select(1, each).squeeze(1) for each in (position, following))
        logits = head(decoder(last, position, self.states, Slot(position, self._size), None))
        likeliest = torch.where(self.allowed.index_select(0, inputs["rule"]), logits, -torch.inf).argmax(dim=-1)
        chosen = torch.where(last == self._end, last, torch.where(given == OPEN, likeliest, given))
        return self.tokens.index_copy_(1, following, chosen.unsqueeze(1))

    def run(self, forward: Callable[[Batch], dict[str, Tensor]], runtime: Runtime, in_step: bool) -> Tensor:
        """Launch steps until all rows have ended. Ranks that share their weights must keep `in_step`."""
        on_cpu, prompted = runtime.device.type == "cpu", len(self.prompt.ids)

        def launch() -> Iterator[tuple[int, Tensor]]:
            for filled in range(1, self._size):
                rule = _LANGUAGE if filled < prompted else _FIRST if filled == prompted else _LATER
                inputs = {"position": torch.tensor([filled - 1]), "rule": torch.tensor([rule])}
                tokens = forward(Batch(inputs, rows=(), count=0, tokens=0, positions=0))["tokens"]
                if on_cpu or filled % TOKENS_PER_LOOK == 0 or filled + 1 == self._size:
                    yield filled, tokens

        # One look late, so that the device has work while the host waits.
        for filled, tokens in launch() if on_cpu else one_ahead(launch()):
            on_host = tokens.cpu()
            has_ended = bool((on_host[:, filled] == self._end).all())
            if all(current_world().gather(has_ended)) if in_step else has_ended:
                break
        return on_host

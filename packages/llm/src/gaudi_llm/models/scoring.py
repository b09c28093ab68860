"""The modules that map a batch to its summed loss: over packed examples, or over any stock model on padded rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.loss import Head, summed_scores, token_losses
from gaudi_core.kernels.rows import take_rows
from gaudi_llm.models.attending import Rows
from gaudi_llm.models.balancing import Balancing
from gaudi_llm.models.packed import PackedDecoder, unrecorded, with_noise

Inputs = Mapping[str, Any]


class Scores(nn.Module, ABC):
    head: Head
    rows_per_chunk: int
    balancing: Balancing | None = None
    neftune_alpha = 0.0
    """These two need a batch with `details`, and act in training alone."""

    @abstractmethod
    def hidden(self, inputs: Inputs) -> Tensor:
        """Of every token. What follows must be one function, to be one graph where blocks are compiled apart."""

    def states(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """What the head reads, for each scored token."""
        return take_rows(hidden, inputs["scored_token"])

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        states, is_scored = self.states(self.hidden(inputs), inputs), inputs["is_scored"]
        scores = summed_scores(self.head, states, inputs["targets"], is_scored, self.rows_per_chunk)
        return {**scores, "loss": self.balanced(scores["loss"], is_scored, inputs)}

    def token_losses(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        """Also of the spare slots. `balanced` must follow."""
        return token_losses(self.head, self.states(hidden, inputs), inputs["targets"], self.rows_per_chunk)

    def balanced(self, loss: Tensor, is_term: Tensor, inputs: Inputs) -> Tensor:
        """A summed `loss`, with the routers' for each of its terms."""
        if self.balancing is None:
            return loss
        extra = self.balancing.take_loss(inputs["token_count"])
        return loss + extra * is_term.sum() if self.training else loss

    def _noise(self, inputs: Inputs) -> Tensor | None:
        return self.neftune_alpha * inputs["row_length"].rsqrt() if self.training and self.neftune_alpha else None


class PackedScores(Scores):
    def __init__(self, packed: PackedDecoder, rows_per_chunk: int) -> None:
        super().__init__()
        self.packed, self.head, self.rows_per_chunk = packed, packed.head, rows_per_chunk

    def hidden(self, inputs: Inputs) -> Tensor:
        return self.packed.run_blocks(inputs["ids"], inputs["positions"], Rows.of(inputs), self._noise(inputs))

    def states(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return self.packed.read_out(hidden, inputs["scored_token"])


class StockScores(Scores):
    """The model's own forward pass gives the logits, so nothing is left for the head to do."""

    def __init__(self, stock: Any, rows_per_chunk: int) -> None:
        super().__init__()
        self.stock, self.head, self.rows_per_chunk = stock, Head(nn.Identity()), rows_per_chunk
        self._options = unrecorded(stock.config)

    def hidden(self, inputs: Inputs) -> Tensor:
        # The padding is on the right, where a causal model never looks. Without any mask, though, transformers would
        # read the positions from the device, to look for packed rows.
        ids, noise = inputs["ids"], self._noise(inputs)
        with ExitStack() as hooks:
            if noise is not None:  # some models treat given embeddings differently
                embedding = self.stock.get_input_embeddings()
                hooks.enter_context(embedding.register_forward_hook(lambda *call: with_noise(call[2], noise)))
            outputs = self.stock(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **self._options)
        logits: Tensor = outputs.logits.flatten(0, 1)
        return logits

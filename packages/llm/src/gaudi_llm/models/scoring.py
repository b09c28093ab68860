"""The modules that map a batch to its summed loss: over the static forward pass, or over any stock model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.grids import Grids
from gaudi_core.kernels.rows import take_rows
from gaudi_llm.kernels.loss import chunked_scores, plain_scores
from gaudi_llm.models.llama import Rows, StaticLlama


class StaticScores(nn.Module):
    """The loss of packed rows, through our forward pass."""

    def __init__(self, llama: StaticLlama, rows_per_chunk: int) -> None:
        super().__init__()
        self.llama = llama
        self._rows_per_chunk = rows_per_chunk

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        llama = self.llama
        hidden = llama.run_blocks(inputs["ids"], inputs["positions"], [Rows(Grids.of(inputs))] * len(llama.blocks))
        states = llama.read_out(hidden, inputs["scored_token"])
        return chunked_scores(llama.stock.lm_head, states, inputs["targets"], inputs["is_scored"], self._rows_per_chunk)

    def logits(self, inputs: Mapping[str, Any]) -> Tensor:
        """Of the scored tokens, all at once. Only checks need them."""
        llama = self.llama
        hidden = llama.run_blocks(inputs["ids"], inputs["positions"], [Rows(Grids.of(inputs))] * len(llama.blocks))
        logits: Tensor = llama.stock.lm_head(llama.read_out(hidden, inputs["scored_token"]))
        return logits


class StockScores(nn.Module):
    """The loss of padded rows, through the model's own forward pass."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        # The padding is on the right, where a causal model never looks. Without any mask, though, transformers would
        # read the positions from the device, to look for packed rows.
        ids = inputs["ids"]
        logits = self.stock(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.flatten(0, 1)
        return plain_scores(take_rows(logits, inputs["scored_token"]), inputs["targets"], inputs["is_scored"])

"""The modules that map a batch to its summed loss: over the static forward pass, or over any stock model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.kernels.rows import take_rows
from gaudi_llm.kernels.loss import chunked_scores, plain_scores
from gaudi_llm.models.llama import Rows, StaticLlama


class StaticScores(nn.Module):
    """The loss of packed rows, through our forward pass."""

    def __init__(self, llama: StaticLlama, rows_per_chunk: int) -> None:
        super().__init__()
        self.llama = llama
        self._rows_per_chunk = rows_per_chunk

    def hidden(self, inputs: Mapping[str, Any]) -> Tensor:
        """Of every token. The rest is one function, and so one graph."""
        return self.llama.run_blocks(inputs["ids"], inputs["positions"], [Rows.of(inputs)] * len(self.llama.blocks))

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        states, head = self.llama.read_out(self.hidden(inputs), inputs["scored_token"]), self.llama.stock.lm_head
        return chunked_scores(head, states, inputs["targets"], inputs["is_scored"], self._rows_per_chunk)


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

"""The forward pass that a model takes in training and evaluation, with the batches that it needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from gaudi_core.kernels.recompute import enable_recompute
from gaudi_core.kernels.varlen import choose_varlen
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.batches import PackedExamples, PaddedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels.loss import LEAST_ROWS_PER_CHUNK, rows_per_chunk
from gaudi_llm.models.loading import repeated_blocks
from gaudi_llm.models.scoring import StaticScores, StockScores
from gaudi_llm.models.selfcheck import build_static


class ForwardPath(NamedTuple):
    module: nn.Module
    blocks: Sequence[nn.Module]
    batched: Callable[[Sequence[Example]], PaddedExamples]


def choose_path(stock: Any, longest: int, args: LoraArguments, runtime: Runtime) -> ForwardPath:
    llama = build_static(stock, longest, args, runtime, args.gradient_checkpointing)
    static = runtime.max_shapes is not None
    packs = llama is not None and not args.dataset_concatenation
    varlen = packs and choose_varlen(runtime, stock.model.layers[0].self_attn.head_dim, causal=True)

    def batched(examples: Sequence[Example]) -> PaddedExamples:
        multiple = LEAST_ROWS_PER_CHUNK if static else 1  # whole chunks share their compiled ops
        if not packs:
            return PaddedExamples(examples, multiple)
        ragged = runtime.device.type == "cpu" and not static
        return PackedExamples(examples, multiple, args.share_prefixes, ragged, varlen)

    if llama is None:
        if args.gradient_checkpointing and not choose_strategy(runtime).shards_weights:
            enable_recompute(stock)
        return ForwardPath(StockScores(stock), repeated_blocks(stock), batched)
    chunk = rows_per_chunk(stock.config.vocab_size, runtime.device)
    return ForwardPath(StaticScores(llama, chunk), list(llama.blocks), batched)

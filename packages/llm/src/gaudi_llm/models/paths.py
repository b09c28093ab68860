"""The forward pass that a model takes in training and evaluation, with the batches that it needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from gaudi_core.kernels.loss import rows_per_chunk
from gaudi_core.kernels.recompute import enable_recompute, recompute_inside_hooks
from gaudi_core.kernels.varlen import choose_varlen
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.data.batches import PackedExamples, PaddedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.models.anatomy import repeated_blocks
from gaudi_llm.models.balancing import choose_balancing
from gaudi_llm.models.packed import Anatomy
from gaudi_llm.models.scoring import PackedScores, Scores, StockScores
from gaudi_llm.models.selfcheck import build_packed

_SCORED_MULTIPLE = 64


class ForwardPath(NamedTuple):
    module: Scores
    blocks: Sequence[nn.Module]
    batched: Callable[[Sequence[Example]], PaddedExamples]


def choose_path(stock: Any, longest: int, args: TuningArguments, runtime: Runtime) -> ForwardPath:
    config, blocks = stock.config.get_text_config(), repeated_blocks(stock)
    packed, chunk = build_packed(stock, longest, args, runtime), rows_per_chunk(config.vocab_size, runtime.device)
    module = PackedScores(packed, chunk) if packed else StockScores(stock, chunk)
    module.neftune_alpha = args.neftune_noise_alpha
    module.balancing = choose_balancing(stock, blocks, args.router_aux_loss_coef) if args.do_train else None
    if args.gradient_checkpointing and not choose_strategy(runtime).shards_weights:
        if blocks and (packed or module.balancing):
            for block in blocks:
                recompute_inside_hooks(block)
        else:
            enable_recompute(stock)

    is_static = runtime.max_shapes is not None
    options: dict[str, Any] = {
        "scored_multiple": _SCORED_MULTIPLE if is_static else 1,
        "details": bool(module.neftune_alpha or module.balancing),
    }
    if not packed or packed.anatomy.mixes_tokens or args.dataset_concatenation:
        return ForwardPath(module, blocks, partial(PaddedExamples, **options))
    options |= {
        "share_prefixes": args.share_prefixes and not module.neftune_alpha,  # each row has noise of its own
        "varlen": _attends_plainly(packed.anatomy, config, longest)
        and choose_varlen(runtime, packed.anatomy.head_size, causal=True),
    }
    return ForwardPath(module, blocks, partial(PackedExamples, **options))


def _attends_plainly(anatomy: Anatomy, config: Any, longest: int) -> bool:
    return not (anatomy.needs_scores or (anatomy.has_window and (getattr(config, "sliding_window", 0) or 0) < longest))

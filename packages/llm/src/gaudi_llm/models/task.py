"""Causal language modelling as the trainer sees it."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn

from gaudi_core.data.splits import Purpose
from gaudi_core.kernels.recompute import enable_recompute
from gaudi_core.kernels.varlen import choose_varlen
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Batch, Task
from gaudi_llm.arguments import FormName, LoraArguments
from gaudi_llm.data.batches import PackedExamples, PaddedExamples
from gaudi_llm.data.encoding import Example
from gaudi_llm.data.forms import save_form
from gaudi_llm.kernels.loss import LEAST_ROWS_PER_CHUNK, rows_per_chunk
from gaudi_llm.models.adapters import adapter_settings, read_weights, save_adapter
from gaudi_llm.models.loading import repeated_blocks
from gaudi_llm.models.scoring import StaticScores, StockScores
from gaudi_llm.models.selfcheck import build_static

_PURPOSES: tuple[Purpose, Purpose] = ("train", "eval")
_LARGEST_EXPONENT = 709  # whose power of e is still a float, and so valid JSON


def _flops(module: nn.Module) -> float:
    """For one token. A frozen weight takes two products and a trained one three. A sharded one looks empty."""
    return sum((4.0 + 2 * each.requires_grad) * getattr(each, "ds_numel", each.numel()) for each in module.parameters())


class LanguageModelling(Task):
    metric_names = ("accuracy",)

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        form: FormName,
        splits: Mapping[Purpose, Sequence[Example]],
        args: LoraArguments,
        runtime: Runtime,
        now: datetime | None = None,
    ) -> None:
        """`model` is a `PeftModel` or, for evaluation alone, a stock one."""
        self.model = model
        self._tokenizer = tokenizer
        self._form, self._now = form, now
        self._args = args
        stock: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        longest = max(len(example.ids) for examples in splits.values() for example in examples)
        llama = build_static(stock, longest, args, runtime, args.gradient_checkpointing)
        static = runtime.max_shapes is not None
        if llama is None:
            self.module, self.blocks = StockScores(stock), repeated_blocks(stock)
            if args.gradient_checkpointing and not choose_strategy(runtime).shards_weights:
                enable_recompute(stock)
        else:
            chunk = rows_per_chunk(stock.config.vocab_size, runtime.device)
            self.module, self.blocks = StaticScores(llama, chunk), list(llama.blocks)
        packs = llama is not None and not args.dataset_concatenation
        varlen = packs and choose_varlen(runtime, stock.model.layers[0].self_attn.head_dim, causal=True)

        def batched(examples: Sequence[Example]) -> PaddedExamples:
            multiple = LEAST_ROWS_PER_CHUNK if static else 1  # whole chunks share their compiled ops
            if not packs:
                return PaddedExamples(examples, multiple)
            ragged = runtime.device.type == "cpu" and not static
            return PackedExamples(examples, multiple, args.share_prefixes, ragged, varlen)

        self.train_data, self.eval_data = (batched(splits[each]) if each in splits else None for each in _PURPOSES)
        self.flops_per_token = _flops(nn.ModuleList(self.blocks))
        self.flops_per_term = _flops(stock.get_output_embeddings())

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"correct": int(outputs["correct"]), "scored": batch.count}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": totals["correct"] / max(1, totals["scored"])}

    def final_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(scores["eval_loss"], _LARGEST_EXPONENT))} if "eval_loss" in scores else {}

    def settings(self) -> dict[str, Any]:
        return adapter_settings(self.model) | {"--fp8": self._args.fp8}

    def save(self, folder: Path) -> None:
        save_adapter(self.model, folder)
        self._tokenizer.save_pretrained(folder)
        save_form(folder, self._form, self._now)

    def load_weights(self, folder: Path) -> None:
        read_weights(self.model, folder)

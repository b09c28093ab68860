"""Causal language modelling as the trainer sees it."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn

from gaudi_core.data.splits import Purpose
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.task import Batch, Task
from gaudi_llm.arguments import FormName, LoraArguments
from gaudi_llm.data.encoding import Example
from gaudi_llm.data.forms import save_form
from gaudi_llm.kernels.nf4 import Nf4Linear
from gaudi_llm.models.adalora import AdaLora, Penalized
from gaudi_llm.models.adapter_files import read_weights, save_adapter
from gaudi_llm.models.adapters import SETTINGS_IF_UNSAID, adapter_settings
from gaudi_llm.models.paths import choose_path

_PURPOSES: tuple[Purpose, Purpose] = ("train", "eval")
_LARGEST_EXPONENT = 709  # whose power of e is still a float, and so valid JSON


def _flops(module: nn.Module) -> float:
    """For one token. A frozen weight takes two products and a trained one three. A sharded one looks empty."""
    packed = {each.weight for each in module.modules() if isinstance(each, Nf4Linear)}  # two weights in a byte
    sizes = {each: getattr(each, "ds_numel", each.numel()) * (1 + (each in packed)) for each in module.parameters()}
    return sum((4.0 + 2 * each.requires_grad) * size for each, size in sizes.items())


class LanguageModelling(Task):
    metric_names = ("accuracy",)
    settings_if_unsaid = SETTINGS_IF_UNSAID | {"--load_in_4bit": False}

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
        self.module, self.blocks, batched = choose_path(stock, longest, args, runtime)
        self.train_data, self.eval_data = (batched(splits[each]) if each in splits else None for each in _PURPOSES)
        self.flops_per_token = _flops(nn.ModuleList(self.blocks))
        self.flops_per_term = _flops(stock.get_output_embeddings())
        if args.do_train and isinstance(getattr(model, "active_peft_config", None), peft.AdaLoraConfig):
            self.companion = adalora = AdaLora(model, runtime)
            self.module = Penalized(self.module, adalora)

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"correct": int(outputs["correct"]), "scored": batch.count}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": totals["correct"] / max(1, totals["scored"])}

    def final_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(scores["eval_loss"], _LARGEST_EXPONENT))} if "eval_loss" in scores else {}

    def settings(self) -> dict[str, Any]:
        args = self._args
        return adapter_settings(self.model, args) | {"--fp8": args.fp8, "--load_in_4bit": args.load_in_4bit}

    def save(self, folder: Path) -> None:
        save_adapter(self.model, folder)
        self._tokenizer.save_pretrained(folder)
        save_form(folder, self._form, self._now)

    def load_weights(self, folder: Path) -> None:
        read_weights(self.model, folder)

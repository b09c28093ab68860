"""Causal language modelling as the trainer sees it."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn

from gaudi_core.data.splits import PURPOSES, Purpose
from gaudi_core.kernels.flops import score_flops, weight_flops
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.adapter_files import read_weights, save_adapter
from gaudi_core.training.row_stream import RowUpdates
from gaudi_core.training.task import Batch, Examples, Task
from gaudi_llm.arguments import FormName, TuningArguments
from gaudi_llm.data.encoding import Encoder, Example
from gaudi_llm.data.forms import save_form
from gaudi_llm.kernels.experts import expert_layers
from gaudi_llm.kernels.nf4 import Nf4Linear
from gaudi_llm.models.adalora import AdaLora, Penalized
from gaudi_llm.models.adapters import SETTINGS_IF_UNSAID, adapter_settings
from gaudi_llm.models.loading import Source
from gaudi_llm.models.paths import ForwardPath, choose_path
from gaudi_llm.models.scoring import PackedScores
from gaudi_llm.models.usage import text_usage

_ATTENTION_OUTPUT = re.compile(r"(?<!linear_)(attn|attention)\.(o_proj|out_proj|c_proj|dense)$")
_LARGEST_EXPONENT = 709  # whose power of e is still a float, and so valid JSON


def _flops(module: nn.Module, experts_share: float = 1.0) -> float:
    shares: dict[Tensor, float] = dict.fromkeys(module.parameters(), 1.0)
    for layer in module.modules():
        if isinstance(layer, Nf4Linear):  # two weights in a byte
            shares[layer.weight] *= 2
        if isinstance(scale := getattr(layer, "scale", None), nn.Parameter):  # of narrow weights
            shares[scale] = 0
    for weight in nn.ModuleList(expert_layers(module)).parameters():
        shares[weight] *= experts_share
    return sum(share * weight_flops([weight]) for weight, share in shares.items())


def _attention_channels(blocks: nn.Module) -> int:
    """Of all layers together. They are read off the output projections, as a config's sizes may differ by layer."""
    outputs = (each for name, each in blocks.named_modules() if _ATTENTION_OUTPUT.search(name))
    return sum(getattr(each, "in_features", None) or getattr(each, "nx", 0) for each in outputs)


class LanguageModelling(Task):
    metric_names: Sequence[str] = ("accuracy",)
    settings_if_unsaid = SETTINGS_IF_UNSAID | {"--load_in_4bit": False, "--neftune_noise_alpha": 0}
    stream: RowUpdates | None = None

    def __init__(
        self,
        model: Any,
        source: Source,
        form: FormName,
        splits: Mapping[Purpose, Sequence[Example]],
        args: TuningArguments,
        runtime: Runtime,
        now: datetime | None = None,
    ) -> None:
        """`model` is a `PeftModel` or a stock one."""
        self.model = model
        self._source, self._runtime = source, runtime
        self._form, self._now = form, now
        self._args = args
        stock: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        longest = max(len(example.ids) for examples in splits.values() for example in examples)
        self.longest = min(args.max_seq_length, source.positions) if args.streaming and args.do_train else longest
        """The most tokens that an example may have."""
        path = choose_path(stock, self.longest, args, runtime)
        self.blocks, (self.module, batched) = path.blocks, self._arrange(path)
        self.batched = batched
        self.train_data, self.eval_data, self.test_data = (
            batched(splits[each]) if each in splits else None for each in PURPOSES
        )
        experts = max([1, *(getattr(each, "num_experts", 1) for each in expert_layers(stock))])
        chosen = getattr(stock.config.get_text_config(), "num_experts_per_tok", None) or experts
        self.flops_per_token = _flops(nn.ModuleList(self.blocks), chosen / experts)
        # Experts would have to be static from the start, and a scan over a row is unrolled.
        is_plain = not (expert_layers(stock) or args.fp8 or args.load_in_4bit)
        is_packed = isinstance(path.module, PackedScores) and not path.module.packed.has_long_graphs
        self.gains_from_compiling = is_plain and is_packed
        self.flops_per_term = _flops(stock.get_output_embeddings())
        self.flops_per_score = score_flops(_attention_channels(nn.ModuleList(self.blocks)))
        if args.do_train and isinstance(getattr(model, "active_peft_config", None), peft.AdaLoraConfig):
            self.companion = adalora = AdaLora(model, runtime)
            self.module = Penalized(self.module, adalora)

    def _arrange(self, path: ForwardPath) -> tuple[nn.Module, Callable[[Sequence[Example]], Examples]]:
        """The module that gives the loss, and what makes its batches."""
        return path.module, path.batched

    def preview(self, data: Any) -> Sequence[tuple[str, str]]:
        return [("Example", self._show(data.examples[0]))]

    def _encoder(self) -> Encoder:
        return Encoder(self._source.tokenizer, self._source.generation_config(), True, datetime.now())

    def _show(self, example: Example) -> str:
        return f"{len(example.ids):,} tokens, with what is scored between « and »: {self._encoder().show(example)}"

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"correct": int(outputs["correct"]), "scored": batch.count}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        return {"accuracy": totals["correct"] / max(1, totals["scored"])}

    def final_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(scores["eval_loss"], _LARGEST_EXPONENT))} if "eval_loss" in scores else {}

    @property
    def _is_adapted(self) -> bool:
        return isinstance(self.model, peft.PeftModel)

    def settings(self) -> dict[str, Any]:
        names = "fp8", "load_in_4bit", "neftune_noise_alpha", "router_aux_loss_coef", "train_on_inputs"
        own = {f"--{name}": getattr(self._args, name) for name in names}
        return own | (adapter_settings(self.model, self._args) if self._is_adapted else {})

    def usage(self) -> str:
        return text_usage(self._form, self._encoder().declared_stops(self._form), self._is_adapted)

    def save(self, folder: Path) -> None:
        if self._is_adapted:
            save_adapter(self.model, folder)
        else:
            super().save(folder)
        self._source.save_preprocessing(folder, whole=not self._is_adapted)
        save_form(folder, self._form, self._now)

    def load_weights(self, folder: Path) -> None:
        if self._is_adapted:
            read_weights(self.model, folder)
        else:
            super().load_weights(folder)

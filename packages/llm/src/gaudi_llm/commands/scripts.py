"""The packed pass for a script's own causal language model. `GaudiTrainer` finds it through an entry point."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch

from gaudi_core.api.packing import NotPacked, PackedPath
from gaudi_core.common.errors import first_line
from gaudi_core.kernels.lora import swap_lora
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_core.training.task import Batch, Shape
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.commands.trial import trial
from gaudi_llm.data.collated import PackedRows, Row, unpadded_rows
from gaudi_llm.kernels.experts import expert_layers
from gaudi_llm.models.obstacles import Unpackable
from gaudi_llm.models.paths import choose_path
from gaudi_llm.models.selfcheck import examine
from gaudi_llm.models.twin import build_twin, check_loss, check_unchanged, hook_tables, stock_inside

_OWN_POSITIONS = "the model does not count the padding on a row's left in its positions"


class PackedCausalLM(PackedPath):
    """A row's sizes are its tokens, its scored tokens, the padding on its left, and its batch's width."""

    package = "gaudi-llm"

    def __init__(self, model: Any) -> None:
        check_unchanged(model)
        self._stock, self._hooks = stock_inside(model), hook_tables(model)
        self._hook_count = sum(map(len, self._hooks))

    def measure(self, inputs: Mapping[str, Any]) -> list[Shape]:
        return [(*_counts(row), row.start, inputs["input_ids"].shape[1]) for row in unpadded_rows(inputs)]

    def check(self, sizes: Sequence[Shape]) -> None:
        *_, start, self._width = map(max, zip(*sizes, strict=True))
        try:
            self._anatomy = examine(self._stock, self._width)
            with torch.random.fork_rng(devices=[]), quiet_transformers():
                torch.default_generator.manual_seed(0)
                self._takes_left_padding = check_loss(self._stock, self._anatomy)
        except (NotPacked, Unpackable) as error:
            raise NotPacked(str(error)) from None
        except Exception as error:  # a model's code raises any kind
            raise NotPacked(f"the self-check raised {type(error).__name__}: {first_line(error)}") from error
        if start and not self._takes_left_padding:
            raise NotPacked(_OWN_POSITIONS)

    def build(self, runtime: Runtime) -> None:
        stock, precise = self._stock, copy.copy(runtime)
        adapters = [weight for name, weight in stock.named_parameters() if ".lora_" in name]
        is_mixed = runtime.dtype != torch.float32
        if not is_mixed:  # the weights may be narrow all the same, as the script loaded them
            precise.dtype = stock.get_input_embeddings().weight.dtype
        recomputes = any(vars(each).get("gradient_checkpointing") for each in stock.modules())
        args = TuningArguments(model_name_or_path="", share_prefixes=False, gradient_checkpointing=recomputes)
        self.module, self.blocks, batched = choose_path(build_twin(stock), self._width, args, precise)
        self._options = cast("partial[Any]", batched).keywords
        if adapters and not is_mixed:
            swap_lora(self.module, precise.dtype, adapters[0].dtype)
        self.trial = trial("Mixtral" if self._anatomy.has_window or expert_layers(stock) else "Llama", bool(adapters))

    def needs(self, sizes: Sequence[Shape]) -> Shape:
        return PackedRows.shape_for([size[:2] for size in sizes], **self._options)

    def pack(self, inputs: Mapping[str, Any], shape: Shape) -> Batch:
        rows = unpadded_rows(inputs)
        if sum(map(len, self._hooks)) > self._hook_count:
            raise NotPacked("the model has been given a hook")
        if inputs["input_ids"].shape[1] > self._width:
            raise NotPacked("they are wider than any that the collator made at first")
        if not self._takes_left_padding and any(row.start for row in rows):
            raise NotPacked(_OWN_POSITIONS)
        data, every = PackedRows(rows, **self._options), range(len(rows))
        return data.collate(every, tuple(map(max, shape, data.needs(every))), None)


def _counts(row: Row) -> tuple[int, int]:
    return len(row.example.ids), len(row.targets)

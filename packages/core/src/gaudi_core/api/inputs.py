"""What a script's model takes: which columns, which of them are labels, and which may be padded."""

import inspect
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.generic import find_labels

from gaudi_core.training.task import NO_LABEL


@dataclass(frozen=True)
class ModelInputs:
    columns: Collection[str]
    labels: Sequence[str]
    loss_terms: Literal["labels", "shifted labels", "rows"]
    sides: Mapping[str, Mapping[str, int]]
    """For each column whose length may vary: the inputs that are as wide as it, with the values that pad them."""
    longest: int | None
    """The most positions that the model has."""

    def count(self, inputs: Mapping[str, Any], rows: int) -> int:
        """The number of terms in the model's own loss."""
        labels = inputs.get("labels")
        is_per_row = not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim()
        return rows if self.loss_terms == "rows" or is_per_row else int(self.count_labels(inputs))

    def count_labels(self, inputs: Mapping[str, Any]) -> Tensor:
        """transformers' `num_items_in_batch`."""
        labels = inputs["labels"][..., 1:] if self.loss_terms == "shifted labels" else inputs["labels"]
        return torch.ne(inputs.get("shift_labels", labels), NO_LABEL).sum()


def unwrapped(model: nn.Module) -> Any:
    """A PEFT model's base, or the model itself."""
    return model.get_base_model() if is_peft(model) else model  # type: ignore[operator]


def is_a(model: Any, suffix: str) -> bool:
    return any(kind.__name__.endswith(suffix) for kind in type(unwrapped(model)).__mro__)


def is_peft(model: Any) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def takes(function: Any, name: str | None = None) -> bool:
    """Whether it has such a parameter, or takes any keyword."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind == each.VAR_KEYWORD for each in parameters.values())


def describe_inputs(model: nn.Module, label_names: Sequence[str] | None) -> ModelInputs:
    stock = unwrapped(model)
    config = getattr(stock, "config", None)
    labels = label_names or find_labels(type(stock))
    is_two_sided, is_ctc = getattr(config, "is_encoder_decoder", False), is_a(model, "ForCTC")
    is_causal = any(is_a(model, name) for name in ("ForCausalLM", *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
    pad_id = getattr(config, "pad_token_id", None) or 0
    source = {"input_ids": pad_id, "input_values": 0, "attention_mask": 0, "token_type_ids": 0}
    target = {"labels": NO_LABEL, "decoder_input_ids": pad_id, "decoder_attention_mask": 0}
    main = "input_values" if getattr(stock, "main_input_name", None) == "input_values" else "input_ids"
    return ModelInputs(
        {*inspect.signature(stock.forward).parameters, "label", "label_ids", *labels},
        labels,
        loss_terms="rows" if is_ctc else "shifted labels" if is_causal and not is_two_sided else "labels",
        sides={main: source, "labels": target} if is_two_sided or is_ctc else {main: source | {"labels": NO_LABEL}},
        longest=getattr(config, "max_position_embeddings", None) if main == "input_ids" else None,
    )


def default_collator(processor: Any) -> Any:
    can_pad = isinstance(processor, transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor)
    return transformers.DataCollatorWithPadding(processor) if can_pad else transformers.default_data_collator

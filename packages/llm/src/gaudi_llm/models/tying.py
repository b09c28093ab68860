"""Weights that an adapted model uses in several places."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.common.console import notice
from gaudi_llm.models.anatomy import repeated_blocks


class _Transposed(nn.Module):
    """A linear layer whose weight is the transpose of one that another module owns."""

    bias = None

    def __init__(self, owner: nn.ParameterDict, name: str) -> None:
        super().__init__()
        self._source = owner, name  # in a tuple, so that the owner is no child of this module

    @property
    def weight(self) -> Tensor:
        owner, name = self._source
        weight: Tensor = owner[name].T
        return weight

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        weight = self._source[0][self._source[1]]
        destination[f"{prefix}weight"] = weight.detach().T.requires_grad_(keep_vars and weight.requires_grad)


def tie_head_adapter(model: Any) -> None:
    """For `ensure_weight_tying`, PEFT makes two parameters over one memory, which a move to a device would part."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = getattr(model.active_peft_config, "target_modules_to_tie", None)
    if is_tied and isinstance(embedding, lora.Embedding) and isinstance(head, lora.Linear):
        name = model.active_adapter
        head.lora_A[name] = _Transposed(embedding.lora_embedding_B, name)
        head.lora_B[name] = _Transposed(embedding.lora_embedding_A, name)


def untie_for_merging(stock: Any) -> None:
    """Merged into a shared weight, an adapter would change it in every place: in replicated layers, or at both ends."""
    seen: set[Tensor] = set()
    for layer in (each for block in repeated_blocks(stock) for each in block.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, _copy(weight))
            seen.add(weight)
    ends = stock.get_input_embeddings(), stock.get_output_embeddings()
    embedding, head = (getattr(each, "base_layer", each) for each in ends)
    if embedding.weight is head.weight and (embedding, head) != ends:
        head.weight = _copy(head.weight)
    configs = stock.config, stock.config.get_text_config()
    if embedding.weight is not head.weight and any(getattr(each, "tie_word_embeddings", False) for each in configs):
        notice("The adapter changes a tied embedding, so the merged model has a head of its own.")
        for config in configs:
            config.tie_word_embeddings = False


def _copy(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach().clone(), requires_grad=False)

"""A second set of modules over the weights of a script's model. The packed pass takes over these, and not the model."""

import copy
import inspect
from collections import OrderedDict
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedConfig

from gaudi_core.api.packing import NotPacked
from gaudi_llm.data.collated import PackedRows, unpadded_rows
from gaudi_llm.kernels.experts import use_static_experts
from gaudi_llm.models.miniature import build_miniature
from gaudi_llm.models.packed import Anatomy, PackedDecoder
from gaudi_llm.models.scoring import PackedScores
from gaudi_llm.models.swaps import Kernels

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Those of transformers and PEFT that change no value.
_IDLE_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")
# What compiling and gradient checkpointing have left on a module.
_LEFT_BEHIND = ("forward", "_plain_forward", "_recomputes", "_checkpoint", "_gradient_checkpointing_func")
_LORA_PARTS = {lora.Linear, lora.Embedding, ModulesToSaveWrapper, nn.ModuleDict, nn.ParameterDict}
_LORA_PARTS |= {nn.Linear, nn.Dropout, nn.Identity}
_WIDTH = 12
_LOSS_TOLERANCE = 1e-5  # so that an auxiliary loss shows


def stock_inside(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def hook_tables(model: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, kind) for module in model.modules() for kind in _HOOKS]


def check_unchanged(model: Any) -> None:
    """Raises `NotPacked` where the script has given its model something that a twin would skip."""
    stock = stock_inside(model)
    for kind in {type(model), type(stock)}:
        homes = kind.__module__, inspect.unwrap(kind.forward).__module__
        if not all(home.startswith(("transformers.", "peft.")) for home in homes):
            raise NotPacked(f"{kind.__name__} is not transformers' own class")
    adapters = list(getattr(model, "peft_config", {}).values())
    if len(adapters) > 1 or any(type(each) is not peft.LoraConfig for each in adapters):
        raise NotPacked("the model has another adapter than one LoRA")
    for name, module in model.named_modules():
        where, own = name or "the model", vars(module)
        if isinstance(module, lora.LoraLayer) and (module.lora_variant or module.merged):
            raise NotPacked("its adapter is merged, or is a variant of LoRA")
        if "_loss_function" in own or not all(_is_plain(module, own[key]) for key in _LEFT_BEHIND[:2] if key in own):
            raise NotPacked(f"{where} has a forward pass or a loss of the script's own")
        hooks = (getattr(hook, "__name__", "") for kind in _HOOKS for hook in own[kind].values())
        if not all(hook.startswith(_IDLE_HOOKS) for hook in hooks):
            raise NotPacked(f"{where} has a hook")
    if getattr(stock.config.get_text_config(), "output_router_logits", False):
        raise NotPacked("the model adds its routers' loss")


def _is_plain(module: nn.Module, forward: Any) -> bool:
    function = getattr(forward, "__func__", forward)
    return function is type(module).forward or str(getattr(function, "__module__", "")).startswith("gaudi_core.")


def build_twin(stock: Any) -> Any:
    """It has the same Parameters and buffers, and configs of its own."""
    copies: dict[int, Any] = {}

    def twin_of(module: Any) -> Any:
        if module is not None and id(module) not in copies:
            copies[id(module)] = twin = copy.copy(module)
            own = vars(twin)
            for name, value in list(own.items()):
                if name in _LEFT_BEHIND:
                    del own[name]
                elif isinstance(value, PreTrainedConfig):
                    own[name] = copy.deepcopy(value, copies)
            own |= {name: copy.copy(own[name]) for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")}
            own |= {name: OrderedDict() for name in _HOOKS}
            own["_modules"] = {name: twin_of(child) for name, child in own["_modules"].items()}
            if own.get("gradient_checkpointing"):
                own["gradient_checkpointing"] = False
        return copies.get(id(module))

    twin = twin_of(stock)
    rotary = getattr(twin.get_decoder(), "rotary_emb", None)
    if rotary is not None and not list(rotary.parameters()):
        rotary.cpu()  # where its tables are computed
    return twin


@torch.no_grad()
def check_loss(stock: Any, anatomy: Anatomy) -> bool:
    """Raises `NotPacked` unless packed rows give the loss that the model itself computes for padded ones.

    Returns whether that also holds with padding on the left. It draws from torch's generator.
    """
    if anatomy.mixes_tokens:
        raise NotPacked("the model mixes tokens outside attention")
    small = build_miniature(stock)
    known = {type(each) for each in small.modules()} | _LORA_PARTS
    if unknown := next((type(each) for each in stock.modules() if type(each) not in known), None):
        raise NotPacked(f"the model has a {unknown.__name__}, which its config does not give it")
    if anatomy.needs_scores and stock.config.get_text_config()._attn_implementation != "eager":
        raise NotPacked("the model's attention may leave out the cap or the sinks that its eager form has")
    small.loss_type = stock.loss_type
    twin = build_twin(small)
    use_static_experts(twin)
    packed = PackedScores(PackedDecoder(twin, anatomy, Kernels(), _WIDTH), rows_per_chunk=_WIDTH)

    def agrees(mask: torch.Tensor) -> bool:
        ids, labels = torch.randint(2, 60, (2, *mask.shape))
        labels = labels.where(mask.cumsum(dim=1) * mask > 2, -100)
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        rows = unpadded_rows(inputs)
        data, every = PackedRows(rows, scored_multiple=1, share_prefixes=False), range(len(rows))
        batch = data.collate(every, data.needs(every), None)
        found = packed(batch.inputs)["loss"] / batch.count
        return bool(found.isclose(small(**inputs, use_cache=False).loss, rtol=_LOSS_TOLERANCE))

    on_the_right = (torch.arange(_WIDTH) < torch.tensor([[_WIDTH], [4], [7]])).long()
    if not agrees(on_the_right):
        raise NotPacked("the model's loss is not the plain cross-entropy of each next token")
    return agrees(on_the_right.flip(1))

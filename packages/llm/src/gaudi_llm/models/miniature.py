"""A narrow copy of a model with random weights, for trials. It has all the layers, as they need not be alike."""

import copy
import re
from typing import Any

import torch

from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_llm.models.obstacles import Unpackable

VOCABULARY = 64
_MOST_WEIGHTS = 2**27
_LARGEST = {  # by the pattern of a setting's name
    r"vocab_size\w*": VOCABULARY,
    r"\w+_token_id": 1,
    r"\w*(intermediate|ffn|mlp)\w*_(size|dim)|intermediate_size\w*|\w*lora_rank|n_inner|d_ff": 16,
    r"\w+_experts": 16,
    r"\w*(state_size|d_state)": 8,
    r"linear_num_\w*heads": 2,
    r"\w*(window|window_size|chunk_size)": 4,  # shorter than a trial's rows
}


def build_miniature(stock: Any) -> Any:
    """In fp32, with plain attention. Only its text model has values. It draws from torch's generator."""
    try:
        model = _build(stock, narrows_heads=True)
        model(torch.tensor([[2, 3]]), use_cache=False)
    except Exception:  # some other size depends on the width. A model's code raises any kind.
        model = _build(stock, narrows_heads=False)
    return model


def _build(stock: Any, narrows_heads: bool) -> Any:
    config = copy.deepcopy(stock.config)
    _narrow(config.get_text_config(), narrows_heads)
    with torch.device("meta"), quiet_transformers():
        model = type(stock)._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    decoder = model.get_decoder()
    others = [each for each in model.modules() if _is_tower(each, decoder)]
    unused = {id(weight) for tower in others for weight in tower.parameters()}
    if sum(each.numel() for each in model.parameters() if id(each) not in unused) > _MOST_WEIGHTS:
        raise Unpackable("the model's config gives no small copy to try")
    inside = {id(each) for tower in others for each in tower.modules()}
    for module in model.modules():
        if id(module) not in inside:
            module.to_empty(device="cpu", recurse=False)
    with torch.no_grad():
        model.initialize_weights()
        for weight in model.parameters():  # so that every layer matters, and no gate is shut
            noise = torch.randn_like(weight)
            weight.copy_(noise * weight.shape[-1] ** -0.5 if weight.dim() > 1 else weight / 2 + noise / 10)
    return model.eval()


def _is_tower(module: Any, decoder: Any) -> bool:
    """A model for images or sound."""
    return hasattr(module, "base_model_prefix") and not ({decoder} & {*module.modules()} or module in decoder.modules())


def _narrow(config: Any, narrows_heads: bool) -> None:
    for name, value in list(vars(config).items()):
        for pattern, largest in _LARGEST.items():
            if type(value) is int and re.fullmatch(pattern, name):
                setattr(config, name, min(value, largest))
    if narrows_heads and (heads := getattr(config, "num_attention_heads", None)):
        # A head keeps its size, on which rotary settings depend.
        fewer, shared = min(heads, 2), getattr(config, "num_key_value_heads", None)
        config.hidden_size, config.num_attention_heads = config.hidden_size // heads * fewer, fewer
        if vars(config).get("num_key_value_heads"):
            config.num_key_value_heads = fewer if shared == heads else 1

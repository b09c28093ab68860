"""The parts of any decoder, found from its structure: the text model, its blocks, their linear layers, the routers."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def text_modules(stock: Any) -> dict[str, nn.Module]:
    """By their names. A multimodal model's towers and projectors are left out, as no text passes through them."""
    embedding = stock.get_input_embeddings()
    models = [each for each in stock.modules() if isinstance(each, PreTrainedModel)]
    towers = [each for each in models if embedding not in each.modules()]
    if not towers and stock.config.get_text_config() is stock.config:
        return dict(stock.named_modules())
    decoder = [each for each in models if each not in towers][-1]  # the innermost
    inside = {*decoder.modules(), *stock.get_output_embeddings().modules()}
    inside -= {each for tower in towers for each in tower.modules()}
    return {name: each for name, each in stock.named_modules() if each in inside}


def repeated_blocks(stock: Any) -> list[nn.Module]:
    return [each for each in text_modules(stock).values() if type(each).__name__ in (stock._no_split_modules or ())]


def linear_layers(module: nn.Module) -> dict[str, Any]:
    """By their names, and without the routers: a small change in one sends a token to other experts."""
    routers: set[nn.Module] = set()
    for owner in module.modules():
        children = dict(owner.named_children())
        has_experts = any("experts" in name for name in children)
        for name, child in children.items():
            if name.endswith("router") or (has_experts and name.endswith("gate")):
                routers.update(child.modules())
    layers = module.named_modules()
    return {name: each for name, each in layers if isinstance(each, nn.Linear | Conv1D) and each not in routers}


def narrowable_layers(block: nn.Module) -> dict[str, Any]:
    """A subclass of a linear layer has a forward pass of its own, which a narrow layer would not repeat."""
    return {name: each for name, each in linear_layers(block).items() if type(each) in (nn.Linear, Conv1D)}


def has_stacked_experts(stock: nn.Module) -> bool:
    return any("expert" in name and dimensions(each) == 3 for name, each in stock.named_parameters())


def features(layer: Any) -> tuple[int, int]:
    """Of a linear layer's input and output."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def dimensions(weight: Any) -> int:
    """Also of a weight that ZeRO-3 has sharded."""
    return len(getattr(weight, "ds_shape", weight.shape))

"""Fitting a stock audio model to padded batches. Only the instance changes, and none of its weights or their names.

The stock code draws SpecAugment and LayerDrop as it runs, assigns through boolean masks, and lets padding into its
norms and convolutions. Once fitted, it takes the draws from the batch, has no shape that depends on a value, and gives
each clip the result that it would get alone.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from gaudi_audio.data.frames import takes_waveforms
from gaudi_audio.data.packing import ConvStack
from gaudi_audio.data.padded import HostWork
from gaudi_audio.kernels.norms import norm_inside
from gaudi_core.kernels.stock import listed_blocks

Forward = Callable[..., Any]

_BELOW = (Tensor.lt, Tensor.le, Tensor.__lt__, Tensor.__le__)
_ABOVE = (Tensor.gt, Tensor.ge, Tensor.__gt__, Tensor.__ge__)


class Current:
    """The batch that the model is running on. It stays, since a recomputed block reads it again."""

    def __init__(self) -> None:
        self.inputs: Mapping[str, Any] = {}

    def inside(self, width: int) -> Tensor | None:
        """`[clips, width]`: which frames are a clip's own, at the stage of the model that is this wide."""
        for mask in self.inputs.get("inside", ()):
            if mask.shape[1] == width:
                found: Tensor = mask
                return found
        return None


class StaticOps(TorchFunctionMode):
    """For the ops in the middle of stock methods, which no module wraps."""

    def __init__(self, drops_layers: bool, pools_masks: bool) -> None:
        super().__init__()
        self.drops_layers = drops_layers
        self.pools_masks = pools_masks

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.rand and self.drops_layers and len(args) == 1 and args[0] == []:
            return math.inf  # the model's own LayerDrop then never drops
        if self.drops_layers and torch.compiler.is_compiling() and func in _BELOW + _ABOVE and _is_host_draw(*args):
            return func in _ABOVE  # older Dynamo shows a mode the comparison, but not the draw
        if func is functional.max_pool1d and self.pools_masks:  # alone, a clip's last part of a window is left out
            return -func(-args[0], *args[1:], **kwargs)
        if func == Tensor.__setitem__ and _fills_by_mask(*args):
            args[0].masked_fill_(args[1], args[2])
            return None
        return func(*args, **kwargs)


def _is_host_draw(left: object, right: object) -> bool:
    is_scalar = isinstance(left, Tensor) and left.dim() == 0 and left.is_cpu and left.dtype == torch.float32
    return is_scalar and isinstance(right, (int, float))


def _fills_by_mask(target: Tensor, index: object, value: object) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == target.shape
    return is_mask and isinstance(value, (int, float))


def _backbone(model: Any) -> Any:
    """Not `base_model`, which is the model itself where a class has its prefix wrong."""
    return next((each for each in model.children() if isinstance(each, PreTrainedModel)), model)


def descends_from_wav2vec2(model: Any) -> bool:
    """Such models share their helper methods, and their config's names for SpecAugment."""
    return all(
        hasattr(_backbone(model), name) for name in ("_mask_hidden_states", "_get_feature_vector_attention_mask")
    )


def fit_to_padding(model: Any, current: Current) -> tuple[HostWork, StaticOps]:
    """The model must then run within the ops, with the batch in `current`."""
    base, owners = _backbone(model), [each for each in model.modules() if _layer_drop(each) is not None]
    stacks = [each for each in owners if each is not getattr(base, "adapter", None) and _layer_drop(each)]
    gated = [(layer, float(_layer_drop(stack) or 0)) for stack in stacks for layer in stack.layers]
    for index, (layer, _) in enumerate(gated):
        layer.register_buffer("gate_index", torch.tensor([index]), persistent=False)
        _wrap(layer, _gated, current)
    _install_capturing_hooks(model)
    drops = tuple(rate for _, rate in gated)
    if not descends_from_wav2vec2(model):
        return HostWork(drops), StaticOps(bool(owners), pools_masks=False)

    vars(base)["_mask_hidden_states"] = partial(_augmented, base, current)
    for module in model.modules():
        _fit_module(module, current)
    if squeezes := hasattr(base.encoder, "upsample"):
        _wrap(base.encoder, _whole_windows, current)
    if type(getattr(base, "adapter", None)).__name__.endswith("Adapter") and takes_waveforms(model.config):
        vars(base.adapter)["forward"] = partial(_adapted, base.adapter)
    return HostWork(drops, True, _stages(model)), StaticOps(bool(owners), squeezes)


def _install_capturing_hooks(model: Any) -> None:
    """transformers would install them in the first pass, under a lock that cuts a graph. Classifiers always ask."""
    hooks = {part: part._forward_hooks.copy() for block in listed_blocks(model) for part in list(block.modules())[1:]}
    maybe_install_capturing_hooks(_backbone(model))
    # One inside a block that is compiled apart would cut its graph too, and nothing here reads attention weights.
    for part, before in hooks.items():
        part._forward_hooks = before


def _layer_drop(module: Any) -> float | None:
    """None where the module is no stack of layers with that setting."""
    if not isinstance(getattr(module, "layers", None), nn.ModuleList):
        return None
    return getattr(getattr(module, "config", None), "layerdrop", getattr(module, "layerdrop", None))


def _stages(model: Any) -> tuple[ConvStack, ...]:
    """The transformer's first, then those of the adapter's layers, and of a group norm."""
    stages = [ConvStack.of(model.config) if takes_waveforms(model.config) else ConvStack((), ())]
    for layer in getattr(getattr(_backbone(model), "adapter", None), "layers", [])[:-1]:
        conv, last = next(each for each in layer.modules() if isinstance(each, nn.Conv1d)), stages[-1]
        kernel = conv.kernel_size[0] - 2 * int(conv.padding[0])
        stages.append(ConvStack((*last.kernels, kernel), (*last.strides, conv.stride[0])))
    if any(isinstance(each, nn.GroupNorm) for each in model.modules()):
        stages.append(ConvStack(stages[0].kernels[:1], stages[0].strides[:1]))
    return tuple(stages)


def _fit_module(module: Any, current: Current) -> None:
    own = vars(module)
    if isinstance(module, nn.Conv1d) and module.padding != (0,):
        _wrap(module, _on_own_frames, current)
    elif isinstance(module, nn.GroupNorm | nn.BatchNorm1d):
        _wrap(module, _normed, current)
    elif "cached_rotary_positional_embedding" in own:
        own["forward"] = partial(_rotary_table, module)
    elif "_requires_grad" in own:  # it marks its input for reentrant checkpointing, which cuts a graph
        module._requires_grad = False
    if hasattr(module, "_get_feature_vector_attention_mask"):
        own["_get_feature_vector_attention_mask"] = partial(_frame_mask, module)


def _wrap(module: nn.Module, wrapper: Forward, current: Current) -> None:
    """Inside the module's hooks, and inside its graph if it is compiled on its own."""
    vars(module)["forward"] = partial(wrapper, module, module.forward, current)


def _gated(layer: Any, forward: Forward, current: Current, hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
    output, gates = forward(hidden, *arguments, **keywords), current.inputs.get("layer_gates")
    if gates is None:
        return output
    gate = gates.index_select(0, layer.gate_index)
    if isinstance(output, Tensor):
        return torch.where(gate, output, hidden)
    return torch.where(gate, output[0], hidden), *output[1:]


def _augmented(base: Any, current: Current, hidden: Tensor, **_: object) -> Tensor:
    inputs = current.inputs
    if "time_mask" in inputs:
        hidden = torch.where(inputs["time_mask"].unsqueeze(-1), base.masked_spec_embed.to(hidden.dtype), hidden)
    if "feature_mask" in inputs:
        hidden = torch.where(inputs["feature_mask"].unsqueeze(1), 0, hidden)
    return hidden


def _frame_mask(owner: Any, width: int, attention_mask: Tensor, **options: Any) -> Tensor:
    lengths: Tensor = owner._get_feat_extract_output_lengths(attention_mask.sum(-1, keepdim=True), **options)
    return torch.arange(width, device=lengths.device) < lengths


def _on_own_frames(_: nn.Module, forward: Forward, current: Current, hidden: Tensor) -> Any:
    inside = current.inside(hidden.shape[-1])
    return forward(hidden if inside is None else torch.where(inside.unsqueeze(1), hidden, 0))


def _normed(norm: nn.Module, forward: Forward, current: Current, hidden: Tensor) -> Any:
    inside = current.inside(hidden.shape[-1])
    if inside is None or not (norm.training or isinstance(norm, nn.GroupNorm)):
        return forward(hidden)
    return norm_inside(norm, hidden, inside)


def _whole_windows(encoder: Any, forward: Forward, current: Current, *arguments: Any, **keywords: Any) -> Any:
    """SEW pools its frames, and gives zeros for those of a clip that fill no window."""
    outputs = forward(*arguments, **keywords)
    hidden, window = outputs.last_hidden_state, encoder.config.squeeze_factor
    inside = current.inside(hidden.shape[1])
    if inside is not None:
        kept = torch.arange(hidden.shape[1], device=hidden.device) < inside.sum(-1, keepdim=True) // window * window
        outputs.last_hidden_state = torch.where(kept.unsqueeze(-1), hidden, 0)
    return outputs


def _adapted(adapter: Any, hidden: Tensor) -> Tensor:
    """The stock method draws from NumPy for each layer, whatever the rate."""
    hidden = (hidden if adapter.proj is None else adapter.proj_layer_norm(adapter.proj(hidden))).mT
    for layer in adapter.layers:
        hidden = layer(hidden)
    return hidden.mT


def _rotary_table(rotary: Any, hidden: Tensor) -> Tensor:
    """The stock module makes it on the host, again whenever the width changes."""
    angles = torch.arange(hidden.shape[1], device=hidden.device).float().unsqueeze(-1) * rotary.inv_freq.float()
    angles = torch.cat([angles, angles], dim=-1)[:, None, None]
    return torch.stack([angles.cos(), angles.sin()]).to(hidden.dtype)

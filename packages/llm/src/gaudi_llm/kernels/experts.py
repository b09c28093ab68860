"""A mixture of experts with static shapes, no read by the host, and no token dropped.

Each expert's tokens fill whole blocks of one size. However they are routed, a known number of blocks holds them all,
and one batched product multiplies each block by the weight of its expert.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

from gaudi_core.kernels.rows import take_rows
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import accept, check_kernel

IMPLEMENTATION = "gaudi_static"
_NAME = "experts in static blocks"


def expert_layers(model: nn.Module) -> list[Any]:
    """Those that go through transformers' interface."""
    return [module for module in model.modules() if hasattr(module, "_apply_gate") and hasattr(module, "has_gate")]


def use_static_experts(model: nn.Module) -> None:
    for layer in expert_layers(model):
        layer.config._experts_implementation = IMPLEMENTATION


def stacked_weights(layer: Any) -> dict[str, Tensor]:
    """By their names, as `[experts, out, in]`."""
    weights = {name: getattr(layer, name) for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")}
    return {name: weight.mT if layer.is_transposed else weight for name, weight in weights.items()}


def store_narrow(layer: Any, name: str, values: Tensor, scale: Tensor, widen: Callable[..., Tensor]) -> None:
    """Replace one of the `stacked_weights`. Only our form can then run the layer."""
    for key, tensor in ((name, values), (f"{name}_scale", scale)):
        setattr(layer, key, nn.Parameter(tensor.contiguous(), requires_grad=False))
    layer.widen = widen


def assign_slots(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, int]:
    """For `[choices]` of experts: each choice's slot, each block's expert, and the slots in a block."""
    choices, numbers = len(chosen), partial(torch.arange, device=chosen.device)
    size = -(-choices // experts)  # smaller blocks would waste fewer rows, and copy more weights
    counts = (chosen[:, None] == numbers(experts)).cumsum(dim=0)
    taken = (counts[-1] + size - 1) // size
    ends = taken.cumsum(dim=0)
    slots = (counts + (ends - taken) * size - 1).gather(1, chosen[:, None]).squeeze(1)
    owners = (numbers((choices + experts * (size - 1)) // size)[:, None] >= ends[:-1]).sum(dim=1)
    return slots, owners, size


def _multiply(layer: Any, name: str, blocks: Tensor, owners: Tensor) -> Tensor:
    output: Tensor
    stored, scale = getattr(layer, name), getattr(layer, f"{name}_scale", None)
    if scale is None:
        weights = take_rows(stored.to(blocks.dtype), owners)
        output = blocks @ (weights if layer.is_transposed else weights.mT)
    elif len(owners) < len(stored):  # as in decoding
        output = blocks @ layer.widen(take_rows(stored, owners), take_rows(scale, owners), blocks.dtype).mT
    else:
        output = blocks @ take_rows(layer.widen(stored, scale, blocks.dtype), owners).mT
    return output + take_rows(getattr(layer, f"{name}_bias"), owners)[:, None] if layer.has_bias else output


def _project(layer: Any, name: str, rows: Tensor, owners: Tensor) -> Tensor:
    blocks, multiply = rows.unflatten(0, (len(owners), -1)), partial(_multiply, layer, name)
    if torch.is_grad_enabled():  # the backward pass gathers the weights again, so that no copy is kept
        multiply = partial(checkpoint, multiply, use_reentrant=False, preserve_rng_state=False)
    return multiply(blocks, owners).flatten(0, 1)


def static_experts(layer: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` are `[tokens, experts for each token]`."""
    slots, owners, size = assign_slots(chosen.flatten(), layer.down_proj.shape[0])
    tokens = torch.arange(len(slots), device=slots.device) // chosen.shape[1]
    # A spare slot computes token 0, and nothing reads it.
    rows = take_rows(hidden, slots.new_zeros(len(owners) * size).scatter(0, slots, tokens))
    inner = _project(layer, "gate_up_proj" if layer.has_gate else "up_proj", rows, owners)
    inner = layer._apply_gate(inner) if layer.has_gate else layer.act_fn(inner)
    outputs: Tensor = take_rows(_project(layer, "down_proj", inner, owners), slots)
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer._apply_post_expert_norm(outputs, chosen.flatten())
    return (outputs.view(*chosen.shape, -1) * shares[..., None]).sum(dim=1).to(hidden.dtype)


ExpertsInterface.register(IMPLEMENTATION, static_experts)


def choose_experts(model: nn.Module, runtime: Runtime) -> None:
    """Where shapes are free, transformers' own form pads nothing."""
    layers = expert_layers(model)
    flag = "--fp8 or --load_in_4bit" if any(hasattr(each, "widen") for each in layers) else None
    if not (flag or (layers and runtime.max_shapes is not None)):
        return
    if accept(runtime, _NAME, check_experts(runtime)[_NAME], fallback="transformers' experts", demanded_by=flag):
        runtime.record.kernels["experts"] = _NAME
        use_static_experts(model)


def check_experts(runtime: Runtime) -> dict[str, str | None]:
    """With one crowded expert and one idle one, and more choices than bf16 can count."""
    generator = torch.Generator().manual_seed(0)
    hidden, (up, down) = torch.randn(300, 8, generator=generator), torch.randn(2, 5, 8, 8, generator=generator)
    chosen = torch.stack([torch.full((300,), 3), torch.randint(3, (300,), generator=generator)], dim=1)
    inputs = {"input": hidden, "share": torch.rand(300, 2, generator=generator), "up": up / 3, "down": down}
    form = {"has_gate": False, "has_bias": False, "is_transposed": True, "act_fn": torch.tanh}

    def kernel(hidden: Tensor, shares: Tensor, up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
        return static_experts(SimpleNamespace(up_proj=up, down_proj=down, **form), hidden, chosen, shares)

    def twin(hidden: Tensor, shares: Tensor, up: Tensor, down: Tensor, chosen: Tensor) -> Tensor:
        gates = torch.stack([torch.where(chosen == each, shares, 0).sum(dim=1) for each in range(len(up))])
        return ((hidden @ up).tanh() @ down * gates[..., None]).sum(dim=0)

    return {_NAME: check_kernel(kernel, twin, runtime, inputs, runtime.to_device(chosen))}

"""Handing a task to DeepSpeed's engine."""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Any
from unittest import mock

import deepspeed
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.config.zero_config import ZERO, ZeroConfig
from gaudi_core.kernels.recompute import ask_for_input_gradient
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.zero_library import hidden_size
from gaudi_core.training.task import Task

_KEPT_WHOLE = "stage3_param_persistence_threshold"


class _Shell(nn.Module):
    """What DeepSpeed sees of a task: its blocks, each gathered as one, and the other trained weights.

    So a forward pass may read any weight directly, and call a layer as often as its own batch needs. Frozen weights
    outside the blocks would be gathered for the whole pass, and so stay whole and as they are.
    """

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(task.sharded_blocks())
        inside = set(map(id, self.blocks.parameters()))
        others = [weight for weight in task.model.parameters() if weight.requires_grad and id(weight) not in inside]
        for index, weight in enumerate(others):
            self.register_parameter(f"weight{index}", weight)
        self._hidden_from_deepspeed = (task.module,)
        self._autocast = runtime.autocast

    def train(self, mode: bool = True) -> "_Shell":
        self._hidden_from_deepspeed[0].train(mode)
        return super().train(mode)

    def bfloat16(self) -> "_Shell":
        """`initialize` has cast the weights. Intel's fork would go on to widen those in fp8, and round the buffers."""
        return self

    half = bfloat16

    def forward(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        with self._autocast():
            outputs: dict[str, Tensor] = self._hidden_from_deepspeed[0](inputs)
        return {"loss": outputs["loss"]} if self.training else outputs


def initialize(task: Task, runtime: Runtime, config: ZeroConfig, **options: Any) -> Any:
    """Make `task.module` run through DeepSpeed. Returns its engine. `options` are for `deepspeed.initialize`."""
    shell, shards_weights = _Shell(task, runtime), config.stage == 3
    for weight in shell.parameters():  # DeepSpeed casts none if some are sharded already
        if weight.is_floating_point() and weight.itemsize > 1 and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(runtime.dtype)
    for norm in task.model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):  # its statistics must be of its weights' dtype
            for statistic in (norm.running_mean, norm.running_var):
                if statistic is not None and norm.affine:
                    statistic.data = statistic.data.to(norm.weight.dtype)
    if shards_weights and shell.blocks:
        set_z3_leaf_modules(shell, list({type(block) for block in shell.blocks}))
        for first in {type(block): block for block in reversed(shell.blocks)}.values():  # of an encoder and a decoder
            # ZeRO-3 releases a block when its input's gradient is ready: at once, if a frozen layer came before.
            first.register_forward_pre_hook(ask_for_input_gradient)
    settings = config.resolved(runtime.precision, hidden_size(getattr(task.model, "config", None)))
    if shards_weights and len({weight.dtype for weight in shell.parameters()}) > 1:
        # After each step, Intel's fork gathers all small weights into buffers of the first one's dtype.
        if settings[ZERO].pop(_KEPT_WHOLE.removeprefix("stage3_"), None) or settings[ZERO].get(_KEPT_WHOLE):
            notice(f"{config.name}: {_KEPT_WHOLE} is 0 for the trained weights, as the model has several dtypes.")
        settings[ZERO][_KEPT_WHOLE] = 0
    if options.get("optimizer") or not options:
        settings.pop("optimizer", None)
    # It formats every weight for a message that it never prints, which takes a hundred reads from the device each.
    with redirect_stdout(sys.stderr), mock.patch("torch._tensor_str._str", return_value="tensor"):
        try:
            engine = deepspeed.initialize(model=shell, config=settings, dist_init_required=False, **options)[0]
        except (ValueError, TypeError, AssertionError, ImportError, NotImplementedError) as error:
            raise UserError(f"DeepSpeed cannot run {config.name} here: {first_line(error)}.") from error
    for block in task.blocks if shards_weights and runtime.mode == "compile" else ():
        _hide_getters(block)
    task.module = shell
    runtime.mark_step()
    return engine


def _hide_getters(block: nn.Module) -> None:
    """ZeRO-3 keeps weights in dicts that gather on access, which Dynamo would trace. A running block is gathered."""
    theirs = {owner: owner._parameters for owner in block.modules()}
    plain = {owner: dict(weights.items()) for owner, weights in theirs.items()}

    def use(dicts: dict[nn.Module, Any], *_: object) -> None:
        for owner, weights in dicts.items():
            vars(owner)["_parameters"] = weights

    block.register_forward_pre_hook(partial(use, plain))
    block.register_forward_hook(partial(use, theirs), always_call=True)

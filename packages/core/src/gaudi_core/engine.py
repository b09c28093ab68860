"""The model on its device with its optimizer: one update, or one forward pass, at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gaudi_core.arguments import TrainingArguments
from gaudi_core.console import notice
from gaudi_core.recompute import recomputes
from gaudi_core.runtime.base import Runtime
from gaudi_core.state import Counters
from gaudi_core.task import Batch, Task

__all__ = ["Inference", "place", "place_module"]

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Forward(nn.Module):
    """A handle on a module. HPU graphs take over a `forward` for good, so training and inference each get one."""

    def __init__(self, module: nn.Module, runtime: Runtime, loss_only: bool = False) -> None:
        super().__init__()
        self.module = module
        self.autocast = runtime.autocast
        self.loss_only = loss_only

    def forward(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        # In here, because a graph captures the backward pass within this call, and autocast must not reach that.
        with self.autocast():
            outputs: dict[str, Tensor] = self.module(inputs)
        return {"loss": outputs["loss"]} if self.loss_only else outputs


class Inference:
    """Runs a module that is on the device, without gradients."""

    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._module = module
        self._runtime = runtime
        self._forward: nn.Module | None = None

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Launch a forward pass. The outputs stay on the device."""
        if self._module.training:
            self._module.eval()
        with torch.no_grad():
            if self._forward is None:
                self._forward = self._runtime.for_inference(_Forward(self._module, self._runtime), batch.inputs)
            outputs = self._forward(self._runtime.to_device(batch.inputs))
            kept = {name: value.clone() for name, value in outputs.items()}  # a replay reuses its output buffers
        self._runtime.mark_step()
        return kept


def place(task: Task, runtime: Runtime) -> None:
    place_module(task.module, task.model, task.blocks, runtime)


def place_module(module: nn.Module, model: Any, blocks: Iterable[nn.Module], runtime: Runtime) -> None:
    """Move `module`, which runs the stock `model`, to the device, and compile its blocks if the mode asks for it."""
    if runtime.device.type == "hpu" and getattr(model, "use_kernels", False):
        # from_pretrained turns them on by default, and then train() and eval() raise on an HPU.
        notice("transformers' Hub kernels have no Gaudi build, so they are turned off for this model.")
        model.use_kernels = False
    owners = defaultdict(list)
    for owner in module.modules():
        for name, weight in owner.named_parameters(recurse=False):
            owners[id(weight)].append((owner, name))
    module.to(runtime.device)
    # The move makes new parameters on an HPU. transformers' tie_weights fails on a head that PEFT has wrapped.
    for first, *others in owners.values():
        for owner, name in others:
            setattr(owner, name, getattr(*first))
    runtime.compile(blocks)
    runtime.mark_step()


def create_engine(task: Task, args: TrainingArguments, runtime: Runtime) -> "Engine":
    if runtime.zero is None:
        return Engine(task, args, runtime)
    from gaudi_core.distributed.zero import ZeroEngine

    return ZeroEngine(task, args, runtime)


class Engine:
    """Trains a placed task. With several ranks, each has the whole model and they sum their gradients."""

    state_name = "optimizer.safetensors"
    """What `save_state` writes."""
    _counters: Tensor

    def __init__(self, task: Task, args: TrainingArguments, runtime: Runtime) -> None:
        self._module = task.module
        self._runtime = runtime
        self._named = {name: weight for name, weight in task.model.named_parameters() if weight.requires_grad}
        self._parameters = list(self._named.values())
        self.trained_weights = sum(weight.numel() for weight in self._parameters)
        saved = task.model.state_dict(keep_vars=True)
        self._statistics = [buffer for name, buffer in task.model.named_buffers() if name in saved]
        self._copy_from_main_rank(self._parameters)
        self._set_up(task, args)
        self.grad_norm = torch.zeros(())
        """Of the last update, before clipping. On the device."""
        self.set_counters(Counters())
        runtime.seed_rank(args.seed)
        runtime.mark_step()

    def _set_up(self, task: Task, args: TrainingArguments) -> None:
        runtime = self._runtime
        self._forward: nn.Module = _Forward(task.module, runtime, loss_only=True)
        self._accumulates = args.gradient_accumulation_steps > 1
        self._recomputes = args.gradient_checkpointing or recomputes(task.model)
        groups = decay_groups(task.model, self._parameters, args.weight_decay)
        self._optimizer = runtime.create_optimizer(groups, **adamw_options(args))
        self._clip = runtime.create_clipper(self._optimizer, self._parameters, args.max_grad_norm or math.inf)
        runtime.clear_gradients(self._parameters)

    def start(self, batch_of_each_shape: Iterable[Batch]) -> None:
        """Call before the first update. The batches are built only if the device captures graphs from them."""
        self._module.train()
        samples = (batch.inputs for batch in batch_of_each_shape)
        self._forward = self._runtime.for_training(self._forward, samples, self._accumulates, self._recomputes)

    def update(self, batches: Sequence[Batch], learning_rate: float, count: int) -> None:
        """Launch one optimizer step. `count` is that of all ranks' batches. Nothing here waits for the device."""
        runtime = self._runtime
        if not self._module.training:
            self._module.train()
        total = runtime.to_device(torch.zeros(()))
        for index, (batch, divisor) in enumerate(zip(batches, self._divisors(batches, count), strict=True)):
            runtime.begin_micro_batch(self._forward, index)
            loss = self._forward(runtime.to_device(batch.inputs))["loss"] / divisor
            runtime.before_backward()
            loss.backward()
            total += loss.detach()
            runtime.mark_step()
        for parameter in self._parameters:
            if parameter.grad is None:  # a dropped layer: momentum and decay apply on every device alike
                parameter.grad = torch.zeros_like(parameter)
        if runtime.world.size > 1:
            self._sum_over_ranks([total, *(each.grad for each in self._parameters if each.grad is not None)])
        self.grad_norm = self._clip()
        # An update that is not finite gets a zero gradient. The device decides, so that the host need not ask.
        is_bad = ~(self.grad_norm.reshape(()) + total).isfinite()
        runtime.discard_gradients(self._parameters, is_bad)
        self._count(total, is_bad, is_bad)
        runtime.set_learning_rate(self._optimizer, learning_rate)
        self._optimizer.step()
        runtime.clear_gradients(self._parameters)
        runtime.mark_step()

    def _divisors(self, batches: Sequence[Batch], count: int) -> Iterator[Tensor]:
        """Tensors, because a Python number that changes would be baked into a new graph."""
        for batch in batches:
            yield self._runtime.to_device(torch.tensor(float(max(1, count)) if batch.rows else math.inf))

    def _sum_over_ranks(self, tensors: list[Tensor]) -> None:
        """In one exchange that is the same in every step, whichever layers ran."""
        flat = torch.cat([each.flatten().float() for each in tensors])
        self._runtime.sum_over_ranks(flat)
        parts = flat.split([each.numel() for each in tensors])
        torch._foreach_copy_(tensors, [part.view_as(each) for part, each in zip(parts, tensors, strict=True)])

    def _copy_from_main_rank(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self._runtime.world.size > 1 else ():
            torch.distributed.broadcast(tensor.detach(), 0)

    def agree_on_statistics(self) -> None:
        """Each rank's batch norms drift apart, and the main rank's are the ones that get saved."""
        self._copy_from_main_rank([each for each in self._statistics if each.is_floating_point()])

    def _count(self, loss: Tensor, is_bad: Tensor, is_alarming: Tensor) -> None:
        loss_sum, discarded, in_a_row = self._counters
        counters = (
            loss_sum + torch.where(is_bad, 0, loss),
            discarded + is_bad,
            torch.where(is_alarming, in_a_row + 1, 0),
        )
        self._counters = torch.stack(counters)

    def read_counters(self) -> Counters:
        """Waits for the device."""
        loss_sum, discarded, in_a_row = self._counters.tolist()
        return Counters(loss_sum, int(discarded), int(in_a_row))

    def set_counters(self, counters: Counters) -> None:
        self._counters = self._runtime.to_device(torch.tensor(counters, dtype=torch.float32))

    def whole_weights(self, changes: bool = False) -> AbstractContextManager[None]:
        """Within it, the task can save its weights or, with `changes`, load them. All ranks must enter."""
        return nullcontext()

    def save_state(self, folder: Path) -> None:
        """AdamW's moments by parameter name, which is the same for every device's optimizer. All ranks must call."""
        if self._runtime.world.is_main:
            state, named = self._optimizer.state, self._named.items()
            moments = {
                f"{name}.{key}": state[weight][key].cpu().contiguous() for name, weight in named for key in _MOMENTS
            }
            save_file(moments, folder / self.state_name)

    def load_state(self, folder: Path, step: int) -> None:
        moments = load_file(folder / self.state_name)
        for name, weight in self._named.items():
            self._optimizer.state[weight] = {
                key: moments[f"{name}.{key}"].to(weight.device, copy=True) for key in _MOMENTS
            }
        self._runtime.set_optimizer_step(self._optimizer, step)


def adamw_options(args: TrainingArguments) -> dict[str, Any]:
    return {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}


def decay_groups(model: nn.Module, parameters: list[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    exempt = {
        id(weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if "bias" in name or "Norm" in type(module).__name__
    }
    groups = [
        {"params": [weight for weight in parameters if id(weight) not in exempt], "weight_decay": weight_decay},
        {"params": [weight for weight in parameters if id(weight) in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]  # FusedAdamW crashes on an empty group

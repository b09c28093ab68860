"""Steps that are captured before the first update and then replayed: as HPU graphs, or as CUDA graphs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_core.common.errors import first_line
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.kernels.recompute import recomputes
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.cuda_graphs import CudaGraphs
from gaudi_core.runtime.parcel import Parcel
from gaudi_core.runtime.replay import find_obstacle
from gaudi_core.storage.state import Counters
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.step import Step, with_share
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import BY_SCRIPT, SCRIPT_OBSTACLE, Batch, Task
from gaudi_core.training.updates import Update

_RECOMPUTE_OBSTACLE = "with gradient checkpointing, a replay would recompute each block with other dropout masks"
_CUDA_GRAPHS, _ONE_BY_ONE = "CUDA graphs", "ops launched one by one"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The hooks from these modules only hand tensors on within one pass, which a graph holds.
_PASSING_HOOKS = ("transformers.utils.output_capturing", "gaudi_llm.")


@contextmanager
def _leaving_no_trace(module: nn.Module, runtime: Runtime) -> Iterator[None]:
    """Trial passes must not advance a generator or a batch norm's statistics."""
    with runtime.keeping_generators():
        buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        runtime.mark_step()
        yield
        for buffer, before in buffers:
            buffer.copy_(before)
        runtime.mark_step()


def _has_foreign_hooks(module: nn.Module) -> bool:
    hooks = (hook for each in module.modules() for kind in _HOOKS for hook in getattr(each, kind).values())
    on_weights = (each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())
    return any(on_weights) or any(not str(getattr(hook, "__module__", "")).startswith(_PASSING_HOOKS) for hook in hooks)


class _Opening(nn.Module):
    """Takes a batch as it was copied, so that the graph unpacks it too."""

    parcel: Parcel

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tensors: list[Tensor], form: str) -> Tensor:
        """Each `form` gets a graph of its own."""
        inputs, share = self.parcel.opened(tensors)
        loss: Tensor = self.inner(inputs)["loss"] * share
        return loss


class HpuGraphStep(Step):
    """The forward and backward passes are graphs, unless something in the model stands in the way."""

    _graphs: Any = None

    def start(self, samples: Iterable[Batch]) -> None:
        super().start(samples)
        runtime = self._runtime
        with _leaving_no_trace(self._forward, runtime):
            batches = list(samples)
            if self._args.gradient_checkpointing or recomputes(self._task.model):
                obstacle: str | None = _RECOMPUTE_OBSTACLE
            elif batches[0].inputs.get(BY_SCRIPT):
                obstacle = SCRIPT_OBSTACLE
            else:
                obstacle = find_obstacle(self._forward, runtime.to_device(batches[0].inputs))
            if obstacle is not None:
                runtime.record.fall_back("HPU graphs for training", "plain lazy mode", obstacle)
                return
            self._graphs = runtime.for_replay(_Opening(self._forward), len(batches))
            self._one = runtime.to_device(torch.ones(()))
            # A capture waits for the device, so all are made now and none in the middle of the run.
            for batch in batches:
                self._run_forward(with_share(batch, 1))
        runtime.record.kernels["training"] = "HPU graphs"

    def _run_forward(self, on_host: list[Any]) -> tuple[Tensor, Tensor]:
        if self._graphs is None:
            return super()._run_forward(on_host)
        parcel = self._graphs.parcel = Parcel(on_host)
        return self._graphs(self._runtime.to_device(parcel.tensors), parcel.form()), self._one


class CudaGraphStep(Step):
    """A batch is one graph, and the rest of the update another. All state changes in place, where they look for it."""

    _graphs: CudaGraphs | None = None

    def start(self, samples: Iterable[Batch]) -> None:
        super().start(samples)
        self._total, self.grad_norm = self._zero.clone(), self._zero.clone()
        if obstacle := self._strategy.replay_obstacle() or self._capture(samples):
            self._runtime.record.fall_back(_CUDA_GRAPHS, _ONE_BY_ONE, obstacle)
        else:
            self._runtime.record.kernels["training"] = _CUDA_GRAPHS

    def update(self, update: Update) -> None:
        if self._graphs is None:
            super().update(update)
            return
        self._begin(update)
        for index, batch in enumerate(update.batches):
            if index:
                self.between_batches()
            if not self._graphs.replay(self._add_batch, argument := with_share(batch, update.size.terms)):
                self._runtime.record.fall_back(
                    _CUDA_GRAPHS, _ONE_BY_ONE, "some batches have a shape that was not planned"
                )
                self._add_batch(self._runtime.send(argument))
        if self._strategy.around_optimizer is None:
            self._graphs.replay(self._end, None)
        else:
            self._runtime.record.fall_back(_CUDA_GRAPHS, _ONE_BY_ONE, str(self._strategy.replay_obstacle()))
            self._end(None)
        self._strategy.optimization.after_update()

    def set_counters(self, counters: Counters) -> None:
        place = vars(self).get("_counters")
        super().set_counters(counters)
        self._counters = self._counters if place is None else place.copy_(self._counters)

    def _add_batch(self, sent: Any) -> None:
        inputs, share = sent
        self._total.copy_(self._run_backward(self._forward(inputs)["loss"], share, self._total, 0, 1))

    def _end(self, _: None) -> None:
        for place, value in zip((self.grad_norm, self._counters), self._finish(self._total), strict=True):
            place.copy_(value)
        self._total.zero_()

    def _capture(self, samples: Iterable[Batch]) -> str | None:
        """Returns what stands in the way, if anything does."""
        runtime, module = self._runtime, self._task.module
        if _has_foreign_hooks(module):
            return "a replay would skip the model's hooks"
        with _leaving_no_trace(module, runtime):
            arguments = [with_share(batch, batch.count) for batch in samples]
            if arguments[0][0].get(BY_SCRIPT):
                return SCRIPT_OBSTACLE
            if obstacle := find_obstacle(self._forward, runtime.to_device(arguments[0][0])):
                return obstacle
            graphs = CudaGraphs(runtime, [*((self._add_batch, each) for each in arguments), (self._end, None)])
            counters = self._counters.clone()
            with self._strategy.optimization.idling():
                graphs.warm_up()
            self._counters.copy_(counters)
            try:
                graphs.capture()
            except RuntimeError as error:
                for weight in module.parameters():
                    weight.grad = None
                return f"the capture failed ({first_line(error)})"
        self._graphs = graphs
        return None


def create_step(task: Task, args: TrainingArguments, runtime: Runtime, strategy: Strategy, schedule: Schedule) -> Step:
    """The form that the device and its flags ask for."""
    replayed = HpuGraphStep if runtime.device.type == "hpu" else CudaGraphStep
    return (replayed if runtime.replays_training else Step)(task, args, runtime, strategy, schedule)

"""Training under torch's FSDP: each rank keeps a part of the weights, their gradients and the optimizer's state."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, suggestion
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.kernels.recompute import recompute_inside_hooks
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.nested import load_nested, save_nested
from gaudi_core.training.clipping import create_shard_clipper
from gaudi_core.training.optimization import COUNTS, Optimization, States
from gaudi_core.training.optimizers import create_optimizer, decay_groups
from gaudi_core.training.own_optimization import require_elementwise
from gaudi_core.training.placement import Forward
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.base import Outcome
from gaudi_core.training.strategies.fsdp_flat import Flat, Slot, is_sharded, loaded_flats, shard_slots, whole_slots
from gaudi_core.training.strategies.replicated import Replicated
from gaudi_core.training.task import Task


class Fsdp(Replicated):
    """A block is whole only while it runs. The optimizer sees this rank's pieces of the weights, as plain tensors."""

    shards_weights = needs_every_gradient = True

    def __init__(self, runtime: Runtime, config: FsdpConfig) -> None:
        super().__init__(runtime)
        self._config = config
        self.needs_fp8_as_bytes = runtime.backend != "hccl"

    @cached_property
    def _groups(self) -> tuple[Any, Any]:
        """The ranks that share out one model, and those that hold the same shard, if there are several."""
        is_split = self._config.is_hybrid and self._world.size > self._world.local_size
        return self._world.machine_groups() if is_split else (dist.group.WORLD, None)

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return DeviceMesh.from_group(self._groups[0], self._runtime.device.type)

    def shard(self, block: nn.Module, model_config: Any) -> None:
        shard_slots(whole_slots(block), self._mesh, self._config.reshards_after_forward)

    def set_up_evaluation(self, task: Task) -> None:
        self._shard_task(task)

    def _set_up(self, task: Task, args: TrainingArguments, schedule: Schedule) -> nn.Module:
        for block in task.sharded_blocks() if args.gradient_checkpointing else ():
            recompute_inside_hooks(block)
        before = {weight: name for name, weight in task.trained_weights().items()} if schedule.optimizer else {}
        self._shard_task(task)
        trained = task.trained_weights()
        self._parameters = list(trained.values())  # the whole ones are now freed
        self._trained = [flat for flat in self._flats if flat.trains]
        names = {weight: name for name, weight in trained.items()}
        self._names = {
            slot: names[slot.weight] for flat in self._trained for slot in flat.slots if slot.weight in names
        }
        self._pieces = {
            slot: nn.Parameter(piece)
            for flat in self._trained
            for slot, piece in flat.pieces(flat.shard()).items()
            if slot in self._names
        }
        if (optimizer := schedule.optimizer) is None:
            optimizer = self._create_optimizer(task, args)
        require_elementwise(optimizer, "FSDP")
        if schedule.optimizer is not None:
            self._hand_pieces(optimizer, before)
        self.optimization = Optimization(optimizer, schedule, args, self._runtime)
        copies = self._world.size // self._mesh.size()
        self._clip = create_shard_clipper(args.max_grad_norm or math.inf, self._sum_over_ranks, copies, self._runtime)
        return Forward(task.module, self._runtime, loss_only=True)

    def _create_optimizer(self, task: Task, args: TrainingArguments) -> Optimizer:
        by_weight = {slot.weight: piece for slot, piece in self._pieces.items()}
        groups = [
            group | {"params": [by_weight[weight] for weight in group["params"]]}
            for group in decay_groups(task.model, list(by_weight), args.weight_decay)
        ]
        # Of a tiny adapter a rank may have no piece, and an optimizer wants some weight.
        groups = groups or [{"params": [nn.Parameter(self._runtime.to_device(torch.zeros(1)))]}]
        return create_optimizer(groups, args, self._runtime)

    def _hand_pieces(self, optimizer: Optimizer, names: Mapping[Any, str]) -> None:
        """In a script's optimizer, put this rank's pieces in place of the whole weights, which `names` knows."""
        places = {self._names[slot]: (flat, slot) for flat, slot in self._own_slots()}
        states, self._frozen = dict(optimizer.state), []
        optimizer.state.clear()
        for group in optimizer.param_groups:
            own = [(weight, *places[names[weight]]) for weight in group["params"] if names.get(weight) in places]
            group["params"] = [self._pieces[slot] for _, _, slot in own]
            group.pop("param_names", None)
            for weight, flat, slot in own:
                if state := states.get(weight):
                    optimizer.state[self._pieces[slot]] = _cut(state, flat, slot)

    def _own_slots(self) -> list[tuple[Flat, Slot]]:
        return [(flat, slot) for flat in self._trained for slot in flat.slots if slot in self._pieces]

    def _shard_task(self, task: Task) -> None:
        """Trained weights outside the blocks are whole for all of a pass, and frozen ones there for good."""
        blocks = task.sharded_blocks()
        _check_classes(self._config.layer_classes, task.model, blocks)
        if not blocks:
            notice("This model has no blocks for FSDP to gather one by one, so it is whole during each pass.")
        flats, members = loaded_flats(task.module), [set(block.modules()) for block in blocks]
        calls = Counter(owner for each in members for owner in each)
        slots = whole_slots(task.module)
        for inside in members:
            own = [slot for slot in slots if all(each in inside and calls[each] == 1 for each, _ in slot.places)]
            flats += shard_slots(own, self._mesh, self._config.reshards_after_forward)
        owners = {flat: {owner for slot in flat.slots for owner, _ in slot.places} for flat in flats}
        by_block = [[flat for flat in flats if owners[flat] & inside] for inside in members]
        outside = [flat for flat in flats if not owners[flat] & calls.keys()]
        rest = [slot for slot in slots if slot.weight.requires_grad and not is_sharded(slot.weight)]
        self._flats = flats + (others := shard_slots(rest, self._mesh, reshards=False))

        root: Any = fully_shard(_Root(self._flats), mesh=self._mesh)
        with torch.no_grad():
            root(lambda: None)  # torch finishes its set-up in the first call, and may move the shards in it
        for block, own_flats in zip(blocks, by_block, strict=True):
            _run_within(block, own_flats)
        _run_within(task.module, outside + others)
        # Without arguments, which torch would move to the device. Some are on the host on purpose.
        forward = task.module.forward
        vars(task.module)["forward"] = lambda *arguments, **keywords: root(partial(forward, *arguments, **keywords))
        self._plan_prefetching(by_block, outside + others)

    def _plan_prefetching(self, by_block: list[list[Flat]], outside: list[Flat]) -> None:
        """torch's own plan for the backward pass goes by all earlier calls, an evaluation's too."""
        for flat in outside:
            flat.set_modules_to_backward_prefetch([flat])  # which asks for nothing
        goes_further = False  # whether the backward pass is sure to reach the block before
        for before, own, after in zip([[], *by_block], by_block, [*by_block[1:], []], strict=False):
            for flat in own:
                flat.set_modules_to_forward_prefetch(own + after if self._config.forward_prefetch else [])
                flat.set_modules_to_backward_prefetch(own + before * (goes_further and self._config.backward_prefetch))
            goes_further |= any(flat.trains for flat in own)

    def run_backward(self, loss: Tensor, share: Tensor, index: int, batches: int) -> None:
        loss.backward(share)  # each batch is reduced, or a rank would have to keep whole gradients
        for flat in self._flats:
            flat.stand_in()

    @torch.no_grad()
    def step_optimizer(self, loss: Tensor) -> Outcome:
        gradients = [flat.take_gradient() for flat in self._trained]
        for gradient in gradients if self._groups[1] else ():
            dist.all_reduce(gradient, group=self._groups[1])
        norm, is_bad = self._clip(gradients, loss)
        for flat, gradient in zip(self._trained, gradients, strict=True):
            for slot, piece in flat.pieces(gradient).items():
                if slot in self._pieces:
                    self._pieces[slot].grad = piece
        self._step(self.optimization.optimizer.step)
        for piece in self._pieces.values():
            piece.grad = None
        return Outcome(norm, is_bad, is_bad)

    def _copy_from_main_rank(self, tensors: Iterable[Tensor]) -> None:
        super()._copy_from_main_rank(each for each in tensors if not is_sharded(each))  # which came from the files

    @contextmanager
    def gathered_weights(self, changes: bool = False) -> Iterator[None]:
        # An adapter is saved without its base model, which no host need have room for.
        flats = self._trained if hasattr(self._task.model, "peft_config") else self._flats
        whole: dict[Slot, Tensor] = {}
        for flat in flats:
            whole |= flat.gather(flat.shard(), keeps=changes or self._world.is_main)
        for slot, value in whole.items():
            slot.put(nn.Parameter(value, slot.weight.requires_grad))
        try:
            yield
        finally:
            for flat in flats:
                flat.stand_in()
        for flat in flats if changes else ():
            for slot, piece in flat.pieces(flat.shard()).items():
                piece.copy_(self._runtime.to_device(flat.cut(slot, whole[slot])))

    def _save_optimizer(self, folder: Path) -> None:
        """Whole and by name, as without FSDP."""
        own = self.optimization.state({self._names[slot]: piece for slot, piece in self._pieces.items()})
        # Counts come from any rank that has a piece. Tensors of the piece's size are gathered in place of None.
        outline = {
            name: {
                key: None if _is_piece(each) else each.cpu() if isinstance(each, Tensor) else each
                for key, each in state.items()
            }
            for name, state in own.items()
        }
        keys = {name: [key for key, each in state.items() if _is_piece(each)] for name, state in own.items()}
        states: States = {}
        for their_outline, their_keys in self._world.gather((outline, keys)):
            states |= their_outline
            keys = keys | their_keys
        for flat in self._trained:
            names = {slot: self._names[slot] for slot in flat.slots if slot in self._names}
            for key in sorted({key for name in names.values() for key in keys[name]}):
                pieces = {slot: own[name][key].cpu() for slot, name in names.items() if key in own.get(name, ())}
                whole = flat.gather(self._runtime.to_device(flat.join(pieces)), keeps=self._world.is_main)
                for slot, name in names.items():
                    if slot in whole and key in keys[name]:
                        states[name][key] = whole[slot]
        if self._world.is_main:
            save_nested(states, folder / self.state_name)

    def _load_optimizer(self, folder: Path, steps_done: int, load_model: Callable[[], None]) -> None:
        with self.gathered_weights(changes=True):
            load_model()
        for flat in self._trained:  # one at a time, which the host has room for
            own = {self._names[slot]: slot for slot in flat.slots if slot in self._pieces}
            saved = load_nested(folder / self.state_name, only=own)
            states = {name: _cut(saved[name], flat, slot) for name, slot in own.items()}
            self.optimization.load_state({name: self._pieces[own[name]] for name in own}, states, steps_done)


def _is_piece(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _cut(state: Mapping[str, Any], flat: Flat, slot: Slot) -> dict[str, Any]:
    """This rank's piece of one weight's state."""
    return {
        key: flat.cut(slot, each).clone() if isinstance(each, Tensor) and key not in COUNTS else each
        for key, each in state.items()
    }


class _Root(nn.Module):
    """torch orders the exchanges of all that lies under one module, and ends a backward pass from there."""

    def __init__(self, flats: Sequence[Flat]) -> None:
        super().__init__()
        self.flats = nn.ModuleList(flats)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _run_within(module: nn.Module, flats: Sequence[Flat]) -> None:
    """Around the module's own `forward`, and so outside its compiled graph and its recomputation."""
    for flat in flats:
        vars(module)["forward"] = update_wrapper(partial(flat, module.forward), module.forward, updated=())


def _check_classes(names: Sequence[str], model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    classes = {type(each).__name__: each for each in model.modules()}
    weights = [set(block.parameters()) for block in blocks]
    for name in names:
        stock = name if name in classes else name.removeprefix("Gaudi")  # optimum-habana's forks are named so
        if stock not in classes:
            cure = suggestion(stock, classes) or " Remove transformer_layer_cls_to_wrap: the blocks are found unaided."
            raise UserError(f"--fsdp_config names {name}, and this model has no such layer.{cure}")
        if set(classes[stock].parameters()) not in weights:
            notice(f"{name} in --fsdp_config has no effect: it is none of the blocks that are gathered one by one.")

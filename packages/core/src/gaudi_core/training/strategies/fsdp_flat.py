"""Weights laid end to end in one parameter, which torch's `fully_shard` shards.

So an exchange takes a few launches, whatever the number of weights. The model keeps its classes and never holds a
`DTensor`, which PEFT would take for tensor parallelism and Gaudi's fused kernels do not accept.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

_ALIGNMENT = 64  # of a shard's length. HCCL cannot send an odd number of bytes without copying them.


@dataclass(eq=False)
class Slot:
    """One weight of the model."""

    weight: nn.Parameter
    """Once it is sharded, a stand-in: it has the shape, takes no memory, and reads as NaN."""
    places: list[tuple[nn.Module, str]]
    """Several, if it is tied."""

    def put(self, value: Any) -> None:
        for owner, name in self.places:
            owner._parameters[name] = value


def is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "_flat")


def _slots(module: nn.Module) -> dict[Tensor, Slot]:
    slots: dict[Tensor, Slot] = {}
    for owner in module.modules():
        for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False):
            slots.setdefault(weight, Slot(weight, [])).places.append((owner, name))
    return slots


def whole_slots(module: nn.Module) -> list[Slot]:
    """Those that are not sharded yet."""
    return [slot for slot in _slots(module).values() if not is_sharded(slot.weight)]


def loaded_flats(module: nn.Module) -> list["Flat"]:
    """Those made as the model loaded. Since then, a weight may have moved to another layer, or begun to train."""
    now = _slots(module)
    flats: list[Flat] = list(dict.fromkeys(vars(weight)["_flat"] for weight in now if is_sharded(weight)))
    for flat in flats:
        flat.values.requires_grad_(flat.trains)
        for slot in flat.slots:
            slot.places = now.get(slot.weight, slot).places
    return flats


def shard_slots(slots: Iterable[Slot], mesh: DeviceMesh, reshards: bool) -> list["Flat"]:
    """One `Flat` for each dtype, and apart for those that train. The model is left with stand-ins."""
    kinds: dict[tuple[torch.dtype, bool], list[Slot]] = {}
    for slot in slots:
        kinds.setdefault((slot.weight.dtype, slot.weight.requires_grad), []).append(slot)
    flats = [Flat(each, mesh) for each in kinds.values()]
    for flat in flats:
        _sum_gradients(fully_shard(flat, mesh=mesh, reshard_after_forward=reshards))
    return flats


def _sum_gradients(module: Any) -> None:
    """torch would ask for their mean, which HCCL lacks."""
    if hasattr(module, "set_force_sum_reduction_for_comms"):
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(1.0)
    else:  # before torch 2.8 the only public way is NCCL's
        module._get_fsdp_state()._fsdp_param_group.reduce_scatter_reduce_op = dist.ReduceOp.SUM


class Flat(nn.Module):
    """Calling it with a function runs that function with these weights whole."""

    values: Any
    reshard: Callable[[], None]
    set_modules_to_forward_prefetch: Callable[[list["Flat"]], None]
    set_modules_to_backward_prefetch: Callable[[list["Flat"]], None]

    @torch.no_grad()
    def __init__(self, slots: Sequence[Slot], mesh: DeviceMesh) -> None:
        super().__init__()
        # Odd sizes come last, so that the others begin at aligned addresses.
        self.slots = sorted(slots, key=lambda slot: slot.weight.numel() % _ALIGNMENT > 0)
        self._group, first = mesh.get_group(), slots[0].weight
        sizes = [slot.weight.numel() for slot in self.slots]
        spare = -sum(sizes) % (_ALIGNMENT * mesh.size())
        self._sizes = sizes + [spare] * bool(spare)
        parts = [slot.weight.flatten() for slot in self.slots] + [first.new_zeros(spare)] * bool(spare)
        values = torch.cat(parts)
        # torch 2.7 shards only floats, so the bytes of fp8 weights travel as such. That never happens on a Gaudi.
        self.values = nn.Parameter(values if values.is_floating_point() else values.view(torch.float32), self.trains)

        self._length, self._dtype = len(values) // mesh.size(), values.dtype
        start, self._overlaps = self._length * mesh.get_local_rank(), {}
        for slot, begin, size in zip(self.slots, accumulate(sizes, initial=0), sizes, strict=False):
            low, high = max(begin, start), min(begin + size, start + self._length)
            if low < high:  # where this rank's piece lies in the weight, and where in the shard
                self._overlaps[slot] = slice(low - begin, high - begin), slice(low - start, high - start)
        # As an fp8 value, a byte of ones is NaN too.
        blank = torch.tensor(torch.nan if first.is_floating_point() else 255).to(first.dtype).to(first.device)
        for slot in self.slots:
            slot.weight = nn.Parameter(blank.expand(slot.weight.shape), slot.weight.requires_grad)
            vars(slot.weight)["_flat"] = self
        self.stand_in()

    @property
    def trains(self) -> bool:
        return any(slot.weight.requires_grad for slot in self.slots)

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        # The backward pass of `split` gives an unused weight zeros, so all ranks always exchange the same sizes.
        for slot, value in self._unpack(self._typed(self.values)):
            slot.put(value.detach() if value.requires_grad and not slot.weight.requires_grad else value)
        result = function(*arguments, **keywords)
        if not torch.is_grad_enabled():  # else a recomputed block reads them again
            self.stand_in()
        return result

    def _typed(self, values: Tensor) -> Tensor:
        return values if values.dtype == self._dtype else values.view(self._dtype)

    def _unpack(self, values: Tensor) -> Iterator[tuple[Slot, Tensor]]:
        for slot, part in zip(self.slots, values.split_with_sizes(self._sizes), strict=False):
            yield slot, part.view(slot.weight.shape)

    def stand_in(self) -> None:
        for slot in self.slots:
            slot.put(slot.weight)

    def shard(self) -> Tensor:
        """This rank's part of the values themselves, as a plain tensor."""
        self.reshard()  # a pass without gradients may have left them whole
        with torch.no_grad():
            return self._typed(self.values.to_local().detach())

    def take_gradient(self) -> Tensor:
        """This rank's part of the sum over the ranks."""
        gradient, self.values.grad = self.values.grad, None
        return torch.zeros_like(self.shard()) if gradient is None else gradient.to_local()

    def pieces(self, shard: Tensor) -> dict[Slot, Tensor]:
        """A view of `shard` for each weight of which this rank has a piece."""
        return {slot: shard[where] for slot, (_, where) in self._overlaps.items()}

    def cut(self, slot: Slot, whole: Tensor) -> Tensor:
        """This rank's piece of a tensor that has the weight's shape."""
        return whole.flatten()[self._overlaps[slot][0]]

    def join(self, pieces: Mapping[Slot, Tensor]) -> Tensor:
        """The shard that has these pieces, on the host."""
        shard = torch.zeros(self._length, dtype=self._dtype)
        for slot, piece in pieces.items():
            shard[self._overlaps[slot][1]] = piece
        return shard

    def gather(self, shard: Tensor, keeps: bool) -> dict[Slot, Tensor]:
        """All ranks must call. Those that keep the result get each weight's whole tensor, on the host."""
        whole = shard.new_empty(sum(self._sizes))
        dist.all_gather(list(whole.chunk(self._group.size())), shard, self._group)
        return {slot: each.clone() for slot, each in self._unpack(whole.cpu())} if keeps else {}

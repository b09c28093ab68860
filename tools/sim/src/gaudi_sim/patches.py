"""What the bridge changes in torch itself when it loads."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_sim import settings
from gaudi_sim.graphs import SUBMODULES
from gaudi_sim.recorder import recorder
from gaudi_sim.rng import graph_seeds


def apply() -> None:
    vars(torch.profiler)["profile"] = _HostProfile
    vars(torch)["manual_seed"] = _resetting_graph_seeds(torch.manual_seed)
    if recorder.is_lazy:
        vars(torch)["save"] = _saving_from_the_host(torch.save)
        nn.modules.module.register_module_module_registration_hook(_note_submodule)
        if settings.is_on("PT_HPU_WEIGHT_SHARING", default=True):
            nn.Module.to = _keeping_ties(nn.Module.to)  # type: ignore[method-assign]


class _HostProfile(torch.profiler.profile):
    """Takes `ProfilerActivity.HPU`, and traces the host alone."""

    def __init__(self, *, activities: Iterable[Any] | None = None, **options: Any) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def _resetting_graph_seeds(original: Callable[[int], torch.Generator]) -> Callable[[int], torch.Generator]:
    @wraps(original)
    def manual_seed(seed: int) -> torch.Generator:
        if graph_seeds.drawn:
            recorder.wait("torch.manual_seed, which resets the compiled graphs' seeds")
            graph_seeds.drawn.clear()
        return original(seed)

    return manual_seed


def _note_submodule(parent: nn.Module, name: str, submodule: nn.Module | None) -> None:
    if submodule is not None:
        SUBMODULES.add(submodule)


def _saving_from_the_host(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) < 2:
            kwargs.setdefault("pickle_protocol", 4)  # which stock torch.load(weights_only=True) rejects
        original(_on_host(obj), f, *args, **kwargs)

    return save


def _on_host(value: Any) -> Any:
    if isinstance(value, dict):
        moved = copy.copy(value)  # which keeps a state dict's _metadata
        for key, item in value.items():
            moved[key] = _on_host(item)
        return moved
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    return value.cpu() if isinstance(value, Tensor) else value


def _keeping_ties(original: Callable[..., nn.Module]) -> Any:
    """A move makes new parameters, which in eager mode unties weights."""

    @wraps(original)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        places = defaultdict(list)
        for owner in module.modules():
            for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False):
                places[id(weight)].append((owner, name))
        original(module, *args, **kwargs)
        for (first_owner, first_name), *others in places.values():
            for owner, name in others:
                owner._parameters[name] = first_owner._parameters[first_name]
        return module

    return to

"""What scripts and callbacks read of `trainer.accelerator`. accelerate itself does not run the loop."""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.common.console import notice
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world


class _Partial:
    """It refuses by name what it lacks, also where that is set."""

    _path: str

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"GaudiTrainer does not support {self._path}.{name}: accelerate does not run its loop")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"GaudiTrainer does not support setting {self._path}.{name}. Use its arguments")


class _FsdpPlugin(_Partial):
    _path = "accelerator.state.fsdp_plugin"

    def __setattr__(self, name: str, value: object) -> None:
        if name != "auto_wrap_policy":
            super().__setattr__(name, value)
        notice("The auto_wrap_policy has no effect: the model is sharded block by block.")


class _State(_Partial):
    _path = "accelerator.state"

    def __init__(self, args: GaudiTrainingArguments, runtime: Runtime) -> None:
        world = current_world()
        vars(self).update(
            device=runtime.device,
            mixed_precision=runtime.precision.replace("fp32", "no"),
            num_processes=world.size,
            process_index=world.rank,
            local_process_index=world.local_rank,
            is_main_process=world.is_main,
            is_local_main_process=world.local_rank == 0,
            fsdp_plugin=_FsdpPlugin() if args.fsdp else None,
        )


class Accelerator(_Partial):
    _path = "accelerator"

    def __init__(self, args: GaudiTrainingArguments, runtime: Runtime) -> None:
        state = _State(args, runtime)
        vars(self).update(vars(state), state=state, autocast=runtime.autocast, _args=args)

    def main_process_first(self) -> AbstractContextManager[None]:
        return self._args.main_process_first(local=False)

    def wait_for_everyone(self) -> None:
        current_world().barrier()

    def print(self, *values: object, **options: Any) -> None:
        if current_world().local_rank == 0:
            print(*values, **options)

    def unwrap_model(self, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """A script is never handed a wrapper."""
        return model

    def gather(self, tensor: Any) -> Any:
        """All processes' tensors, which may be nested, joined by rows. With several, it waits for the device."""

        def joined(each: Tensor) -> Tensor:
            return torch.cat(current_world().gather(torch.atleast_1d(each.detach().cpu()))).to(each.device)

        return tensor if current_world().size == 1 else pytree.tree_map_only(Tensor, joined, tensor)

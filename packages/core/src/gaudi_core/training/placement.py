"""Putting a model on its device, and compiling it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.kernels.recompute import ask_for_input_gradient, compile_block, keep_attention_dropout
from gaudi_core.kernels.stock import StockPass, parts_around, stock_models
from gaudi_core.runtime.base import WHOLE_MODEL, Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.task import Task

__all__ = ["place", "place_module"]

_MOST_BLOCKS_IN_ONE_GRAPH = 27  # Swin-B has as many. Compiling takes longer with each, and for every shape.


class Forward(nn.Module):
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


def place(task: Task, runtime: Runtime) -> None:
    """Move a task to the device, and compile it if the mode asks for it."""
    place_module(task.module, task.model, task.blocks, runtime)


def place_module(module: nn.Module, model: Any, blocks: Iterable[nn.Module], runtime: Runtime) -> None:
    """The same for a `module` that runs the stock `model`."""
    move(module, model, runtime)
    if runtime.mode == "compile":
        _compile(module, list(blocks), runtime)
    runtime.mark_step()


def move(module: nn.Module, model: Any, runtime: Runtime) -> None:
    """To the device, with its tied weights still one."""
    for each in stock_models(model) if model is not None and runtime.device.type == "hpu" else ():
        if getattr(each, "use_kernels", False):
            # from_pretrained turns them on by default, and then train() and eval() raise on an HPU.
            notice("transformers' Hub kernels have no Gaudi build, so they are turned off for this model.")
            each._kernels_device = "cpu"  # turning them off also raises, if a script has already moved the model
            each.use_kernels = False
        if each.device.type == "hpu":
            _tie_again(each)
    owners = defaultdict(list)
    for owner in module.modules():
        for name, weight in owner.named_parameters(recurse=False):
            owners[id(weight)].append((owner, name))
    module.to(runtime.device)
    # The move makes new parameters on an HPU. transformers' tie_weights fails on a head that PEFT has wrapped.
    for first, *others in owners.values():
        for owner, name in others:
            setattr(owner, name, getattr(*first))


def _tie_again(model: Any) -> None:
    """After a script's own `.to("hpu")`, which has made two weights of each tied one."""
    for names in getattr(model, "all_tied_weights_keys", {}).items():
        (copy, name), (source, source_name) = (_owner(model, each) for each in names)
        tied, weight = getattr(copy, name, None), getattr(source, source_name, None)
        if tied is not weight and isinstance(tied, nn.Parameter) and weight is not None and tied.equal(weight):
            setattr(copy, name, weight)


def _owner(model: Any, path: str) -> tuple[Any, str]:
    *parents, name = path.split(".")
    for parent in parents:
        model = getattr(model, parent, None)
    if hasattr(model, "modules_to_save"):  # PEFT trains a copy of it, apart on purpose
        return None, name
    return getattr(model, "base_layer", model), name


def _compile(module: nn.Module, blocks: Sequence[nn.Module], runtime: Runtime) -> None:
    import torch._dynamo

    args, backend = runtime.args, runtime.compile_backend()
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UserError(f"torch has no compile backend {backend!r}. Remove --torch_compile_backend.")
    stock = [each.model for each in module.modules() if isinstance(each, StockPass) and runtime.compiles_all]
    around = [part for model in stock for part in parts_around(model, set(blocks))]
    settings = {
        # All blocks share one limit. Each shape compiles for training and evaluation, and stock blocks may differ.
        "cache_size_limit": args.cache_size_limit
        or max(64, 4 * (runtime.max_shapes or 0), 4 * len([*blocks, *around])),
        "allow_unspec_int_on_nn_module": args.allow_unspec_int_on_nn_module,
        "inline_inbuilt_nn_modules": args.inline_inbuilt_nn_modules,
        # Some stock layers set and reset a variable, which would keep a recomputed block from compiling at all.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    }
    for name, value in settings.items():
        if value is not None and hasattr(torch._dynamo.config, name):
            setattr(torch._dynamo.config, name, value)
        elif getattr(args, name, None) is not None:
            notice(f"--{name} has no effect, as torch {torch.__version__} lacks that setting.")
    options: dict[str, Any] = {"backend": backend, "dynamic": args.compile_dynamic}
    if (backend, runtime.device.type) == ("inductor", "cpu"):
        from gaudi_core.runtime.inductor import inductor_with_kernels

        options["backend"] = inductor_with_kernels
    # Our own forward passes trace as one graph. Each has its loop over the blocks in a method of this name.
    ours = [each for each in module.modules() if hasattr(each, "run_blocks")]
    loops = ours if runtime.compiles_all else []
    is_long = args.use_regional_compilation is None and any(getattr(each, "has_long_graphs", False) for each in loops)
    is_whole = bool(loops or stock) and not is_long and not compiles_blocks_apart(len(blocks), runtime)
    if args.use_regional_compilation is False and runtime.compiles_all and not is_whole:
        notice("--use_regional_compilation False has no effect under DeepSpeed, or on this model's forward pass.")
    for block in blocks if "FusedSDPA" in runtime.record.kernels.get("attention", "") else ():
        keep_attention_dropout(block)

    def compile_apart() -> None:
        runtime.record.kernels["graphs"] = "one for each block"
        for part in (*blocks, *around):  # a stock model's loops are not ours to cut
            compile_block(part, **options)
        # After frozen embeddings, the first block would need graphs of its own for each shape.
        if ours and blocks and any(weight.requires_grad for weight in blocks[0].parameters()):
            blocks[0].register_forward_pre_hook(ask_for_input_gradient)
        for owner in loops:  # what comes before and after the blocks gets graphs of its own
            vars(owner)["run_blocks"] = torch.compiler.disable(owner.run_blocks)
        if loops and not stock:
            vars(module)["forward"] = torch.compile(module.forward, **options)

    runtime.record.kernels["graphs"] = WHOLE_MODEL
    if not is_whole:
        compile_apart()
    elif attempt := getattr(module, "attempt", None):  # a script's model, which promises nothing
        attempt.begin(options, compile_apart)
    else:
        vars(module)["forward"] = torch.compile(partial(_with_one_gradient, module.forward), **options)


def _with_one_gradient(forward: Callable[[Any], dict[str, Tensor]], inputs: Any) -> dict[str, Tensor]:
    """The backward graph would be handed zeros for each other output, which takes a launch."""
    return {name: value if name == "loss" else value.detach() for name, value in forward(inputs).items()}


def compiles_blocks_apart(blocks: int, runtime: Runtime) -> bool:
    """For a forward pass that could be one graph."""
    asked = runtime.args.use_regional_compilation
    # One backward graph would give all gradients at once, and leave the ranks no time to exchange them.
    by_default = blocks > _MOST_BLOCKS_IN_ONE_GRAPH or current_world().size > 1
    return runtime.record.zero is not None or (by_default if asked is None else asked)

"""LoRA on an audio or image model, through stock PEFT, which is imported only when it is asked for.

The adapters go into the stock model in place, so a task runs that model as it would any other.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.config.lora import AdaptedModelArguments, LoraArguments
from gaudi_core.kernels.lora import swap_lora
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage import targets
from gaudi_core.storage.output import ADAPTED_CONFIG_NAME, ADAPTER_CONFIG_NAME

__all__ = ["adapt_like", "add_lora", "name_base"]

_ATTRIBUTE = "_gaudi_adapter"


@dataclass
class Adapter:
    """The `PeftModel` around a stock model."""

    wrapper: Any

    def save(self, folder: Path) -> None:
        """With the model's configs, which hold its labels or its language."""
        from gaudi_core.storage.adapter_files import save_adapter

        save_adapter(self.wrapper, folder)
        stock = self.wrapper.get_base_model()
        stock.config.architectures = [type(stock).__name__]
        stock.config.to_json_file(folder / ADAPTED_CONFIG_NAME)
        if stock.can_generate():
            stock.generation_config.save_pretrained(folder)

    def read(self, folder: Path) -> None:
        from gaudi_core.storage.adapter_files import read_weights

        read_weights(self.wrapper, folder)


def adapter_of(model: nn.Module) -> Adapter | None:
    return vars(model).get(_ATTRIBUTE)


@contextmanager
def _using_peft(subject: str) -> Iterator[Any]:
    if find_spec("peft") is None:
        raise UserError(f"{subject} needs the PEFT library. Run `pip install peft`.")
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="peft")
        yield peft


def add_lora(
    model: Any,
    head: Sequence[str],
    args: LoraArguments,
    runtime: Runtime,
    sample: Mapping[str, Any] | None = None,
) -> None:
    """With `--lora_rank`, leave only adapters and the `head` to train. A layer that is already frozen gets none.

    Nor does one that the model does not call on the inputs in `sample`.
    """
    if not args.lora_rank:
        return
    assert isinstance(args, ModelArguments)
    modules = dict(model.named_modules())
    trained = [name for name, each in modules.items() if name and any(w.requires_grad for w in each.parameters())]
    whole = targets.split_names(args.modules_to_save)
    if frozen := [
        name for name in whole if targets.matching([name], modules) and not targets.matching([name], trained)
    ]:
        raise UserError(f"--modules_to_save names {frozen[0]}, which has no weights or which a --freeze_ flag freezes.")
    targets.check_names(whole, trained, "modules_to_save")
    whole = [name for name in trained if f"{name}." in head] + targets.matching(whole, trained)
    whole = [name for name in dict.fromkeys(whole) if not targets.lies_in(name, set(whole) - {name})]
    layers = [
        name
        for name in trained
        if _takes_adapter(modules[name])
        and not targets.lies_in(name, whole)
        and not (model.can_generate() and modules[name] is model.get_output_embeddings())  # tied to the embedding
    ]
    if sample and (uncalled := _uncalled(model, {name: modules[name] for name in layers}, sample)):
        names = listing(targets.shortest(uncalled, modules))
        notice(f"This model does not call {names} as layers, so an adapter there would have no effect and is left out.")
        layers = [name for name in layers if name not in uncalled]
    chosen = _choose_targets(targets.split_names(args.lora_target_modules), {name: modules[name] for name in layers})
    with _using_peft("--lora_rank") as peft:
        config = peft.LoraConfig(
            r=args.lora_rank,
            lora_alpha=args.lora_alpha,
            lora_dropout=args.lora_dropout,
            use_rslora=args.use_rslora,
            target_modules=targets.shortest(chosen, modules),
            modules_to_save=whole or None,
        )
        try:
            vars(model)[_ATTRIBUTE] = Adapter(peft.get_peft_model(model, config))
            if sample:  # some models' code fails on a wrapped layer
                _uncalled(model, {}, sample)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"PEFT cannot adapt this model: {first_line(error)}. Check the LoRA flags.") from error
    name_base(config, args)
    _hold_batch_norms(model)
    swap_lora(model, runtime.linear_dtype(), runtime.linear_dtype())
    say(f"LoRA on {len(chosen)} layers: {model.num_parameters(only_trainable=True):,} weights train")


def name_base(config: Any, args: ModelArguments) -> None:
    """In a PEFT config. A folder by its absolute path, so that the adapter finds it from any working directory."""
    name = args.model_name_or_path
    config.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    config.revision = None if args.model_revision == "main" else args.model_revision


def _takes_adapter(layer: nn.Module) -> bool:
    """PEFT cannot merge the adapter of a grouped convolution."""
    return type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)


def _hold_batch_norms(model: nn.Module) -> None:
    """An adapter does not keep their statistics, so those must stay the base model's."""
    norms = [
        each for name, each in model.named_modules() if isinstance(each, _BatchNorm) and ".modules_to_save." not in name
    ]
    for norm in norms:
        vars(norm.eval())["train"] = MethodType(train, norm)
    if norms:
        notice("With LoRA, the batch norms keep the base model's statistics.")


def train(norm: nn.Module, mode: bool = True) -> nn.Module:
    """Stands in for a held norm's own, under the same name so that the model can still be copied."""
    return norm


@torch.no_grad()
def _uncalled(model: nn.Module, layers: Mapping[str, nn.Module], inputs: Mapping[str, Any]) -> list[str]:
    """Some models, such as WavLM, read a layer's weight."""
    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda each, _: called.add(each)))
        model.eval()(**inputs)
    return [name for name, layer in layers.items() if layer not in called]


def _choose_targets(names: list[str], layers: dict[str, nn.Module]) -> list[str]:
    linear = [name for name, each in layers.items() if isinstance(each, nn.Linear)]
    if names == [targets.ALL_LINEAR]:
        chosen = linear
    elif names:
        targets.check_names(names, list(layers), "lora_target_modules", among="layer that LoRA can train in this run")
        chosen = targets.matching(names, layers)
    else:
        words = targets.QUERIES | targets.VALUES
        chosen = [name for name in linear if words.intersection(targets.leaf(name).lower().split("_"))]
    if not chosen:
        ends = {".".join(name.split(".")[-1 - targets.leaf(name).isdigit() :]) for name in layers}
        cure = f"Give --lora_target_modules: {listing(sorted(ends), 20)}" if ends else "Remove --lora_rank"
        raise UserError(f"This model has no such layers as LoRA usually takes. {cure}.")
    return chosen


def adapt_like(small: Any, model: nn.Module | None) -> Any:
    """Give a self-check's `small` copy random adapters on each kind of layer where `model` has them. Returns it."""
    if model is not None and adapter_of(model):
        kinds = {targets.leaf(name) for name, each in model.named_modules() if hasattr(each, "lora_A")}
        layers = [name for name, each in small.named_modules() if _takes_adapter(each)]
        with _using_peft("--lora_rank") as peft:
            config = peft.LoraConfig(r=2, target_modules=targets.matching(kinds, layers), init_lora_weights=False)
            peft.inject_adapter_in_model(config, small)
        swap_lora(small, torch.float32, torch.float32)
    return small


def base_of(args: ModelArguments) -> ModelArguments | None:
    """The flags that load the base model, if these name the folder of an adapter."""
    if not isinstance(args, AdaptedModelArguments):
        return None
    folder = Path(args.model_name_or_path)
    if not (folder / ADAPTER_CONFIG_NAME).is_file() or (folder / "config.json").exists():
        if args.base_model:
            raise UserError(f"--base_model goes with the folder of an adapter, and {folder} is none. Remove the flag.")
        return None
    saved, base = read_json_object(folder / ADAPTER_CONFIG_NAME), copy.copy(args)
    base.model_name_or_path = args.base_model or saved.get("base_model_name_or_path") or ""
    if not base.model_name_or_path:
        raise UserError(f"The adapter in {folder} does not name its base model. Give --base_model.")
    if not args.base_model:
        base.model_revision = saved.get("revision") or args.model_revision
    return base


def merge_adapter(model: Any, folder: Path) -> list[str]:
    """Fold a saved adapter into `model`. Returns the modules that it replaced whole."""
    with _using_peft(f"The adapter in {folder}") as peft:
        try:
            config = peft.PeftConfig.from_pretrained(str(folder))
            adapter = Adapter(peft.get_peft_model(model, config))
            adapter.read(folder)
            adapter.wrapper.merge_and_unload(safe_merge=True)
        except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
            raise UserError(
                f"Cannot load the adapter in {folder}: {first_line(error)}.\n"
                "It needs a whole adapter_model.safetensors, and the base model that it was trained on."
            ) from error
    return targets.matching(config.modules_to_save or (), dict(model.named_modules()))

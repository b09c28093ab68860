"""Putting an adapter on a model through stock PEFT: a new one, or one from a folder."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.ln_tuning.layer import LNTuningLayer
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.storage.adapter_files import WEIGHTS_NAME, read_weights
from gaudi_core.storage.adapters import name_base
from gaudi_llm.arguments import METHOD_FLAGS, AdapterArguments
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels.storage import narrowing_flag
from gaudi_llm.models.anatomy import has_stacked_experts, repeated_blocks
from gaudi_llm.models.dora import use_static_dora
from gaudi_llm.models.loading import Source
from gaudi_llm.models.targets import choose_targets
from gaudi_llm.models.tying import tie_head_adapter

_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
SETTINGS_IF_UNSAID = {"--peft_type": "lora", "--use_dora": False, "--use_rslora": False, "--modules_to_save": None}
"""What a checkpoint from before these flags was trained with."""


def add_adapter(stock: Any, source: Source, args: AdapterArguments) -> Any:
    """A `PeftModel` to train: with the source's adapter if it has one, else with a new one."""
    if source.adapter:
        args.announce_idle(f"The adapter in {source.adapter} keeps its own settings")
        return load_adapter(stock, source, trains=True, reads=not getattr(args, "dry_run", False))
    args.announce_idle()
    flags = METHOD_FLAGS[args.peft_type]
    options = {key: getattr(args, name) for name, key in flags.items()} | choose_targets(stock, args)
    if args.peft_type == "adalora":  # PEFT wants a number now, and the run's own is known when training starts
        options["total_step"] = args.adalora_tinit + args.adalora_tfinal + 1
    try:
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(args.peft_type.upper())](
            task_type="CAUSAL_LM", **options
        )
        return _wrap(stock, config, source)
    except (ValueError, TypeError) as error:
        flag = next(name for name, key in flags.items() if key == "target_modules")
        raise UserError(f"PEFT cannot adapt this model: {first_line(error)}. Check --{flag}.") from error


def load_adapter(stock: Any, source: Source, trains: bool = False, reads: bool = True) -> Any:
    with _explaining(source):
        model = _wrap(stock, _read_config(source, trains), source)
        if reads:
            read_weights(model, Path(str(source.adapter)))
    return model


def plan_adapter(source: Source, args: AdapterArguments) -> Any:
    """The model to train, without values. So its size and most mistakes show before any weight is downloaded."""
    empty = source.load_empty().requires_grad_(False)
    with torch.device("meta"), torch.random.fork_rng(devices=[]), redirect_stderr(StringIO()):
        if not source.adapter:
            return add_adapter(empty, source, args).get_base_model()
        with _explaining(source):
            return _wrap(empty, _read_config(source, trains=True), source).get_base_model()


def _read_config(source: Source, trains: bool) -> Any:
    with _quiet_peft():
        config: Any = peft.PeftConfig.from_pretrained(str(source.adapter))
    config.inference_mode = not trains
    if isinstance(config, peft.LoraConfig):
        if str(config.init_lora_weights).lower().startswith(_CHANGE_THE_BASE):
            raise ValueError(f"its initialisation, {config.init_lora_weights}, changes the base weights")
        if config.alora_invocation_tokens:
            raise UserError(f"{source.adapter} holds an aLoRA adapter, which only PEFT's own forward pass activates.")
        config.init_lora_weights, config.eva_config = True, None  # the saved weights replace the first ones
    if isinstance(config, peft.AdaLoraConfig):
        config.rank_pattern = None  # `read_weights` fills the pruned ranks with zeros
    return config


@contextmanager
def _explaining(source: Source) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise UserError(
            f"Cannot load the adapter in {source.adapter}: {first_line(error)}.\n"
            f"It needs a whole {WEIGHTS_NAME}, and the base model that it was trained on."
        ) from error


@torch.no_grad()
def warn_of_untrained_tokens(model: Any, tokenizer: Any, examples: Sequence[Example]) -> None:
    """A base model's spare tokens often have the same row in the head, so that no hidden state tells them apart."""
    head = model.get_base_model().get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        return
    size = len(head.weight)
    is_scored = np.zeros(size, bool)
    for example in examples:
        is_scored[example.ids[example.scored]] = True
    spare = [each for each in {*tokenizer.added_tokens_decoder, *range(len(tokenizer), size)} if each < size]
    rows = head.weight[spare].float()
    alike = [
        tokenizer.convert_ids_to_tokens(token)
        for token, row in zip(spare, rows, strict=True)
        if is_scored[token] and ((rows - row).norm(dim=1) <= 0.01 * row.norm()).sum() > 1
    ]
    if alike:
        notice(
            f"The model cannot learn to write {listing(alike)}: its frozen head has the same row for other tokens. "
            "Add lm_head to --lora_target_modules, or start from the model's instruction-tuned version."
        )


@contextmanager
def _quiet_peft() -> Iterator[None]:
    """Its warnings are about merging into tied weights and about transposed layers, which are both handled."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="peft")
        yield


def _wrap(stock: Any, config: Any, source: Source) -> Any:
    _check_weights_are_whole(stock, config)
    config.base_model_name_or_path, targets = None, config.target_modules
    with _quiet_peft():
        model = peft.get_peft_model(stock, config)
    if not source.adapter and has_stacked_experts(stock):  # PEFT shortens a long list, to names that may mean experts
        config.target_modules = targets
    _check_copies(stock)
    tie_head_adapter(model)
    use_static_dora(model)
    text = stock.config.get_text_config()
    if (spans := getattr(config, "layer_replication", None)) and getattr(text, "layer_types", None):
        text.layer_types = [kind for start, end in spans for kind in text.layer_types[start:end]]  # PEFT leaves these
    name_base(config, source.base)
    if config.inference_mode:  # PEFT leaves some kinds trainable
        model.requires_grad_(False)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model


def _sharding(module: Any) -> str | None:
    names = {"ds_id": "ZeRO-3", "_flat": "--fsdp"}
    return next((name for each in module.parameters() for mark, name in names.items() if hasattr(each, mark)), None)


def _check_weights_are_whole(stock: Any, config: Any) -> None:
    sharding = _sharding(stock)
    saved = tuple(f".{name}." for name in getattr(config, "modules_to_save", None) or ())
    if any(hasattr(each, "widen") and end in f".{name}." for name, each in stock.named_modules() for end in saved):
        raise UserError("--modules_to_save trains a copy of the experts, and so works with no narrow weights.")
    if getattr(config, "use_dora", False) and (obstacle := narrowing_flag(stock) or sharding):
        raise UserError(f"A DoRA adapter reads the frozen weights themselves, and so does not work with {obstacle}.")
    if getattr(config, "layer_replication", None) and sharding:
        raise UserError(f"An adapter with layer_replication does not work with {sharding}. Use --deepspeed zero2.")


def _check_copies(stock: Any) -> None:
    """A module that is trained whole starts as a copy, which needs wide weights that are all there."""
    for module in (each for block in repeated_blocks(stock) for each in block.modules()):
        if isinstance(module, ModulesToSaveWrapper | LNTuningLayer):
            kind = "LN tuning" if isinstance(module, LNTuningLayer) else "--modules_to_save"
            if obstacle := narrowing_flag(module) or _sharding(module):
                raise UserError(f"{kind} trains a copy of a block's layer, and so does not work with {obstacle}.")


def adapter_settings(model: Any, args: AdapterArguments) -> dict[str, Any]:
    """By their flags, as JSON holds them."""
    config = model.active_peft_config
    settings = {f"--{name}": getattr(config, key) for name, key in METHOD_FLAGS[config.peft_type.lower()].items()}
    settings |= {flag: getattr(args, flag.removeprefix("--")) for flag in SETTINGS_IF_UNSAID}
    return {
        name: " ".join(sorted(value)) if isinstance(value, set | list) else value for name, value in settings.items()
    }

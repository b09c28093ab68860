"""`--fsdp` and `--fsdp_config`: from transformers' options and keys to our settings. Nothing here imports torch."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing, suggestion
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import TrainingArguments

# In this order, as a file may give their numbers from 1.
_WAYS = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_SWITCH = ("true", "false")
_NO_OFFLOAD = "the shards stay on the device, and only a --deepspeed file offloads them"
_BY_BLOCK = "the model is always sharded block by block"
_REFUSED = dict.fromkeys(("offload_params", "cpu_offload"), _NO_OFFLOAD) | dict.fromkeys(
    ("xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings"), "it is for TPUs"
)
# The first value of each says what always happens. The others have no effect.
_FIXED = {
    "auto_wrap_policy": (("transformer_based_wrap", "size_based_wrap", "no_wrap"), _BY_BLOCK),
    "state_dict_type": (("full_state_dict", "sharded_state_dict", "local_state_dict"), "what is saved is always whole"),
    "sync_module_states": (_SWITCH, "the processes always start from the same weights"),
    "use_orig_params": (_SWITCH, "each weight always keeps its name, its decay and whether it trains"),
    "limit_all_gathers": (_SWITCH, "at most one block is gathered ahead"),
    "cpu_ram_efficient_loading": (_SWITCH[::-1], "every process reads the model's files, a language model's by block"),
    "version": (("2", "1"), "torch's fully_shard always runs"),
}
_CHOICES = {key: values for key, (values, _) in _FIXED.items()} | {
    "sharding_strategy": (*_WAYS, *"12345"),
    "reshard_after_forward": (*_SWITCH, *_WAYS),
    "backward_prefetch": ("backward_pre", "backward_post", "no_prefetch"),
    "forward_prefetch": _SWITCH,
    "activation_checkpointing": _SWITCH,
}
_LAYERS = "transformer_layer_cls_to_wrap"
_KEYS = (*_CHOICES, *_REFUSED, _LAYERS, "min_num_params")


@dataclass(frozen=True)
class FsdpConfig:
    """How a run is sharded."""

    reshards_after_forward: bool = True
    """If not, a block stays whole from its forward pass to its backward pass."""
    is_hybrid: bool = False
    """If so, each machine has all shards."""
    forward_prefetch: bool = False
    backward_prefetch: bool = True
    layer_classes: tuple[str, ...] = ()
    """What the file takes the blocks to be."""

    @classmethod
    def read(cls, args: TrainingArguments, ranks: int) -> "FsdpConfig | None":
        """None where nothing is sharded. The file may turn on `args.gradient_checkpointing`."""
        options = [word for item in args.fsdp or () for word in item.lower().replace(",", " ").split()]
        if options in ([], ["false"]):
            if args.fsdp_config:
                notice("--fsdp_config has no effect without --fsdp, so it shards nothing.")
            return None
        if args.deepspeed:
            raise UserError("--fsdp and --deepspeed are two ways to shard. Keep one.")
        for option in options:
            _require_among("--fsdp has no option", option, (*_WAYS, "auto_wrap", "offload", "true"))
        if "offload" in options:
            raise UserError(f"--fsdp offload is not supported: {_NO_OFFLOAD}. Remove the option.")
        content = _checked(load_settings(args.fsdp_config or {}))
        way = _choose_way(options, content)
        args.gradient_checkpointing |= content.get("activation_checkpointing") == "true"
        if way == "no_shard" or ranks == 1:
            cause = "With no_shard" if way == "no_shard" else "With one process"
            notice(f"{cause}, --fsdp shards nothing, and of --fsdp_config only activation_checkpointing has an effect.")
            return None
        if args.ddp_bucket_cap_mb:
            notice("--ddp_bucket_cap_mb has no effect under --fsdp, which sums the gradients block by block.")
        if args.use_regional_compilation is False:
            notice("--use_regional_compilation False has no effect under --fsdp, which gathers between the blocks.")
            args.use_regional_compilation = None
        return cls(
            reshards_after_forward=_reshards(way),
            is_hybrid=way.startswith("hybrid"),
            forward_prefetch=content.get("forward_prefetch") == "true",
            backward_prefetch=content.get("backward_prefetch") != "no_prefetch",
            layer_classes=content.get(_LAYERS, ()),
        )


def _require_among(problem: str, word: str, known: Collection[str]) -> None:
    if word not in known:
        raise UserError(f"{problem} {word!r}.{suggestion(word, known) or f' Choose from {listing([*known], 30)}.'}")


def load_settings(source: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(source, dict):
        return source
    if not source.lstrip().startswith("{"):
        return read_json_object(Path(source))
    try:
        return dict(json.loads(source))
    except ValueError as error:
        raise UserError(f"--fsdp_config is no valid JSON: {error}.") from error


def _checked(content: dict[str, Any]) -> dict[str, Any]:
    """With keys in their short form, and choices in lower case. It announces those that have no effect."""
    checked: dict[str, Any] = {}
    for given, value in content.items():
        key = given.removeprefix("fsdp_").replace("prefetch_policy", "prefetch")
        _require_among("--fsdp_config has no key", key, _KEYS)
        if value is None:
            continue
        name, word, idle = f"{given} in --fsdp_config", str(value).lower(), None
        if key in _CHOICES:
            _require_among(f"{name} cannot be", value := word, _CHOICES[key])
        if key in _REFUSED and value and word != "false":
            raise UserError(f"{name} is not supported: {_REFUSED[key]}. Remove the key.")
        if key == _LAYERS:
            value = value.replace(",", " ").split() if isinstance(value, str) else value
            if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
                raise UserError(f"{name} must be the name of a class, or a list of names.")
            value = tuple(value)
        elif key in _FIXED and word != _CHOICES[key][0]:
            idle = _FIXED[key][1]
        elif key == "min_num_params" and word != "0":
            idle = _BY_BLOCK
        elif word == "backward_post":
            idle = "a block is gathered before the later one's backward pass, as with backward_pre"
        if checked.setdefault(key, value) != value:
            raise UserError(f"--fsdp_config gives {key} twice, with different values. Keep one.")
        if idle:
            notice(f"{name} has no effect: {idle}.")
    return checked


def _choose_way(options: list[str], content: dict[str, Any]) -> str:
    named = [*options, *(content.get(key, "") for key in ("sharding_strategy", "reshard_after_forward"))]
    ways = sorted({_WAYS[int(each) - 1] if each.isdecimal() else each for each in named}.intersection(_WAYS))
    if len(ways) > 1:
        raise UserError(f"--fsdp and --fsdp_config ask for {' and '.join(ways)}, which exclude each other. Keep one.")
    reshards = content.get("reshard_after_forward")
    way = ways[0] if ways else "shard_grad_op" if reshards == "false" else "full_shard"
    if reshards in _SWITCH and (reshards == "true") != _reshards(way):
        raise UserError(f"reshard_after_forward in --fsdp_config contradicts {way}. Remove the key.")
    return way


def _reshards(way: str) -> bool:
    return way in ("full_shard", "hybrid_shard")

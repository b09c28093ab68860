"""Loading a model with stock transformers, and saying what did not come from the checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.adapters import base_of, merge_adapter
from gaudi_core.storage.output import ADAPTED_CONFIG_NAME
from gaudi_core.storage.pretrained import load_pretrained, quiet_transformers
from gaudi_core.storage.targets import lies_in

__all__ = ["ModelKind", "hollow_model", "load_config", "load_model"]


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    """The models that a command takes, and how its messages name them."""

    auto_class: Any
    configs: Any
    head: tuple[str, ...]
    """How the names of the head's weights begin."""
    noun: str
    example: str
    """A checkpoint that would do."""
    if_untrained: str
    """What to do about a checkpoint that lacks weights."""

    def covers(self, config: Any) -> bool:
        return type(config) in self.configs or self.auto_class.__name__ in getattr(config, "auto_map", {})

    def repair(self, model: Any, missing: Sequence[str]) -> Sequence[str]:
        """Initialise the weights that a checkpoint may lack. Returns the other missing ones."""
        return missing


def load_config(args: ModelArguments, *kinds: ModelKind) -> Any:
    name = args.config_name or args.model_name_or_path
    if (base := base_of(args)) and not args.config_name:
        own = Path(name, ADAPTED_CONFIG_NAME)
        name, args = (str(own), args) if own.exists() else (base.model_name_or_path, base)
    config = load_pretrained(transformers.AutoConfig, "config", name, args)
    if not any(kind.covers(config) for kind in kinds):
        raise UserError(
            f"{name} is a {config.model_type} model, which makes no {' or '.join(kind.noun for kind in kinds)}. "
            f"Give --model_name_or_path {kinds[0].example}."
        )
    return config


def hollow_model(args: ModelArguments, config: Any, kind: ModelKind, dtype: torch.dtype | str) -> Any:
    """Nothing is written to its weights, so they take no memory. Unlike one on the meta device, it can be called."""
    with no_init_weights(), quiet_transformers():
        model = kind.auto_class.from_config(config, dtype=dtype, trust_remote_code=args.trust_remote_code)
    model.tie_weights()
    with suppress(UserError):  # the file is optional
        if args.model_name_or_path and model.can_generate():
            model.generation_config = load_pretrained(transformers.GenerationConfig, "", args.model_name_or_path, args)
    return model.eval()


def load_model(
    args: ModelArguments,
    config: Any,
    kind: ModelKind,
    *,
    trains: bool,
    replaces_mismatched: bool = False,
    replaces_head: bool = False,
    dtype: torch.dtype | str = torch.float32,
) -> Any:
    """Only a model that `trains` may start with some weights at random. An adapter is merged into its base."""
    name, base = args.model_name_or_path, base_of(args)
    if base and trains:
        raise UserError(f"{name} holds an adapter. To train on from it, `merge` it first, and give the merged model.")
    if getattr(args, "dry_run", False):
        return hollow_model(args, config, kind, dtype)
    model, report = load_pretrained(
        kind.auto_class,
        "weights",
        (base or args).model_name_or_path,
        base or args,
        config=config,
        dtype=dtype,
        ignore_mismatched_sizes=True,  # judged below, where the message can name the cure
        output_loading_info=True,
        use_kernels=False,  # by default transformers swaps in code from the Hub
    )
    resized, missing = sorted(entry[0] for entry in report["mismatched_keys"]), sorted(report["missing_keys"])
    if base:
        replaced = merge_adapter(model, Path(name))
        if Path(name, "generation_config.json").is_file():
            model.generation_config = load_pretrained(transformers.GenerationConfig, "generation config", name, args)
        resized, missing = ([key for key in keys if not lies_in(key, replaced)] for keys in (resized, missing))
    only_the_head = all(key.startswith(kind.head) for key in resized)
    if resized and not (replaces_mismatched or (replaces_head and trains and only_the_head)):
        cure = "To train new ones, add --do_train --ignore_mismatched_sizes." if kind.head else kind.if_untrained
        raise UserError(f"{name} has weights of another size than this run needs: {listing(resized, 3)}. {cure}")
    new = [*kind.repair(model, missing), *resized]
    if len(new) > len(model.state_dict()) / 2:
        raise UserError(
            f"{name} lacks most weights of a {config.model_type} model, such as {new[-1]}. "
            "Check that --model_name_or_path and --config_name belong together."
        )
    if new and not trains:
        raise UserError(f"{name} is not a trained {kind.noun}: it lacks {listing(new, 3)}. {kind.if_untrained}")
    # An adapter keeps the head's layers, and no weight that stands alone.
    unkept = [key for key in new if not key.startswith(tuple(each for each in kind.head if each.endswith(".")))]
    if unkept and getattr(args, "lora_rank", None):
        raise UserError(f"{name} lacks {listing(unkept, 3)}, which LoRA would not train or save. Remove --lora_rank.")
    if any(key.startswith(kind.head) for key in new):
        had = " The checkpoint's was for another number of labels." * any(key.startswith(kind.head) for key in resized)
        notice(f"The model's head is new, and starts at random.{had}")
    if others := [key for key in new if not key.startswith(kind.head)]:
        notice(f"Not in the checkpoint, and so starting at random: {listing(others, 5)}.")
    return model

"""Finding and loading the base model and the tokenizer that a command names."""

import copy
import shutil
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.hub import cached_file

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line, suggestion
from gaudi_core.common.files import read_json_object
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.data.tables import read_text
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.mapping import load_mapped, release_freed_memory
from gaudi_core.storage.models import ModelKind, hollow_model, load_config, load_model
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME
from gaudi_core.storage.pretrained import load_pretrained, quiet_transformers
from gaudi_core.training.memory import empty_model
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_llm.arguments import SourceArguments, check_method
from gaudi_llm.kernels.experts import expert_layers, stacked_weights, store_narrow
from gaudi_llm.kernels.storage import Storage, choose_storage
from gaudi_llm.models.anatomy import features, narrowable_layers, repeated_blocks, text_modules

_Dtypes = dict[torch.Tensor, torch.dtype]

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_LANGUAGE_MODEL = ModelKind(
    auto_class=transformers.AutoModelForCausalLM,
    configs=transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    head=(),
    noun="causal language model",
    example="a decoder-only model, such as HuggingFaceTB/SmolLM2-135M. GaudiTrainer trains other kinds",
    if_untrained="Check that --model_name_or_path and --config_name name a whole language model.",
)


@dataclass(frozen=True)
class Source:
    """What `--model_name_or_path` stands for: a model, or an adapter over one."""

    base: ModelArguments
    config: Any
    tokenizer: Any
    adapter: Path | None

    @classmethod
    def open(cls, args: SourceArguments) -> "Source":
        """Reads everything but the weights."""
        base = ModelArguments(**{entry.name: getattr(args, entry.name) for entry in fields(ModelArguments)})
        folder = Path(args.model_name_or_path)
        adapter = folder if args.model_name_or_path and (folder / ADAPTER_CONFIG_NAME).is_file() else None
        if adapter:
            _point_at_base_model(base, adapter, args.base_model)
        elif args.base_model:
            raise UserError(f"--base_model goes with an adapter, and {folder} has no {ADAPTER_CONFIG_NAME}. Remove it.")
        try:
            config = _read_config(base, args)
        except UserError as error:
            if adapter is None:
                raise
            raise UserError(f"{error}\nIt is the base model of {adapter}. --base_model says where it is now.") from None
        if getattr(config, "quantization_config", None):
            raise UserError(
                f"{base.model_name_or_path} is quantised. Give the original model; --load_in_4bit saves memory."
            )
        has_own = adapter and (adapter / "tokenizer_config.json").is_file()
        name = args.tokenizer_name or (str(adapter) if has_own else base.model_name_or_path)
        tokenizer = load_pretrained(transformers.AutoTokenizer, "tokenizer", name, base)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
            raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
        if args.chat_template:
            tokenizer.chat_template = _read_template(args.chat_template, base)
        if not base.model_name_or_path:
            _fit_vocabulary(config.get_text_config(), tokenizer)
        return cls(base, config, tokenizer, adapter)

    @property
    def positions(self) -> int:
        """How long a text may be. Dynamic RoPE stretches to any length, and linear RoPE and YaRN by their factor."""
        config = self.config.get_text_config()
        rope, declared = getattr(config, "rope_parameters", None) or {}, getattr(config, "max_position_embeddings", 0)
        if not declared or "dynamic" in rope.get("rope_type", ""):
            return sys.maxsize
        if rope.get("rope_type") == "linear":
            return int(declared * rope.get("factor", 1))
        # Some configs declare the stretched length and some the original one. Some have a RoPE for each kind of layer.
        stretched = [
            (each.get("factor") or 1) * (each.get("original_max_position_embeddings") or declared)
            for each in (rope, *rope.values())
            if isinstance(each, dict) and each.get("rope_type") == "yarn"
        ]
        return int(max([declared, *stretched]))

    def generation_config(self) -> Any:
        if name := self.base.model_name_or_path:
            with suppress(UserError):  # the file is optional
                return load_pretrained(transformers.GenerationConfig, "settings", name, self.base)
        return transformers.GenerationConfig.from_model_config(self.config)

    def save_preprocessing(self, folder: Path, whole: bool) -> None:
        """A `whole` multimodal model keeps its towers, and so needs the files with which it reads images or sound."""
        self.tokenizer.save_pretrained(folder)
        model = self.base.model_name_or_path
        for name in _PROCESSOR_FILES if whole and model and self.config.get_text_config() is not self.config else ():
            if path := load_pretrained(_OptionalFile(name), "processor", model, self.base):
                shutil.copyfile(path, folder / name)

    def load_trained(self) -> Any:
        """In fp32 on the host, with a gradient for every weight of the text model. Without a name, a random one."""
        if self.base.model_name_or_path:
            stock = self.load_stock(torch.float32)
        else:
            options = {"dtype": torch.float32, "trust_remote_code": self.base.trust_remote_code}
            with quiet_transformers():
                stock = _LANGUAGE_MODEL.auto_class.from_config(self.config, **options).requires_grad_(False)
        for module in text_modules(stock).values():
            module.requires_grad_(True)
        return stock

    def load_stock(self, dtype: torch.dtype | str) -> Any:
        return load_model(self.base, self.config, _LANGUAGE_MODEL, trains=False, dtype=dtype).requires_grad_(False)

    def load_empty(self) -> Any:
        return empty_model(_LANGUAGE_MODEL.auto_class, self.config, self.base.trust_remote_code)

    def load_hollow(self, trains: bool) -> Any:
        stock = hollow_model(self.base, self.config, _LANGUAGE_MODEL, torch.bfloat16).requires_grad_(False)
        for module in text_modules(stock).values():
            module.requires_grad_(trains)
        return stock

    def load_frozen(self, runtime: Runtime, fp8: bool, load_in_4bit: bool = False) -> Any:
        """The base model with its blocks on the device, and under ZeRO-3 or FSDP sharded.

        Each block is read, converted and moved before the next one, so the host never holds a copy of them all.
        """
        strategy = choose_strategy(runtime)
        if strategy.shards_weights and not repeated_blocks(self.load_empty()):
            raise UserError(f"A {self.config.model_type} model names no blocks to shard. Use --deepspeed zero2.")
        storage = choose_storage(runtime, fp8, load_in_4bit, strategy.needs_fp8_as_bytes)
        stock, dtypes = load_mapped(self.base, self.config, _LANGUAGE_MODEL, runtime.dtype)
        stock.requires_grad_(False)
        sizes = Counter[str]()
        for block in repeated_blocks(stock):
            if storage:
                sizes += _narrow_linear_layers(block, storage, dtypes)
            # Copied for sharding, which writes to each weight. Written pages of the mapped file would stay for good.
            _cast(block, dtypes, copy=strategy.shards_weights)
            block.to(runtime.device)
            strategy.shard(block, self.config)
            runtime.mark_step()
            release_freed_memory()
        _cast(stock, dtypes)
        if storage:
            _report(storage, sizes, type(stock).__name__)
        return stock

    def check_ids(self, largest: int) -> None:
        if largest >= (size := self.config.get_text_config().vocab_size):
            raise UserError(
                f"The tokenizer gives the id {largest}, and the model has {size} tokens. "
                "Give --tokenizer_name the model's own."
            )


class _OptionalFile(str):
    def from_pretrained(self, model: str, trust_remote_code: bool, **options: Any) -> str | None:
        return cached_file(model, str(self), _raise_exceptions_for_missing_entries=False, **options)


def _read_config(base: ModelArguments, args: SourceArguments) -> Any:
    if family := getattr(args, "model_type", None):
        if family not in (known := transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            raise UserError(f"--model_type {family} is no causal language model.{suggestion(family, known)}")
        config = transformers.AutoConfig.for_model(family)
    else:
        config = load_config(base, _LANGUAGE_MODEL)
    if overrides := getattr(args, "config_overrides", None):
        try:
            changed = copy.deepcopy(config)
            changed.update_from_string(overrides)
            changes = {name: each for name, each in changed.to_dict().items() if each != config.to_dict()[name]}
            # Built anew where it can be, so that what follows from a changed size follows it.
            config = transformers.AutoConfig.for_model(family, **changes) if family else changed
            if not family and getattr(config, "layer_types", None):
                config.layer_types = list(islice(cycle(config.layer_types), config.num_hidden_layers))
            empty_model(_LANGUAGE_MODEL.auto_class, config, base.trust_remote_code)
            if getattr(config, "num_attention_heads", 1) % (getattr(config, "num_key_value_heads", None) or 1):
                raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        except Exception as error:  # its checks raise several kinds
            raise UserError(f"Cannot apply --config_overrides {overrides}: {first_line(error)}.") from error
    return config


def _fit_vocabulary(config: Any, tokenizer: Any) -> None:
    """Of a model that starts at random, and so knows no tokens yet."""
    if config.vocab_size < len(tokenizer):
        notice(f"The config has {config.vocab_size} tokens, and gets the tokenizer's {len(tokenizer)}.")
        config.vocab_size = len(tokenizer)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    config.pad_token_id = None  # its embedding would never be trained


def _read_template(name: str, base: ModelArguments) -> Any:
    if Path(name).is_file() or Path(name).suffix in (".jinja", ".j2"):
        file = Path(name)
        template = read_json_object(file).get("chat_template") if file.suffix == ".json" else read_text(file)
    else:
        other = replace(base, model_name_or_path=name, model_revision="main")
        template = load_pretrained(transformers.AutoTokenizer, "tokenizer", name, other).chat_template
    if not template:
        raise UserError(f"{name} has no chat template. Give --chat_template a Jinja file, or a model that has one.")
    return template


def _point_at_base_model(base: ModelArguments, adapter: Path, override: str | None) -> None:
    saved = read_json_object(adapter / ADAPTER_CONFIG_NAME)
    check_method(str(saved.get("peft_type")).lower(), f"The adapter in {adapter}, of type {saved.get('peft_type')},")
    name = override or saved.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise UserError(f"{adapter} does not name its base model. Give --base_model.")
    base.model_name_or_path = name
    if not override and base.model_revision == "main":
        base.model_revision = saved.get("revision") or "main"


def _narrow_linear_layers(block: nn.Module, storage: Storage, dtypes: _Dtypes) -> Counter[str]:
    """Counts their weights, the bytes that these then take, and the layers that do not fit the format."""
    sizes = Counter[str]()
    for name, stock in narrowable_layers(block).items():
        if features(stock)[0] % storage.row_multiple:
            sizes.update(unfit=1)
            continue
        block.set_submodule(name, layer := storage.linear(_as_linear(stock)))
        sizes.update(weights=stock.weight.numel(), stored=layer.weight.nbytes + layer.get_parameter("scale").nbytes)
        dtypes.pop(stock.weight, None)
    for layer in expert_layers(block):
        for name, wide in stacked_weights(layer).items():
            if wide.shape[-1] % storage.row_multiple:
                sizes.update(unfit=1)
                continue
            dtypes.pop(getattr(layer, name), None)
            stored = storage.narrow(wide)
            store_narrow(layer, name, *stored, storage.widen)
            sizes.update(weights=wide.numel(), stored=sum(each.nbytes for each in stored))
    return sizes


def _as_linear(stock: Any) -> nn.Linear:
    """GPT-2's Conv1D is a linear layer with its weight transposed."""
    if isinstance(stock, nn.Linear):
        return stock
    layer = nn.Linear(*features(stock), device="meta")
    layer.weight, layer.bias = nn.Parameter(stock.weight.T.contiguous(), requires_grad=False), stock.bias
    return layer


def _report(storage: Storage, sizes: Counter[str], model: str) -> None:
    if not sizes["weights"]:
        raise UserError(f"{storage.flag} finds no linear layers to store in the blocks of {model}. Remove the flag.")
    if sizes["unfit"]:
        notice(f"{storage.flag} leaves {sizes['unfit']} layers wide, as their rows have an odd length.")
    stored, share = sizes["stored"] / 2**20, sizes["stored"] / 2 / sizes["weights"]
    say(f"In {storage.name} the blocks' linear weights take {stored:.1f} MB, {share:.3f} of their size in bf16")


def _cast(module: nn.Module, dtypes: _Dtypes, copy: bool = False) -> None:
    """Takes the weights out of `dtypes`, which would keep them on the host after a move."""
    for weight in module.parameters():
        if weight in dtypes:
            weight.data = weight.data.to(dtypes.pop(weight), copy=copy)

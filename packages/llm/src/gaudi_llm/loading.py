"""Finding and loading the base model and the tokenizer that a command names."""

import sys
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from gaudi_core.arguments import ModelArguments
from gaudi_core.console import say
from gaudi_core.distributed.zero_library import hidden_size
from gaudi_core.errors import UserError
from gaudi_core.files import read_json_object
from gaudi_core.memory import empty_model
from gaudi_core.models import ModelKind, load_config, load_model
from gaudi_core.output import ADAPTER_CONFIG_NAME
from gaudi_core.pretrained import load_pretrained
from gaudi_core.runtime.base import Runtime
from gaudi_llm.arguments import SourceArguments
from gaudi_llm.kernels.fp8 import Fp8Linear, Product, choose_product

_LANGUAGE_MODEL = ModelKind(
    auto_class=transformers.AutoModelForCausalLM,
    configs=transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    head=(),
    noun="causal language model",
    example="a Llama checkpoint, such as HuggingFaceTB/SmolLM2-135M",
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
        adapter = folder if (folder / ADAPTER_CONFIG_NAME).is_file() else None
        if adapter:
            _point_at_base_model(base, adapter, args.base_model)
        elif args.base_model:
            raise UserError(f"--base_model goes with an adapter, and {folder} has no {ADAPTER_CONFIG_NAME}. Remove it.")
        try:
            config = load_config(base, _LANGUAGE_MODEL)
        except UserError as error:
            if adapter is None:
                raise
            raise UserError(f"{error}\nIt is the base model of {adapter}. --base_model says where it is now.") from None
        if getattr(config, "quantization_config", None):
            raise UserError(f"{base.model_name_or_path} is quantised. Give the original model; --fp8 saves memory.")
        has_own = adapter and (adapter / "tokenizer_config.json").is_file()
        name = args.tokenizer_name or (str(adapter) if has_own else base.model_name_or_path)
        tokenizer = load_pretrained(transformers.AutoTokenizer, "tokenizer", name, base)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without one
            raise UserError(f"{name} has no tokenizer files. Name a tokenizer with --tokenizer_name.")
        return cls(base, config, tokenizer, adapter)

    @property
    def positions(self) -> int:
        """How long a text may be. Dynamic RoPE stretches to any length, and linear RoPE by its factor."""
        config = self.config.get_text_config()
        rope, declared = getattr(config, "rope_parameters", None) or {}, getattr(config, "max_position_embeddings", 0)
        if not declared or "dynamic" in rope.get("rope_type", ""):
            return sys.maxsize
        return int(declared * (rope.get("factor", 1) if rope.get("rope_type") == "linear" else 1))

    def generation_config(self) -> Any:
        try:
            return load_pretrained(transformers.GenerationConfig, "settings", self.base.model_name_or_path, self.base)
        except UserError:  # the file is optional
            return transformers.GenerationConfig.from_model_config(self.config)

    def load_stock(self, dtype: torch.dtype | str) -> Any:
        return load_model(self.base, self.config, _LANGUAGE_MODEL, trains=False, dtype=dtype).requires_grad_(False)

    def load_empty(self) -> Any:
        return empty_model(_LANGUAGE_MODEL.auto_class, self.config, self.base.trust_remote_code)

    def load_frozen(self, runtime: Runtime, fp8: bool) -> Any:
        """The base model in the form in which it goes to the device. Under ZeRO-3, its blocks are there, sharded."""
        if not (fp8 or runtime.shards_weights):
            return self.load_stock(runtime.dtype)
        if fp8 and runtime.precision == "fp16":
            raise UserError("--fp8 has scales that fp16 cannot hold. Use --bf16 with it.")
        if runtime.shards_weights and not repeated_blocks(self.load_empty()):
            raise UserError(f"A {self.config.model_type} model names no blocks to shard. Use --deepspeed zero2.")
        product = choose_product(runtime) if fp8 else None
        # In their stored dtype the weights stay mapped from the file, and each is read only as it is converted.
        stock, sizes = self.load_stock("auto"), Counter[str]()
        blocks = (_convert(block, product, runtime, sizes) for block in repeated_blocks(stock))
        if runtime.shards_weights:
            _shard_each(blocks, self.config, runtime)
        else:
            deque(blocks, maxlen=0)
        inside = {id(weight) for block in repeated_blocks(stock) for weight in block.parameters()}
        _cast([weight for weight in stock.parameters() if id(weight) not in inside], runtime.dtype)
        if fp8 and not sizes:
            raise UserError(f"--fp8 finds no linear layers in the blocks of {type(stock).__name__}. Remove the flag.")
        if fp8:
            stored, share = sizes["stored"] / 2**20, sizes["stored"] / 2 / sizes["weights"]
            say(f"In fp8 the blocks' weights take {stored:.1f} MB, {share:.3f} of their size in bf16")
        return stock

    def check_ids(self, largest: int) -> None:
        if largest >= (size := self.config.get_text_config().vocab_size):
            raise UserError(
                f"The tokenizer gives the id {largest}, and the model has {size} tokens. "
                "Give --tokenizer_name the model's own."
            )


def _point_at_base_model(base: ModelArguments, adapter: Path, override: str | None) -> None:
    saved = read_json_object(adapter / ADAPTER_CONFIG_NAME)
    if saved.get("peft_type") != "LORA":
        raise UserError(f"{adapter} holds an adapter of type {saved.get('peft_type')}. Only LoRA is supported.")
    name = override or saved.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise UserError(f"{adapter} does not name its base model. Give --base_model.")
    base.model_name_or_path = name
    if not override and base.model_revision == "main":
        base.model_revision = saved.get("revision") or "main"


def repeated_blocks(stock: Any) -> list[nn.Module]:
    return [module for module in stock.modules() if type(module).__name__ in (stock._no_split_modules or ())]


def _shard_each(blocks: Iterable[nn.Module], config: Any, runtime: Runtime) -> None:
    """Under ZeRO-3, keep only this rank's share of each block before the next one is made."""
    import deepspeed

    assert runtime.zero is not None
    settings = runtime.zero.resolved(runtime.precision, hidden_size(config))
    for block in blocks:
        deepspeed.zero.Init(module=block.to(runtime.device), config_dict_or_path=settings)
        runtime.mark_step()


def _convert(block: nn.Module, product: Product | None, runtime: Runtime, sizes: Counter[str]) -> nn.Module:
    """To `dtype` and, given a `product`, its linear layers to fp8, which `sizes` counts."""
    layers = [(parent, name, each) for parent in block.modules() for name, each in parent.named_children()]
    narrowed, dtype = set(), runtime.dtype
    as_bytes = runtime.zero is not None and runtime.backend != "hccl"
    for parent, name, stock in layers:
        if product and type(stock) is nn.Linear:
            setattr(parent, name, layer := Fp8Linear(stock, product, dtype, as_bytes))
            sizes.update(weights=layer.weight.numel(), stored=layer.weight.nbytes + layer.scale.nbytes)
            narrowed |= {id(layer.weight), id(layer.scale)}
    # Copied, because sharding writes to each weight, and written pages of the mapped file would stay for good.
    _cast([weight for weight in block.parameters() if id(weight) not in narrowed], dtype, copy=True)
    return block


def _cast(weights: list[nn.Parameter], dtype: torch.dtype, copy: bool = False) -> None:
    """Not `Module.to`, which would also round the rotary frequencies."""
    for weight in weights:
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype, copy=copy)

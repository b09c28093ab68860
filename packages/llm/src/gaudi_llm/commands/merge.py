"""The `merge` command."""

import shutil
from pathlib import Path
from typing import Any

from peft.tuners import lora
from torch import nn
from transformers.utils.hub import cached_file

from gaudi_core.common.console import say
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import PARTIAL_PREFIX, replacing_files
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME, check_writable
from gaudi_core.storage.portable import make_portable
from gaudi_core.storage.pretrained import load_pretrained, quiet_transformers
from gaudi_llm.arguments import MergeArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.forms import read_form, save_form
from gaudi_llm.models.adapters import load_adapter
from gaudi_llm.models.loading import Source
from gaudi_llm.models.tying import untie_for_merging

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def merge(args: MergeArguments) -> None:
    """On the host, so it needs no card."""
    folder, output = Path(args.model_name_or_path), Path(args.output_dir)
    if not (folder / ADAPTER_CONFIG_NAME).is_file():
        raise UserError(f"{folder} has no {ADAPTER_CONFIG_NAME}. Give --model_name_or_path the output of `lora`.")
    check_writable(output)
    if any(not path.name.startswith(PARTIAL_PREFIX) for path in output.glob("*")):
        raise UserError(f"{output} is not empty. Choose another --output_dir.")
    source, form = Source.open(args), read_form(folder)
    stock = source.load_stock(args.dtype)
    adapted = load_adapter(stock, source)
    _check_biases(stock)
    untie_for_merging(stock)
    try:
        merged = adapted.merge_and_unload(safe_merge=True)
    except ValueError as error:
        raise UserError(f"Cannot merge {folder}: {error}. Try an earlier checkpoint, or --dtype float32.") from error
    # Stock `generate` stops only at these, and an adapter's tokenizer may end its answers with another.
    stops = sorted(Encoder(source.tokenizer, source.generation_config()).stops(form))
    merged.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
    with replacing_files(output) as staging, quiet_transformers():
        merged.save_pretrained(staging)
        source.tokenizer.save_pretrained(staging)
        _copy_processor(source, staging)
        make_portable(staging)
        if form:
            save_form(staging, form)
    say(f"The merged model is in {output}, in {str(merged.dtype).removeprefix('torch.')}")


def _copy_processor(source: Source, folder: Path) -> None:
    """A multimodal model keeps its towers, and needs these files to read an image or a sound."""
    for name in _PROCESSOR_FILES if source.config.get_text_config() is not source.config else ():
        if path := load_pretrained(_OptionalFile(name), "processor", source.base.model_name_or_path, source.base):
            shutil.copyfile(path, folder / name)


class _OptionalFile(str):
    def from_pretrained(self, model: str, trust_remote_code: bool, **options: Any) -> str | None:
        return cached_file(model, str(self), _raise_exceptions_for_missing_entries=False, **options)


def _check_biases(stock: nn.Module) -> None:
    for name, layer in stock.named_modules():
        if isinstance(layer, lora.Linear) and any(layer.lora_bias.values()) and layer.get_base_layer().bias is None:
            raise UserError(f"The adapter has lora_bias, and {name} has no bias to merge it into. Use it unmerged.")

"""The `merge` command."""

from pathlib import Path

from peft.tuners import lora
from torch import nn

from gaudi_core.common.console import say
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import replacing_files
from gaudi_core.recipes.merge import check_merge
from gaudi_core.storage.portable import make_portable
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_llm.arguments import MergeArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.forms import read_form, save_form
from gaudi_llm.models.adapters import load_adapter
from gaudi_llm.models.loading import Source
from gaudi_llm.models.tying import untie_for_merging


def merge(args: MergeArguments) -> None:
    """On the host, so it needs no card."""
    folder, output = Path(args.model_name_or_path), Path(args.output_dir)
    check_merge(folder, output)
    source, form = Source.open(args), read_form(folder)
    stock = source.load_stock(args.dtype)
    adapted = load_adapter(stock, source)
    _check_biases(stock)
    untie_for_merging(stock)
    try:
        merged = adapted.merge_and_unload(safe_merge=True)
    except ValueError as error:
        raise UserError(f"Cannot merge {folder}: {error}. Try an earlier checkpoint, or --dtype float32.") from error
    merged.generation_config.eos_token_id = Encoder(source.tokenizer, source.generation_config()).declared_stops(form)
    with replacing_files(output) as staging, quiet_transformers():
        merged.save_pretrained(staging)
        source.save_preprocessing(staging, whole=True)
        make_portable(staging)
        if form:
            save_form(staging, form)
    say(f"The merged model is in {output}, in {str(merged.dtype).removeprefix('torch.')}")


def _check_biases(stock: nn.Module) -> None:
    for name, layer in stock.named_modules():
        if isinstance(layer, lora.Linear) and any(layer.lora_bias.values()) and layer.get_base_layer().bias is None:
            raise UserError(f"The adapter has lora_bias, and {name} has no bias to merge it into. Use it unmerged.")

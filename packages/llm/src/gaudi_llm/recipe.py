"""The `lora` recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from transformers import set_seed

from gaudi_core.console import notice
from gaudi_core.errors import UserError
from gaudi_core.recipe import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_llm.adapters import add_adapter, load_adapter
from gaudi_llm.arguments import FormName, LoraArguments
from gaudi_llm.data.encoding import Encoder, Example
from gaudi_llm.data.preparation import prepare, read_rows
from gaudi_llm.loading import Source
from gaudi_llm.task import LanguageModelling


def fine_tune(args: LoraArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    if args.do_train and Path(args.output_dir, "config.json").exists():
        raise UserError(
            f"{args.output_dir} holds a whole model, which an adapter would mask. Choose another --output_dir."
        )
    rows = read_rows(args)
    form = cast(FormName, next(iter(rows.values()))[0].target)
    if form == "text" and not args.train_on_inputs:
        notice("--train_on_inputs False has no effect on plain text, which has no prompt.")
    source = Source.open(args)
    encoder = Encoder(source.tokenizer, source.generation_config(), args.train_on_inputs)
    splits, skipped = prepare(rows, encoder, args)
    del rows
    _check_fit([example for examples in splits.values() for example in examples], source)

    model = source.load_frozen(runtime, args.fp8)
    set_seed(args.seed)
    if args.do_train:
        model = add_adapter(model, source, args)
    elif source.adapter:
        model = load_adapter(model, source)
    task = LanguageModelling(model, source.tokenizer, form, splits, args, runtime)
    names = {"package": "gaudi-llm", "pipeline_tag": "text-generation"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, **names)


def _check_fit(examples: Sequence[Example], source: Source) -> None:
    source.check_ids(max(int(example.ids.max()) for example in examples))
    longest = max(len(example.ids) for example in examples)
    if longest > source.positions:
        raise UserError(
            f"The longest example has {longest} tokens, and the model has {source.positions} positions. "
            f"Give --max_seq_length {source.positions}."
        )

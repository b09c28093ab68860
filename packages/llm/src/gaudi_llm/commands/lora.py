"""The `lora` recipe."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import cast

import peft
from transformers import set_seed

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.rows import Row
from gaudi_core.data.splits import Purpose
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.memory import check_fit
from gaudi_llm.arguments import FormName, LoraArguments
from gaudi_llm.commands.trial import trial_like
from gaudi_llm.data.encoding import Encoder, Example
from gaudi_llm.data.forms import read_form, read_time
from gaudi_llm.data.preparation import prepare, read_rows
from gaudi_llm.models.adapters import add_adapter, load_adapter, plan_adapter, warn_of_untrained_tokens
from gaudi_llm.models.loading import Source
from gaudi_llm.models.memory import estimate_memory
from gaudi_llm.models.task import LanguageModelling


def fine_tune(args: LoraArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    if args.do_train and Path(args.output_dir, "config.json").exists():
        raise UserError(
            f"{args.output_dir} holds a whole model, which an adapter would mask. Choose another --output_dir."
        )
    rows = read_rows(args)
    form = _choose_form(rows, args)
    if form == "text" and not args.train_on_inputs:
        notice("--train_on_inputs False has no effect on plain text, which has no prompt.")
    source = Source.open(args)
    now = current_world().gather((checkpoint and read_time(checkpoint)) or datetime.now())[0]
    encoder = Encoder(source.tokenizer, source.generation_config(), args.train_on_inputs, now)
    splits, skipped = prepare(rows, encoder, args)
    del rows
    _check_tokens([example for examples in splits.values() for example in examples], source)
    lengths = [len(example.ids) for example in splits["train" if args.do_train else "eval"]]
    empty = plan_adapter(source, args) if args.do_train else source.load_empty().requires_grad_(False)
    if args.do_train and runtime.record.zero and isinstance(empty.peft_config["default"], peft.AdaLoraConfig):
        raise UserError("AdaLoRA scores its ranks by whole gradients, and so does not train under --deepspeed.")
    estimate = estimate_memory(empty, args, fmean(lengths))
    check_fit(estimate, args, runtime, offers_fp8=not (args.use_dora or args.load_in_4bit))

    model = source.load_frozen(runtime, args.fp8, args.load_in_4bit)
    set_seed(args.seed)
    if args.do_train:
        model = add_adapter(model, source, args)
        warn_of_untrained_tokens(model, source.tokenizer, splits["train"])
    else:
        args.announce_idle("Without --do_train no adapter is made")
        model = load_adapter(model, source) if source.adapter else model
    is_dated = "strftime_now" in str(source.tokenizer.chat_template)
    task = LanguageModelling(model, source.tokenizer, form, splits, args, runtime, now if is_dated else None)
    tiny = trial_like(task, args)
    names = {"package": "gaudi-llm", "pipeline_tag": "text-generation"}
    return run_task(task, args, runtime, checkpoint=checkpoint, skipped=skipped, trial=tiny, **names)


def _choose_form(rows: Mapping[Purpose, Sequence[Row]], args: LoraArguments) -> FormName:
    """The form of the first row, which `generate` will use."""
    form, *others = dict.fromkeys(row.target for each in rows.values() for row in each)
    if others:
        notice(f"The rows have several forms: {form}, which counts for `generate`, and {listing(others)}.")
    if (saved := read_form(Path(args.model_name_or_path))) not in (None, form):
        notice(f"{args.model_name_or_path} was trained on the {saved} form, and these rows have the {form} form.")
    return cast(FormName, form)


def _check_tokens(examples: Sequence[Example], source: Source) -> None:
    source.check_ids(max(int(example.ids.max()) for example in examples))
    longest = max(len(example.ids) for example in examples)
    if longest > source.positions:
        raise UserError(
            f"The longest example has {longest} tokens, and the model has {source.positions} positions. "
            f"Give --max_seq_length {source.positions}."
        )

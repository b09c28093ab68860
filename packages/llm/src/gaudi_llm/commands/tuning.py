"""The `lora`, `sft` and `dpo` recipes, which differ in the weights that they train and in their loss."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import peft
from transformers import set_seed

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.heads import Head
from gaudi_core.data.rows import Row
from gaudi_core.data.splits import SCORED, Purpose
from gaudi_core.recipes.run import run_task
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME
from gaudi_core.training.memory import check_fit
from gaudi_core.training.row_stream import RowUpdates
from gaudi_llm.arguments import FormName, TuningArguments
from gaudi_llm.commands.streaming import feed
from gaudi_llm.commands.trial import trial_like
from gaudi_llm.data.encoding import Encoder, Example
from gaudi_llm.data.forms import CHAT_FORMS, read_form, read_time
from gaudi_llm.data.preparation import prepare, read_rows, record_scored
from gaudi_llm.data.scoring import settle_scoring
from gaudi_llm.models.adapters import add_adapter, load_adapter, plan_adapter, warn_of_untrained_tokens
from gaudi_llm.models.loading import Source
from gaudi_llm.models.memory import estimate_memory
from gaudi_llm.models.preference import Preference
from gaudi_llm.models.task import LanguageModelling
from gaudi_llm.trl_arguments import DpoArguments


def fine_tune(args: TuningArguments, runtime: Runtime, checkpoint: Path | None = None) -> dict[str, float]:
    _check_method(args)
    rows = read_rows(args)
    form = _choose_form(rows, args)
    settle_scoring(rows, args, checkpoint)
    source = Source.open(args)
    now = current_world().gather((checkpoint and read_time(checkpoint)) or datetime.now())[0]
    encoder = Encoder(source.tokenizer, source.generation_config(), args.train_on_inputs, now)
    splits, skipped = prepare(rows, encoder, args)
    head = rows["train"] if isinstance(rows.get("train"), Head) else None
    records = {each: record_scored(each, rows[each], splits[each], skipped, args) for each in SCORED if each in rows}
    del rows
    _check_tokens([example for examples in splits.values() for example in examples], source)
    tokens_per_example = fmean(len(example.ids) for example in next(iter(splits.values())))
    _check_memory(source, args, runtime, tokens_per_example * (1 + isinstance(args, DpoArguments)))

    model = _load_model(source, args, runtime)
    if args.do_train and args.uses_adapter and not runtime.is_dry:
        warn_of_untrained_tokens(model, source.tokenizer, splits["train"])
    elif args.do_train:
        model.generation_config.eos_token_id = encoder.declared_stops(form)
    is_dated = "strftime_now" in str(source.tokenizer.chat_template)
    kind = Preference if isinstance(args, DpoArguments) else LanguageModelling
    task = kind(model, source, form, splits, args, runtime, now if is_dated else None)
    if isinstance(head, Head):
        fed = feed(head, encoder, task, args, partial(_check_tokens, source=source))
        task.stream = RowUpdates(fed, task, args, runtime, checkpoint, skipped)
    names = {"package": "gaudi-llm", "pipeline_tag": "text-generation"}
    return run_task(
        task,
        args,
        runtime,
        checkpoint=checkpoint,
        skipped=skipped,
        trial=trial_like(task, args),
        stream=task.stream,
        records=records,
        **names,
    )


def _check_method(args: TuningArguments) -> None:
    """What does not go with training an adapter, or all weights."""
    model, output = args.model_name_or_path, Path(args.output_dir)
    is_adapter = bool(model) and Path(model, ADAPTER_CONFIG_NAME).exists()
    if not args.do_train:
        if isinstance(args, DpoArguments) and not is_adapter:
            raise UserError(f"Without --do_train, dpo compares an adapter with its base model, and {model} is none.")
    elif args.uses_adapter:
        if (output / "config.json").exists():
            raise UserError(f"{output} holds a whole model, which an adapter would mask. Choose another --output_dir.")
        if not model:
            raise UserError("An adapter needs a trained model. Give --model_name_or_path, or train all weights.")
    elif (output / ADAPTER_CONFIG_NAME).exists():
        raise UserError(f"{output} holds an adapter, which would mask a whole model. Choose another --output_dir.")
    elif is_adapter:
        raise UserError(f"{model} is an adapter. Train it on with --use_peft, or merge it first with gaudi-llm merge.")
    elif args.fp8 or args.load_in_4bit:
        flag = "--fp8" if args.fp8 else "--load_in_4bit"
        raise UserError(f"{flag} stores frozen weights, and this run trains them all. Remove it, or add --use_peft.")


def _check_memory(source: Source, args: TuningArguments, runtime: Runtime, tokens_per_row: float) -> None:
    adapts = args.do_train and args.uses_adapter
    empty = plan_adapter(source, args) if adapts else source.load_empty().requires_grad_(args.do_train)
    sharding = "--deepspeed" if runtime.record.zero else "--fsdp" if runtime.record.fsdp else None
    if adapts and sharding and isinstance(empty.peft_config["default"], peft.AdaLoraConfig):
        raise UserError(f"AdaLoRA scores its ranks by whole gradients, and so does not train under {sharding}.")
    offers_fp8 = (adapts or not args.do_train) and not (args.use_dora or args.load_in_4bit)
    check_fit(estimate_memory(empty, args, tokens_per_row), args, runtime, offers_fp8)


def _load_model(source: Source, args: TuningArguments, runtime: Runtime) -> Any:
    trains_all = args.do_train and not args.uses_adapter
    set_seed(args.seed)
    if runtime.is_dry:
        model = source.load_hollow(trains_all)
    else:
        model = source.load_trained() if trains_all else source.load_frozen(runtime, args.fp8, args.load_in_4bit)
    set_seed(args.seed)
    if not args.do_train:
        args.announce_idle("Without --do_train no adapter is made")
        return load_adapter(model, source, reads=not runtime.is_dry) if source.adapter else model
    if trains_all:
        args.announce_idle("With --use_peft False no adapter is made")
    else:
        model = add_adapter(model, source, args)
    what = "the whole model" if trains_all else f"an adapter ({model.active_peft_config.peft_type.lower()})"
    count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    say(f"Training {what}: {count:,} weights{', which start at random' * (not args.model_name_or_path)}")
    return model


def _choose_form(rows: Mapping[Purpose, Sequence[Row]], args: TuningArguments) -> FormName:
    """The form of the first row, which `generate` will use."""
    forms = (row.target for each in rows.values() for row in each if not row.fault)
    form, *others = dict.fromkeys(forms) or ["completion"]  # faulty rows are named later
    if others:
        notice(f"The rows have several forms: {form}, which counts for `generate`, and {listing(others)}.")
    saved = read_form(Path(args.model_name_or_path)) if args.model_name_or_path else None
    if saved not in (None, form) and {saved, form} != set(CHAT_FORMS):
        flags = "--chat_prompt"
        if form == "completion" and not isinstance(args, DpoArguments):
            flags += " --instruction_column_name prompt --output_column_name completion"
        cure = f" To keep the chat template, add {flags}." * (saved in CHAT_FORMS and form in ("alpaca", "completion"))
        notice(f"{args.model_name_or_path} was trained on the {saved} form, and these rows have the {form} form.{cure}")
    return cast(FormName, form)


def _check_tokens(examples: Sequence[Example], source: Source) -> None:
    source.check_ids(max(int(example.ids.max()) for example in examples))
    longest = max(len(example.ids) for example in examples)
    if longest > source.positions:
        raise UserError(
            f"The longest example has {longest} tokens, and the model has {source.positions} positions. "
            f"Give --max_seq_length {source.positions}."
        )

"""The `generate` command."""

import gc
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer, TopPLogitsWarper

from gaudi_core.common.console import notice, show
from gaudi_core.common.errors import UserError, first_line, is_out_of_memory, listing
from gaudi_core.common.progress import track
from gaudi_core.data.rows import Fault, Row
from gaudi_core.data.scanning import report_faulty_inputs
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.output import ADAPTER_CONFIG_NAME
from gaudi_core.training.placement import place_module
from gaudi_llm.arguments import FormName, GenerateArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.forms import CHAT_FORMS, Cells, read_form
from gaudi_llm.data.messages import RowError
from gaudi_llm.data.prompts import in_form, prompt_source, read_prompts
from gaudi_llm.models.adapters import load_adapter
from gaudi_llm.models.anatomy import repeated_blocks
from gaudi_llm.models.bases import open_base
from gaudi_llm.models.decoding import PROMPT_PIECE, CachedDecoder, Decoder, Request, StaticDecoder, StockDecoder, decode
from gaudi_llm.models.loading import Source
from gaudi_llm.models.selfcheck import build_packed

_BATCH_SIZE = 8


class _Prompt(NamedTuple):
    name: str
    cells: Cells
    request: Request


class _Answer(NamedTuple):
    text: str
    finished: bool


def generate(args: GenerateArguments, runtime: Runtime) -> None:
    file = prompt_source(args)
    rows = read_prompts(args, file)
    names_own_base = args.compare_base and not Path(args.model_name_or_path, ADAPTER_CONFIG_NAME).is_file()
    source = Source.open(replace(args, base_model=None) if names_own_base else args)
    base = open_base(args, source) if args.compare_base else None
    prompts = _encode_prompts(rows, args, source, min(each.positions for each in (source, base) if each))
    lanes = min(len(prompts), args.per_device_eval_batch_size or (_BATCH_SIZE if file else 1))
    is_bare = not (args.json or file or base)
    job = _Job(args, runtime, source.tokenizer, [each.request for each in prompts], lanes, is_bare and lanes == 1)
    try:
        answers = job.compare(source, base) if base else ([each] for each in job.answer(job.load(source).decoder()))
        for prompt, found in zip(prompts, answers, strict=True):
            if args.json:
                _print_json(prompt.cells, *found)
                continue
            if not job.streams:
                show(found[0].text if is_bare else _labelled(prompt.cells, found))
            _announce_cuts(prompt, found, args, is_bare)
    except RuntimeError as error:
        if not (is_out_of_memory(error) and lanes > 1):
            raise
        raise UserError(
            f"The device ran out of memory ({first_line(error)}). Give a --per_device_eval_batch_size below {lanes}."
        ) from error


def _choose_form(args: GenerateArguments, source: Source) -> FormName:
    if form := args.prompt_form or read_form(Path(args.model_name_or_path)):
        return form
    guess: FormName = "alpaca" if source.adapter else "messages" if source.tokenizer.chat_template else "text"
    notice(f"{args.model_name_or_path} does not say what it was trained on, so --prompt_form {guess} is assumed.")
    return guess


def _encode_prompts(rows: Sequence[Row], args: GenerateArguments, source: Source, positions: int) -> list[_Prompt]:
    encoder, form = Encoder(source.tokenizer, source.generation_config()), _choose_form(args, source)
    if args.input and form in ("text", "completion"):
        raise UserError(f"The {form} form has no place for --input. Put it in the prompt.")
    prompts, faults, own_inputs = [], [], []
    for row in rows:
        cells: Any = row.load()
        try:
            if row.fault:
                raise RowError(row.fault)
            (cells["prompt"] + args.input).encode()
            ids = encoder.encode_prompt(formed := in_form(cells, form, args.input))
            if not 0 < len(ids) < positions:
                raise RowError(f"it has {len(ids)} tokens, and this model takes 1 to {positions - 1}")
        except (RowError, UnicodeEncodeError) as error:
            faults.append(Fault(row.name, str(error)))
            continue
        source.check_ids(max(ids))
        if args.input and args.input not in (formed["input"], formed.get("system")):
            own_inputs.append(row.name)
        most = min(args.max_new_tokens, positions - len(ids))
        prompts.append(_Prompt(row.name, cells, Request(ids, most, encoder.stops(formed["form"]))))
    report_faulty_inputs(faults, len(prompts), args.skip_bad_samples, "prompts")
    if own_inputs:
        notice(f"--input has no effect on rows that have their own: {listing(own_inputs, 3, '; ')}.")
    if form not in CHAT_FORMS and any("messages" in each.cells for each in prompts):
        notice(f"Rows of messages go in the chat template, and not in the {form} form.")
    return prompts


class _Loaded(NamedTuple):
    decoder: Callable[[], Decoder]
    """A captured graph would go on running an adapter, so each pass makes its own."""
    switch: Any
    """The `PeftModel`, if switching its adapter off leaves the base model."""


@dataclass(frozen=True)
class _Job:
    """All prompts, for one model after another."""

    args: GenerateArguments
    runtime: Runtime
    tokenizer: Any
    requests: Sequence[Request]
    lanes: int
    streams: bool
    """Whether the answers are printed word by word."""

    def load(self, source: Source) -> _Loaded:
        args, runtime, switch = self.args, self.runtime, None
        stock = source.load_frozen(runtime, args.fp8, args.load_in_4bit)
        if source.adapter:
            writes = [(weight, weight._version) for weight in stock.parameters()]
            adapted = load_adapter(stock, source)
            adds_layers = getattr(adapted.active_peft_config, "layer_replication", None)
            switch = None if adds_layers or any(weight._version != count for weight, count in writes) else adapted
            del writes  # which would keep the host's copies through the move
        longest = max(len(each.ids) + each.most for each in self.requests)
        size = min(-(-longest // PROMPT_PIECE) * PROMPT_PIECE, source.positions)
        packed = build_packed(stock, size, args, runtime, decodes=True)
        if packed is None:
            if self.lanes > 1:
                notice("The stock model answers one prompt at a time.")
            place_module(stock, stock, (), runtime)
            return _Loaded(partial(StockDecoder, stock, runtime), switch)
        module = CachedDecoder(packed, self.lanes)
        place_module(module, stock, repeated_blocks(stock), runtime)
        return _Loaded(partial(StaticDecoder, module, runtime), switch)

    def compare(self, tuned: Source, base: Source) -> Iterator[list[_Answer]]:
        """The tuned model's answer to each prompt, and the base model's. One model is in memory at a time."""
        loaded = self.load(tuned)
        answers = list(self.answer(loaded.decoder(), "Tuned model", is_printed=False))
        if not (switch := loaded.switch):
            if tuned.adapter:
                notice("The adapter changes its base model's own weights or layers, so that is loaded again.")
            del loaded
            gc.collect()
            loaded = self.load(base)
        with switch.disable_adapter() if switch else nullcontext():
            yield from map(list, zip(answers, self.answer(loaded.decoder(), "Base model"), strict=True))

    def answer(self, decoder: Decoder, label: str = "Answering", is_printed: bool = True) -> Iterator[_Answer]:
        """In the prompts' order, each as soon as those before it are whole."""
        hidden = self.streams or (is_printed and sys.stdout.isatty())  # a bar would run through the answers
        return track(self._answer(decoder), label, len(self.requests), hidden=hidden)

    def _answer(self, decoder: Decoder) -> Iterator[_Answer]:
        choose = partial(_choose, args=self.args, generator=torch.Generator().manual_seed(self.args.seed))
        begun: dict[int, Any] = {}  # of `_Streamer`, whose base has no types
        whole, turn = dict[int, _Answer](), 0
        for index, token, finished in decode(decoder, self.requests, choose):
            if index not in begun:
                begun[index] = _Streamer(self.tokenizer, self.requests[index].ids, prints=self.streams)
            if token is not None:
                begun[index].put(torch.tensor([token]))
                continue
            begun[index].end()
            whole[index] = _Answer(begun.pop(index).text, finished)
            while turn in whole:
                yield whole.pop(turn)
                turn += 1


def _choose(logits: Tensor, args: GenerateArguments, generator: torch.Generator) -> int:
    if args.temperature == 0:
        return int(logits.argmax())
    scores: Any = (logits[None] - logits.max()).double() / args.temperature
    kept = TopPLogitsWarper(args.top_p)(None, scores)
    return int(torch.multinomial(kept.softmax(dim=-1), 1, generator=generator))


def _print_json(cells: Cells, answer: _Answer, base: _Answer | None = None) -> None:
    line = {"prompt": cells["prompt"], **answer._asdict()}
    line |= {"base_text": base.text, "base_finished": base.finished} if base else {}
    show(json.dumps(line | {name: cells[name] for name in ("input", "reference") if cells.get(name)}))


def _labelled(cells: Cells, answers: Sequence[_Answer]) -> str:
    texts = {"Prompt": cells["prompt"]} | ({"Input": cells["input"]} if cells.get("input") else {})
    texts |= {"Base": answers[1].text, "Tuned": answers[0].text} if answers[1:] else {"Answer": answers[0].text}
    texts |= {"Reference": cells["reference"]} if "reference" in cells else {}
    # Later lines are indented, so that no text passes for a label.
    return "".join(f"{label}: " + "\n  ".join(text.strip().splitlines()) + "\n" for label, text in texts.items())


def _announce_cuts(prompt: _Prompt, answers: Sequence[_Answer], args: GenerateArguments, is_bare: bool) -> None:
    most = prompt.request.most
    limit = "--max_new_tokens" if most == args.max_new_tokens else "the model's last position"
    for whose, answer in zip(("answer", "base model's answer"), answers, strict=False):
        if not answer.finished:
            notice(f"{'' if is_bare else f'{prompt.name}: '}The {whose} was cut off after {most} tokens, at {limit}.")


class _Streamer(TextStreamer):
    """Collects the answer, and prints it word by word."""

    def __init__(self, tokenizer: Any, prompt: list[int], prints: bool) -> None:
        super().__init__(tokenizer, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.text = ""
        self._prints = prints
        # Decoded after the prompt, as an answer decoded alone may lose its leading space.
        self.token_cache = list(prompt)
        self.print_len = len(tokenizer.decode(self.token_cache, **self.decode_kwargs))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        if self._prints:
            show(text, "\n" * stream_end)

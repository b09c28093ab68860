"""The `generate` command."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer, TopPLogitsWarper

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.placement import place_module
from gaudi_llm.arguments import FormName, GenerateArguments
from gaudi_llm.data.encoding import Encoder
from gaudi_llm.data.forms import read_form
from gaudi_llm.data.messages import RowError
from gaudi_llm.models.adapters import load_adapter
from gaudi_llm.models.anatomy import repeated_blocks
from gaudi_llm.models.decoding import PROMPT_PIECE, CachedDecoder, Step, static_step, stock_step
from gaudi_llm.models.loading import Source
from gaudi_llm.models.selfcheck import build_packed


def generate(args: GenerateArguments, runtime: Runtime) -> None:
    source = Source.open(args)
    encoder = Encoder(source.tokenizer, source.generation_config())
    form = _choose_form(args, source)
    prompts = _encode_prompts(args, form, encoder, source)
    step = _load_step(args, runtime, source, min(max(map(len, prompts)) + args.max_new_tokens, source.positions))
    generator = torch.Generator().manual_seed(args.seed)
    for prompt, ids in zip(args.prompts, prompts, strict=True):
        most = min(args.max_new_tokens, source.positions - len(ids))
        streamer: Any = _Streamer(source.tokenizer, ids, prints=not args.json)
        count = 0
        for token in _answer(step, ids, most, lambda logits: _choose(logits, args, generator)):
            if token in encoder.stops(form):
                break
            streamer.put(torch.tensor([token]))
            count += 1
        streamer.end()
        if args.json:
            print(json.dumps({"prompt": prompt, "text": streamer.text, "finished": count < most}), flush=True)
        elif count == most:
            limit = "--max_new_tokens" if most == args.max_new_tokens else "the model's last position"
            notice(f"The answer was cut off after {most} tokens, at {limit}.")


def _choose_form(args: GenerateArguments, source: Source) -> FormName:
    if form := args.prompt_form or read_form(Path(args.model_name_or_path)):
        return form
    guess: FormName = "alpaca" if source.adapter else "messages" if source.tokenizer.chat_template else "text"
    notice(f"{args.model_name_or_path} does not say what it was trained on, so --prompt_form {guess} is assumed.")
    return guess


def _encode_prompts(args: GenerateArguments, form: FormName, encoder: Encoder, source: Source) -> list[list[int]]:
    if args.input and form in ("text", "completion"):
        raise UserError(f"The {form} form has no place for --input. Put it in the prompt.")
    try:
        "".join([*args.prompts, args.input]).encode()
        prompts = [encoder.encode_prompt({"form": form, "prompt": each, "input": args.input}) for each in args.prompts]
    except (RowError, UnicodeEncodeError) as error:
        raise UserError(f"Cannot use the prompt: {error}. Check it and --input.") from error
    for number, ids in enumerate(prompts, 1):
        if not 0 < len(ids) < source.positions:
            raise UserError(f"Prompt {number} has {len(ids)} tokens. This model takes 1 to {source.positions - 1}.")
        source.check_ids(max(ids))
    return prompts


def _load_step(args: GenerateArguments, runtime: Runtime, source: Source, positions: int) -> Step:
    stock = source.load_frozen(runtime, args.fp8, args.load_in_4bit)
    if source.adapter:
        load_adapter(stock, source)
    size = min(-(-positions // PROMPT_PIECE) * PROMPT_PIECE, source.positions)
    packed = build_packed(stock, size, args, runtime, decodes=True)
    if packed is None:
        place_module(stock, stock, (), runtime)
        return stock_step(stock, runtime)
    module = CachedDecoder(packed)
    place_module(module, stock, repeated_blocks(stock), runtime)
    return static_step(module, runtime)


def _answer(step: Step, prompt: list[int], most: int, choose: Callable[[Tensor], int]) -> Iterator[int]:
    tokens, position = prompt, 0
    for _ in range(most):
        token = choose(step(tokens, position))
        yield token
        tokens, position = [token], position + len(tokens)


def _choose(logits: Tensor, args: GenerateArguments, generator: torch.Generator) -> int:
    if args.temperature == 0:
        return int(logits.argmax())
    scores: Any = (logits[None] - logits.max()).double() / args.temperature
    kept = TopPLogitsWarper(args.top_p)(None, scores)
    return int(torch.multinomial(kept.softmax(dim=-1), 1, generator=generator))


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
            super().on_finalized_text(text, stream_end)

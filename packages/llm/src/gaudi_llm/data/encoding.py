"""From a row's cells to its tokens, and which of them are scored."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.errors import UserError
from gaudi_llm.data.forms import CHAT_FORMS, Cells, prompt_messages, prompt_text
from gaudi_llm.data.long_texts import Tokens, cut_after, cut_before, is_long, tokenise
from gaudi_llm.data.messages import Message, RowError
from gaudi_llm.data.templates import Span, Template

_LEAD = "\n"  # takes SentencePiece's added space, and joins no other character in its vocabularies


class Example(NamedTuple):
    ids: NDArray[np.int32]
    scored: NDArray[np.bool_]
    """Whether predicting each token counts. The first has nothing to be predicted from."""

    def cut(self, start: int, end: int) -> "Example":
        scored = self.scored[start:end].copy()
        scored[:1] = False
        return Example(self.ids[start:end], scored)


class Piece(NamedTuple):
    """Text that is tokenised in one go."""

    text: str
    answers: Sequence[Span] = ()
    continues: bool = False
    """Whether it follows another piece, and so must not get the space that SentencePiece puts before a text."""
    unweighted: Sequence[Span] = ()
    """Answers that are not scored, also where prompts are."""

    def without(self, gap: Span, end: int) -> "Piece":
        """Less the characters in `gap`, and those from `end` on."""

        def moved(spans: Sequence[Span]) -> list[Span]:
            places = np.minimum(np.array(spans, int).reshape(-1, 2), end)
            places -= np.clip(places - gap[0], 0, gap[1] - gap[0])
            return [(first, last) for first, last in places.tolist() if first < last]

        text = self.text[: gap[0]] + self.text[gap[1] : end]
        return Piece(text, moved(self.answers), self.continues, moved(self.unweighted))


class Rendered(NamedTuple):
    """A row as pieces of text, before tokenising."""

    pieces: list[Piece]
    takes_bos: bool
    """A chat template writes its own."""
    takes_eos: bool
    losses: Sequence[str] = ()
    """What the chat template has left out."""
    tokens: Example | None = None
    """Of a row that came tokenised."""


class Encoder:
    """Turns rows into token ids, and marks those that are scored."""

    def __init__(
        self, tokenizer: Any, generation_config: Any, train_on_inputs: bool = True, now: datetime | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self._train_on_inputs = train_on_inputs
        declared = getattr(generation_config, "eos_token_id", None)
        stops = [declared] if isinstance(declared, int) else list(declared or ())
        # Where a model has several, its tokenizer's is the one that ends a turn.
        self.eos: int = tokenizer.eos_token_id if tokenizer.eos_token_id in stops or not stops else stops[0]
        if self.eos is None:
            raise UserError("Neither the model nor its tokenizer has an EOS token. Give another --tokenizer_name.")
        self.stop_ids = {self.eos, tokenizer.eos_token_id, *stops} - {None}
        self._stop_texts = tuple(filter(None, tokenizer.convert_ids_to_tokens(sorted(self.stop_ids))))
        self.template = Template(tokenizer, self.stop_ids, now or datetime.now())
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos = [tokenizer.bos_token_id] if adds_bos else []
        adds_space = self._decode(np.array(self._ids("a") + self._ids("b"))).strip() != "ab"
        self._lead = self._ids(_LEAD) if adds_space else []

    def stops(self, form: str | None) -> set[int]:
        """The ids at which an answer in this form is over."""
        return self.template.turn_ends if form in CHAT_FORMS else self.stop_ids

    def declared_stops(self, form: str | None) -> int | list[int]:
        """For a saved model's generation config. Stock `generate` stops only at these."""
        stops = sorted(self.stops(form))
        return stops if len(stops) > 1 else stops[0]

    def render(self, cells: Cells) -> Rendered:
        """Raises `RowError`."""
        form = cells["form"]
        if "ids" in cells:
            return Rendered([], False, False, tokens=Example(cells["ids"], cells["scored"]))
        if form == "text":
            return Rendered([Piece(cells["text"], [(0, len(cells["text"]))])], True, not cells.get("runs_on"))
        if form in CHAT_FORMS:
            turns = cells.get("messages") or [
                *prompt_messages(cells),
                {"role": "assistant", "content": cells["answer"]},
            ]
            return self._render_chat(_whole_chat(cells, turns), cells.get("tools") or None)
        prompt, answer = prompt_text(cells), cells["answer"]
        if form == "completion":
            return Rendered([Piece(prompt), Piece(answer, [(0, len(answer))], bool(prompt))], True, True)
        return Rendered([Piece(prompt + answer, [(len(prompt), len(prompt + answer))])], True, True)

    def _render_chat(self, messages: list[Message], tools: Any) -> Rendered:
        text = self.template.apply(messages, tools)
        losses = list(self.template.losses(messages, tools))
        if text.rstrip().endswith(self._stop_texts):  # nothing is ever generated after it
            text = text.rstrip()
        for number, message in enumerate(messages, 1):
            if message["role"] != "assistant" and message.get("weight", self._train_on_inputs) != self._train_on_inputs:
                raise RowError(
                    f"its message {number} is no answer, so --train_on_inputs decides on it and not its weight"
                )

        def counts(message: Message) -> bool:
            return bool(message.get("weight", self._train_on_inputs or not message.get("is_prompt")))

        selects = not self._train_on_inputs or not all(map(counts, messages))
        spans = list(self.template.answer_spans(text, messages, tools)) if selects else []
        answers, unweighted = ([span for each, span in spans if counts(each) == wanted] for wanted in (True, False))
        takes_eos = messages[-1]["role"] == "assistant" and counts(messages[-1])
        return Rendered([Piece(text, answers, unweighted=unweighted)], False, takes_eos, losses)

    def abridge(self, sides: Sequence[Rendered], window: int, prompt: int | None = None) -> list[Rendered]:
        """A row, or a pair's two, without the text that cutting to `window` tokens is sure to drop.

        The start stays, and so does the first scored text with `prompt` tokens before it. Wherever text goes, more
        tokens stay than the cut takes, so it has the same outcome as for the whole.
        """
        columns = zip(*(side.pieces for side in sides), strict=True)
        abridged = [self._abridge(pieces, window, prompt or 0) for pieces in columns]
        return [side._replace(pieces=[each[at] for each in abridged]) for at, side in enumerate(sides)]

    def _abridge(self, pieces: Sequence[Piece], window: int, prompt: int) -> Sequence[Piece]:
        if not any(is_long(piece.text, window) for piece in pieces):
            return pieces
        text, starts = pieces[0].text, [self._first_scored(piece) for piece in pieces]
        gap = 0, 0
        # A pair is cut at one place, so both sides must lose the same.
        if resumes := cut_before(self.tokenizer, text, min(starts), prompt):
            stops = cut_after(self.tokenizer, text, 0, window)
            if stops < resumes and all(piece.text.startswith(text[:resumes]) for piece in pieces):
                gap = stops, resumes
        return [
            piece.without(gap, cut_after(self.tokenizer, piece.text, start, window))
            for piece, start in zip(pieces, starts, strict=True)
        ]

    def _first_scored(self, piece: Piece) -> int:
        if self._train_on_inputs:
            return max((last for first, last in piece.unweighted if first == 0), default=0)
        return min((first for first, last in piece.answers if first < last), default=len(piece.text))

    def encode(self, rows: Sequence[Rendered]) -> list[Example]:
        pieces = [piece for row in rows for piece in row.pieces]
        selects = not self._train_on_inputs or any(piece.unweighted for piece in pieces)
        tokens = tokenise(self.tokenizer, [piece.text for piece in pieces], with_ends=selects)
        examples = []
        for row in rows:
            parts = [self._scored(piece, next(tokens), selects) for piece in row.pieces]
            examples.append(row.tokens or self._framed(row, *map(np.concatenate, zip(*parts, strict=True))))
        return examples

    def _scored(self, piece: Piece, tokens: Tokens, selects: bool) -> Example:
        ids, ends = tokens
        if selects and ends is None:
            cause = "A message's weight" if self._train_on_inputs else "Scoring only the answers"
            other = "" if self._train_on_inputs else ", or --train_on_inputs True"
            raise UserError(f"{cause} needs a tokenizer with a tokenizer.json. Give --tokenizer_name{other}.")
        if piece.continues and self._lead:
            (led, _), ends, size = next(tokenise(self.tokenizer, [_LEAD + piece.text])), None, len(self._lead)
            ids = led[size:] if len(led) > size and led[:size].tolist() == self._lead else ids
        if ends is None:
            return Example(ids, np.ones(len(ids), bool))
        return Example(ids, ~_within(ends, piece.unweighted) if self._train_on_inputs else _within(ends, piece.answers))

    def _framed(self, row: Rendered, ids: NDArray[np.int32], scored: NDArray[np.bool_]) -> Example:
        bos = self._missing_bos(ids[:1].tolist()) if row.takes_bos else []
        ends_itself = len(ids) > 0 and scored[-1] and int(ids[-1]) in self.stop_ids
        eos = [self.eos] if row.takes_eos and not ends_itself else []
        flags = np.full(len(bos), self._train_on_inputs, bool), scored, np.ones(len(eos), bool)
        return Example(np.concatenate([np.array(bos, np.int32), ids, np.array(eos, np.int32)]), np.concatenate(flags))

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[:1] == self._bos else self._bos

    def encode_prompt(self, cells: Cells) -> list[int]:
        """The tokens that an answer follows in training."""
        if cells["form"] in CHAT_FORMS:
            chat = _whole_chat(cells, cells.get("messages") or prompt_messages(cells))
            return self._ids(self.template.apply(chat, cells.get("tools") or None, opens_answer=True))
        ids = self._ids(prompt_text(cells))
        return self._missing_bos(ids) + ids

    def show(self, example: Example) -> str:
        """The example as the model sees it, with what is scored between « and »."""
        text, end = "", 0
        for is_scored, run in groupby(example.scored):
            # Decoded from the start, as a piece decoded alone may lose its leading space.
            start, end = len(self._decode(example.ids[:end])), end + len(list(run))
            part = self._decode(example.ids[:end])[start:]
            text += f"«{part}»" if is_scored else part
        return "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in text)

    def _decode(self, ids: NDArray[np.int32]) -> str:
        return str(self.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))


def _whole_chat(cells: Cells, turns: list[Message]) -> list[Message]:
    """With the row's system message and its history."""
    system = [{"role": "system", "content": cells["system"]}] if cells.get("system") else []
    if turns[0]["role"] == "system":
        if system and turns[0]["content"] != cells["system"]:
            raise RowError("it has two system messages, one in its column and one among its messages")
        system, turns = turns[:1], turns[1:]
    return [*system, *(cells.get("history") or ()), *turns]


def _within(ends: NDArray[np.int64], spans: Sequence[Span]) -> NDArray[np.bool_]:
    """A token that holds both the prompt's end and the answer's start belongs to the answer."""
    inside = np.zeros(len(ends), bool)
    for first, last in spans:
        inside |= (first < ends) & (ends <= last)
    return inside

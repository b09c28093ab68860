"""From a row's cells to its tokens, and which of them are scored."""

from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gaudi_core.common.errors import UserError
from gaudi_llm.data.forms import Cells, prompt_messages, prompt_text
from gaudi_llm.data.messages import Message, RowError
from gaudi_llm.data.templates import Span, Template

_CHAT_FORMS = ("chat", "messages")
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
        return self.template.turn_ends if form in _CHAT_FORMS else self.stop_ids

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
        if form in _CHAT_FORMS:
            turns = cells.get("messages") or [
                *prompt_messages(cells),
                {"role": "assistant", "content": cells["answer"]},
            ]
            system = [{"role": "system", "content": cells["system"]}] if cells.get("system") else []
            if turns[0]["role"] == "system":
                if system and turns[0]["content"] != cells["system"]:
                    raise RowError("it has two system messages, one in its column and one among its messages")
                system, turns = turns[:1], turns[1:]
            return self._render_chat([*system, *(cells.get("history") or ()), *turns], cells.get("tools") or None)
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

    def encode(self, rows: Sequence[Rendered]) -> list[Example]:
        if not (texts := [piece.text for row in rows for piece in row.pieces]):
            return [row.tokens for row in rows if row.tokens]
        selects = not self._train_on_inputs or any(piece.unweighted for row in rows for piece in row.pieces)
        found = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=selects, verbose=False)
        if selects and "offset_mapping" not in found:
            cause = "A message's weight" if self._train_on_inputs else "--train_on_inputs False"
            raise UserError(f"{cause} needs a tokenizer with a tokenizer.json. Give --tokenizer_name.")
        tokens = zip(found["input_ids"], found.get("offset_mapping") or [None] * len(texts), strict=True)
        examples = []
        for row in rows:
            ids, scored = [], []
            for piece, (piece_ids, offsets) in zip(row.pieces, tokens, strict=False):
                if piece.continues and self._lead:
                    piece_ids, offsets = self._continuation(piece.text) or piece_ids, None
                ids += piece_ids
                if offsets is None:
                    scored += [True] * len(piece_ids)
                elif self._train_on_inputs:
                    scored += [not each for each in _in_answers(offsets, piece.unweighted)]
                else:
                    scored += _in_answers(offsets, piece.answers)
            bos = self._missing_bos(ids) if row.takes_bos else []
            ends_itself = bool(ids) and scored[-1] and ids[-1] in self.stop_ids
            eos = [self.eos] if row.takes_eos and not ends_itself else []
            scored = [self._train_on_inputs] * len(bos) + scored + [True] * len(eos)
            examples.append(row.tokens or Example(np.array(bos + ids + eos, np.int32), np.array(scored, bool)))
        return examples

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _continuation(self, text: str) -> list[int] | None:
        ids = self._ids(_LEAD + text)
        return ids[len(self._lead) :] if ids[: len(self._lead)] == self._lead else None

    def _missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[:1] == self._bos else self._bos

    def encode_prompt(self, cells: Cells) -> list[int]:
        """The tokens that an answer follows in training."""
        is_chat = cells["form"] in _CHAT_FORMS
        text = self.template.apply(prompt_messages(cells), opens_answer=True) if is_chat else prompt_text(cells)
        ids = self._ids(text)
        return ids if is_chat else self._missing_bos(ids) + ids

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


def _in_answers(offsets: Sequence[tuple[int, int]], answers: Sequence[Span]) -> list[bool]:
    """A token that holds both the prompt's end and the answer's start belongs to the answer."""
    return [any(first < end <= last for first, last in answers) for _, end in offsets]

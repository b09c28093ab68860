"""Whisper's prompt, and the way between transcripts and its tokens."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, listing, suggestion
from gaudi_core.common.files import write_json

OPEN = -1
"""In place of a token that the model chooses."""
_LEAST_MULTILINGUAL_VOCABULARY = 51_865  # the English-only models have one token fewer
_GREEDY = {"num_beams": 1, "do_sample": False, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


def is_multilingual(generation: Any) -> bool:
    return bool(generation.is_multilingual)


def complete(generation: Any, config: Any, tokenizer: Any) -> None:
    """Give an old or missing generation config the tokens of the prompt, and make it one that can be saved."""
    own, known = vars(generation), tokenizer.get_added_vocab()
    defaults = {
        "is_multilingual": bool(own.get("lang_to_id")) or config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY,
        "no_timestamps_token_id": known.get("<|notimestamps|>"),
        "forced_decoder_ids": getattr(config, "forced_decoder_ids", None),
    }
    if own.get("is_multilingual", defaults["is_multilingual"]):
        defaults["lang_to_id"] = {token: known[token] for code in LANGUAGES if (token := f"<|{code}|>") in known}
        defaults["task_to_id"] = {task: known.get(f"<|{task}|>") for task in ("transcribe", "translate")}
    own.update({name: value for name, value in defaults.items() if own.get(name) is None})
    own.update(return_timestamps=False, _from_model_config=False)  # with which transformers would drop our keys
    config.forced_decoder_ids = None
    try:
        generation.validate(strict=True)
    except ValueError as error:
        idle = re.findall(r"^- `(\w+)`", str(error), re.MULTILINE)
        notice(f"The generation config's {listing(idle)} would have no effect and could not be saved, and is dropped.")
        own.update(dict.fromkeys(idle))
    if unread := [name for name, plain in _GREEDY.items() if own.get(name) not in (None, plain)]:
        notice(f"Decoding here is greedy, so the generation config's {listing(unread)} has no effect on it.")


def set_language(generation: Any, language: str | None, task: str | None) -> None:
    """Write the flags into a generation config, over its own values. Stock `generate` then needs no argument."""
    if not is_multilingual(generation):
        if task == "translate" or _code(language or "en") != "en":
            raise UserError(
                "This checkpoint only transcribes English. Remove --language and --task, or take a multilingual one."
            )
        return
    # Older checkpoints hold both as forced tokens.
    forced = {token for _, token in getattr(generation, "forced_decoder_ids", None) or ()}
    for name, given, ids in (("language", language, generation.lang_to_id), ("task", task, generation.task_to_id)):
        own = getattr(generation, name, None) or next((key for key in ids if ids[key] in forced), None)
        setattr(generation, name, given or own)
    generation.task, generation.forced_decoder_ids = generation.task or "transcribe", None
    if (name := generation.language) is not None:
        generation.language = _code(name)
        if f"<|{generation.language}|>" not in generation.lang_to_id:
            known = [each for each, code in TO_LANGUAGE_CODE.items() if f"<|{code}|>" in generation.lang_to_id]
            raise UserError(
                f"--language {name} is not a language of this model.{suggestion(name.lower(), known)} "
                f"Give a name or its two-letter code: {listing(known, 8)}."
            )


def _code(language: str) -> str:
    return str(TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>")))


@dataclass(frozen=True)
class Prompt:
    """How a transcript begins and ends, and which tokens decoding may choose."""

    ids: list[int]
    end: int
    most_tokens: int
    """Of a decoded row, with the prompt."""
    languages: list[int]
    never: list[int]
    never_first: list[int]

    @classmethod
    def of(cls, generation: Any, config: Any, most_new: int | None = None) -> "Prompt":
        """After `set_language`."""
        ids, languages = [config.decoder_start_token_id], {}
        if is_multilingual(generation):
            languages = generation.lang_to_id
            ids += [languages.get(f"<|{generation.language}|>", OPEN), generation.task_to_id[generation.task]]
        if (no_timestamps := getattr(generation, "no_timestamps_token_id", None)) is not None:
            ids.append(no_timestamps)
        limit = config.max_target_positions
        most = min(len(ids) + (most_new or generation.max_length or limit), limit)
        never, never_first = generation.suppress_tokens or [], generation.begin_suppress_tokens or []
        return cls(ids, config.eos_token_id, most, list(languages.values()), never, never_first)


class Speller:
    """A tokenizer with the run's prompt."""

    def __init__(self, tokenizer: Any, prompt: Prompt, generation: Any, lowers: bool = False) -> None:
        """With `lowers`, the transcripts are in lower case, and so what is compared with them must be."""
        self.tokenizer, self.prompt, self._generation, self.lowers = tokenizer, prompt, generation, lowers
        self._spellings = getattr(tokenizer, "english_spelling_normalizer", None) or {}
        in_english = not is_multilingual(generation) or generation.task == "translate" or generation.language == "en"
        normalizer = EnglishTextNormalizer(self._spellings) if in_english else BasicTextNormalizer()
        self._normalizer: Callable[[str], str] = normalizer

    def encode(self, text: str) -> list[int]:
        """With the prompt and the end. What looks like a special token stays text."""
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        return [*self.prompt.ids, *ids, self.prompt.end]

    def decode(self, row: Sequence[int]) -> str:
        ids = [each for each in row[len(self.prompt.ids) :] if each != OPEN]
        text = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return " ".join((text.lower() if self.lowers else text).split())

    def is_cut_off(self, row: Sequence[int]) -> bool:
        return self.prompt.end not in row

    def normalize(self, text: str) -> str:
        return " ".join(self._normalizer(text).split())

    def save(self, folder: Path) -> None:
        if is_multilingual(self._generation):
            self.tokenizer.set_prefix_tokens(self._generation.language, self._generation.task, False)
        self.tokenizer.save_pretrained(folder)
        if self._spellings:  # transformers reads this file, and no longer writes it
            write_json(folder / "normalizer.json", self._spellings)

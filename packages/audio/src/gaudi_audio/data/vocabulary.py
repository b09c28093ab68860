"""Which characters a CTC model writes, and how a transcript is spelt in them."""

import json
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, Wav2Vec2CTCTokenizer
from transformers.utils.hub import cached_file

from gaudi_audio.arguments import AsrArguments
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import read_json_object, write_json
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.pretrained import hub_options, load_pretrained

# Buckwalter's transliteration of Arabic, in the order of its published ids. The bar is a letter, so "/" parts words.
_BUCKWALTER = "'|>&<}AbptvjHxd*rzs$SDTZEg_fqklmnhwYyFNKaui~o`{PJVG^"


class Vocabulary:
    def __init__(self, tokenizer: Any, matches_case: bool = True) -> None:
        self.tokenizer = tokenizer
        ids = tokenizer.get_vocab()
        reserved = (tokenizer.word_delimiter_token, tokenizer.pad_token, tokenizer.unk_token)
        self._ids: dict[str, int] = {token: ids[token] for token in ids if len(token) == 1 and token not in reserved}
        if tokenizer.word_delimiter_token in ids:
            self._ids[" "] = ids[tokenizer.word_delimiter_token]
        self.has_lower = any(map(str.islower, self._ids))
        self._lowers = matches_case and not any(map(str.isupper, self._ids))
        self._matches_case = matches_case
        self._spelling = cache(self._find_spelling)

    def encode(self, text: str, lacking: Counter[str]) -> list[int]:
        """The ids of `text`. Characters that cannot be spelt are left out, and counted in `lacking`."""
        text = (
            unicodedata.normalize("NFC", text.lower()) if self._lowers else text
        )  # as a whole, for Greek's final sigma
        lacking.update(character for character in text if not self._spelling(character))
        words = "".join(map(self._spelling, text)).split()
        return [self._ids[character] for character in " ".join(words)]

    def _find_spelling(self, character: str) -> str:
        """The character as the vocabulary has it: perhaps in the other case, or as a letter and its accent."""
        cases = (character, character.upper(), character.lower()) if self._matches_case else (character,)
        forms = (unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD"))
        return next((form for form in forms if all(part in self._ids for part in form)), "")

    def decode(self, ids: Sequence[int], merge_repeats: bool = True) -> str:
        """With `merge_repeats`, `ids` has one entry for each frame."""
        return " ".join(self.tokenizer.decode(list(ids), group_tokens=merge_repeats).split()) if len(ids) else ""


def apply_orthography(text: str, args: AsrArguments) -> str:
    """A transcript after `--orthography` and `--chars_to_ignore`."""
    if args.orthography in ("timit", "buckwalter"):
        text = text.replace("-", " ")
    if args.orthography == "buckwalter":
        text = " ".join(word for word in text.replace("^", "v").split() if word != "sil")
    ignored = unicodedata.normalize("NFC", "".join(args.chars_to_ignore or ())).replace(" ", "")
    return " ".join(text.translate(dict.fromkeys(map(ord, ignored))).split())


def load_tokenizer(name: str, args: ModelArguments, required: bool = True) -> Any:
    """None if `name` has no vocabulary and none is required."""
    if (
        not required
        and cached_file(name, "vocab.json", _raise_exceptions_for_missing_entries=False, **hub_options(name, args))
        is None
    ):
        return None
    tokenizer = load_pretrained(AutoTokenizer, "vocabulary", name, args)
    if not isinstance(tokenizer, Wav2Vec2CTCTokenizer):
        raise UserError(
            f"{name} has a {type(tokenizer).__name__}, and only vocabularies of characters are supported. "
            "Add --new_vocabulary to build one from the training text."
        )
    # transformers 5 reads a saved delimiter into the map, and then works with "|" all the same.
    tokenizer._word_delimiter_token = tokenizer.special_tokens_map.get("word_delimiter_token", "|")
    return tokenizer


def keep_delimiter(folder: Path) -> None:
    """Make stock transformers load a saved delimiter other than "|". It does so only for one in its long form."""
    config = read_json_object(folder / "tokenizer_config.json")
    if isinstance(delimiter := config.get("word_delimiter_token"), str) and delimiter != "|":
        config["word_delimiter_token"] = {"__type": "AddedToken", "content": delimiter, "normalized": False}
        write_json(folder / "tokenizer_config.json", config)


def has_ctc_head(config: Any) -> bool:
    return any(name.endswith("ForCTC") for name in config.architectures or ())


def choose_vocabulary(args: AsrArguments, config: Any, training_texts: Iterable[str]) -> tuple[Vocabulary, bool]:
    """The run's vocabulary, and whether the checkpoint's head, if it has one, was trained for another."""
    # A checkpoint that was only pre-trained may ship a vocabulary too, but has learnt nothing of it.
    uses_own = (has_ctc_head(config) or args.orthography is not None) and not args.new_vocabulary
    own = load_tokenizer(args.model_name_or_path, args, required=False) if uses_own else None
    if args.tokenizer_name_or_path:
        tokenizer = load_tokenizer(args.tokenizer_name_or_path, args)
    elif args.orthography == "buckwalter":
        tokenizer = _new_tokenizer(["<pad>", "<s>", "</s>", "<unk>", "/", *_BUCKWALTER], word_delimiter_token="/")
    else:
        tokenizer = own or _build_tokenizer(training_texts, args)
    vocabulary = Vocabulary(tokenizer, matches_case=args.orthography != "buckwalter")
    if args.orthography == "timit" and not vocabulary.has_lower:
        tokenizer.do_lower_case = tokenizer.init_kwargs["do_lower_case"] = True  # it then writes in lower case
    # Without a vocabulary of its own, a head may well belong to the one that the user names.
    is_other = own.get_vocab() != tokenizer.get_vocab() if own else not args.tokenizer_name_or_path
    return vocabulary, is_other


def _build_tokenizer(texts: Iterable[str], args: AsrArguments) -> Any:
    if not args.do_train:
        raise UserError(
            f"{args.model_name_or_path} has no vocabulary that it was trained for. "
            "Add --do_train to build one, or give --tokenizer_name_or_path."
        )
    reserved = {args.word_delimiter_token, args.unk_token, args.pad_token}
    characters = {character for text in texts for character in unicodedata.normalize("NFC", text.lower())}
    tokens = [args.word_delimiter_token if each == " " else each for each in sorted(characters - reserved | {" "})]
    if len(tokens) == 1:
        raise UserError("The training transcripts are all empty. Check --text_column_name and --chars_to_ignore.")
    notice(f"Built a vocabulary of {len(tokens) - 1} characters from the training text, in lower case.")
    names = {
        "unk_token": args.unk_token,
        "pad_token": args.pad_token,
        "word_delimiter_token": args.word_delimiter_token,
    }
    return _new_tokenizer([*tokens, args.unk_token, args.pad_token], **names)


def _new_tokenizer(tokens: list[str], **special_tokens: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}), encoding="utf-8")
        return Wav2Vec2CTCTokenizer(str(path), **special_tokens)

"""Which characters, or groups of them, a CTC model writes, and how a transcript is spelt in them."""

import difflib
import json
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, Wav2Vec2CTCTokenizer
from transformers.utils.hub import cached_file

from gaudi_audio.arguments import AsrArguments
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line, listing
from gaudi_core.common.files import read_json_object, write_json
from gaudi_core.config.arguments import ModelArguments
from gaudi_core.storage.pretrained import hub_options, load_pretrained

# Buckwalter's transliteration of Arabic, in the order of its published ids. The bar is a letter, so "/" parts words.
_BUCKWALTER = "'|>&<}AbptvjHxd*rzs$SDTZEg_fqklmnhwYyFNKaui~o`{PJVG^"
_SPECIAL_NAMES = ("pad_token", "bos_token", "eos_token", "unk_token", "word_delimiter_token")  # in MMS's order


class Vocabulary:
    def __init__(self, tokenizer: Any, matches_case: bool = True) -> None:
        self.tokenizer = tokenizer
        ids = tokenizer.get_vocab()
        reserved = {tokenizer.word_delimiter_token, *tokenizer.all_special_tokens}
        self._ids: dict[str, int] = {token: ids[token] for token in ids if token and token not in reserved}
        if tokenizer.word_delimiter_token in ids:
            self._ids[" "] = ids[tokenizer.word_delimiter_token]
        # An entry of several letters may be a tag such as [noise], whose case says nothing of the others'.
        letters = [token for token in self._ids if len(token) == 1] or list(self._ids)
        self.has_lower = any(map(str.islower, letters))
        self._lowers = matches_case and not any(map(str.isupper, letters))
        self._matches_case = matches_case
        self._spelling = cache(self._find_spelling)
        longer = sorted((token for token in self._ids if len(token) > 1), key=len, reverse=True)
        self._longer = re.compile(f"({'|'.join(map(re.escape, longer))})") if longer else None
        self._parts = {character for token in longer for character in token}
        self.joins_words = False
        """Whether an entry of several letters has taken the place of a space beside it, in any text so far."""

    def encode(self, text: str, lacking: Counter[str]) -> list[int]:
        """The stock tokenizer's ids for `text`. What cannot be spelt is left out, and counted in `lacking`."""
        tokens: list[str] = []
        for index, piece in enumerate(self._split(text)):
            tokens += [piece] if index % 2 else self._spell(piece, lacking)
        return [self._ids[token] for token in self._with_single_spaces(tokens)]

    def _spell(self, text: str, lacking: Counter[str]) -> list[str]:
        """In entries: first of several letters, the longest from the left, and then of one."""
        if self._lowers:  # as a whole, for Greek's final sigma
            text = unicodedata.normalize("NFC", text.lower())
        tokens = []
        for index, piece in enumerate(self._split("".join(self._spelling(each) or each for each in text))):
            for token in [piece] if index % 2 else piece:
                if token in self._ids:
                    tokens.append(token)
                else:
                    lacking[token] += 1
        return tokens

    def _split(self, text: str) -> list[str]:
        """The entries of several letters come at the odd places."""
        return self._longer.split(text) if self._longer else [text]

    def _with_single_spaces(self, tokens: list[str]) -> list[str]:
        """None at the ends. The stock tokenizer also has none beside an entry of several letters."""
        words = [list(word) for is_space, word in groupby(tokens, " ".__eq__) if not is_space]
        joined = words[0] if words else []
        for word in words[1:]:
            joins = len(joined[-1]) > 1 or len(word[0]) > 1
            self.joins_words |= joins
            joined += word if joins else [" ", *word]
        return joined

    def _find_spelling(self, character: str) -> str:
        """The character as the vocabulary has it: perhaps in the other case, or as a letter and its accent."""
        cases = (character, character.upper(), character.lower()) if self._matches_case else (character,)
        forms = [unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD")]
        alphabets = self._ids.keys(), self._ids.keys() | self._parts
        return next((form for alphabet in alphabets for form in forms if all(part in alphabet for part in form)), "")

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


def find_file(name: str, file: str, args: ModelArguments) -> Path | None:
    """In a folder or on the Hub."""
    try:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options(name, args))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the {file} of {name}: {first_line(error)}.") from error
    return Path(found) if found else None


def _languages(name: str, args: ModelArguments) -> dict[str, dict[str, int]]:
    """MMS nests a vocabulary for each language in one file. Any other has no language."""
    path = find_file(name, "vocab.json", args)
    return {key: each for key, each in read_json_object(path).items() if isinstance(each, dict)} if path else {}


def default_language(name: str, args: ModelArguments) -> str | None:
    """The one whose adapter and head are among the model's weights."""
    path = find_file(name, "tokenizer_config.json", args)
    return read_json_object(path).get("target_lang") if path else None


def load_language_tokenizer(name: str, language: str, args: ModelArguments) -> Any:
    languages = _languages(name, args)
    if language not in languages:
        close = difflib.get_close_matches(language, languages, n=8)
        known = listing(close + sorted(languages.keys() - close), 8) or "no language"
        raise UserError(
            f"--target_language {language} is not in the vocabulary of {name}, which has {known}. "
            "Check its spelling, or train it with `gaudi-audio asr --do_train`."
        )
    # Anew, since a loaded one keeps the long entries of the language that it was saved with.
    return _for_language(_load_stock(name, args, target_lang=language), languages[language], language, languages)


def _for_language(like: Any, ids: dict[str, int], language: str, others: dict[str, dict[str, int]]) -> Any:
    """A nested tokenizer. Its languages share the special tokens of `like`, so any without them is left out."""
    names = {name: getattr(like, name) for name in _SPECIAL_NAMES}
    nested = {key: each for key, each in others.items() if like.pad_token in each} | {language: ids}
    return _new_tokenizer(nested, target_lang=language, do_lower_case=like.do_lower_case, **names)


def load_tokenizer(name: str, args: ModelArguments, required: bool = True) -> Any:
    """None if `name` has no vocabulary and none is required."""
    if not required and find_file(name, "vocab.json", args) is None:
        return None
    if (languages := _languages(name, args)) and not default_language(name, args):
        raise UserError(f"{name} has a vocabulary for each of {listing(sorted(languages), 8)}. Give --target_language.")
    return _load_stock(name, args)


def _load_stock(name: str, args: ModelArguments, **options: str) -> Any:
    tokenizer = load_pretrained(AutoTokenizer, "vocabulary", name, args, **options)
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
    name, language, other = args.model_name_or_path, args.target_language, args.tokenizer_name_or_path
    languages = _languages(name, args) if language else {}
    if not language:
        own = load_tokenizer(name, args, required=False) if uses_own else None
    else:
        is_own = not args.new_vocabulary and (language in languages or not (args.do_train or other))
        own = load_language_tokenizer(name, language, args) if is_own else None
    if other and language and _languages(other, args):
        tokenizer = load_language_tokenizer(other, language, args)
    elif other:
        tokenizer = load_tokenizer(other, args)
    elif args.orthography == "buckwalter":
        tokens = ["<pad>", "<s>", "</s>", "<unk>", "/", *_BUCKWALTER]
        tokenizer = _new_tokenizer(_numbered(tokens), word_delimiter_token="/")
    else:
        sibling = load_language_tokenizer(name, min(languages), args) if languages and not own else None
        tokenizer = own or _build_tokenizer(training_texts, args, sibling)
    if language:
        tokenizer = _for_language(tokenizer, tokenizer.encoder, language, languages)
    vocabulary = Vocabulary(tokenizer, matches_case=args.orthography != "buckwalter")
    if args.orthography == "timit" and not vocabulary.has_lower:
        tokenizer.do_lower_case = tokenizer.init_kwargs["do_lower_case"] = True  # it then writes in lower case
    # Without a vocabulary of its own, a head may well belong to the one that the user names.
    is_other = own.get_vocab() != tokenizer.get_vocab() if own else not args.tokenizer_name_or_path
    return vocabulary, is_other


def _build_tokenizer(texts: Iterable[str], args: AsrArguments, sibling: Any = None) -> Any:
    """It begins with the special tokens of `sibling`, another language of the checkpoint, unless flags name others."""
    if not args.do_train:
        raise UserError(
            f"{args.model_name_or_path} has no vocabulary that it was trained for. "
            "Add --do_train to build one, or give --tokenizer_name_or_path."
        )
    names = {name: getattr(args, name) for name in ("unk_token", "pad_token", "word_delimiter_token")}
    first, last = [], [args.unk_token, args.pad_token]
    if sibling is not None and not names.keys() & args.given_names():
        names = {name: getattr(sibling, name) for name in _SPECIAL_NAMES}
        first, last = [names[name] for name in _SPECIAL_NAMES[:4] if names[name]], []
    characters = {character for text in texts for character in unicodedata.normalize("NFC", text.lower())}
    letters = sorted(characters - set(names.values()) | {" "})
    tokens = [names["word_delimiter_token"] if each == " " else each for each in letters]
    if len(tokens) == 1:
        raise UserError("The training transcripts are all empty. Check --text_column_name and --chars_to_ignore.")
    notice(f"Built a vocabulary of {len(tokens) - 1} characters from the training text, in lower case.")
    if args.streaming:
        notice(
            f"That text is the stream's first {args.shuffle_buffer} rows. Other characters are removed from later "
            "rows, with a note. Raise --shuffle_buffer, or give all characters with --tokenizer_name_or_path."
        )
    return _new_tokenizer(_numbered([*first, *tokens, *last]), **names)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _new_tokenizer(ids: Mapping[str, Any], **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        path.write_text(json.dumps(ids), encoding="utf-8")
        return Wav2Vec2CTCTokenizer(str(path), **options)

"""A tiny Whisper that hears one second, with a tokenizer of bytes."""

import json

import soundfile
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LANGUAGES = ("en", "zh", "de", "es", "ru")  # the tokenizer counts on Whisper's order
_CONTROLS = ("translate", "transcribe", "startofprev", "notimestamps")


def make_tokenizer():
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.WhisperTokenizer(
        vocab=vocabulary | {"<|endoftext|>": 256}, merges=[], pad_token="<|endoftext|>"
    )
    special = [f"<|{name}|>" for name in ("startoftranscript", *LANGUAGES, *_CONTROLS)]
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.set_prefix_tokens()
    return tokenizer


def make_whisper(multilingual=True, **changes):
    tokenizer = make_tokenizer()
    id_of = {
        name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in ("startoftranscript", *LANGUAGES, *_CONTROLS)
    }
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    ends["decoder_start_token_id"] = id_of["startoftranscript"]
    sizes = {"d_model": 32, "max_source_positions": 50, "max_target_positions": 32, "init_std": 0.1}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 48}
    torch.manual_seed(0)
    sizes["vocab_size"] = len(tokenizer)
    config = transformers.WhisperConfig(begin_suppress_tokens=None, **ends | sizes | changes)
    model = transformers.WhisperForConditionalGeneration(config)
    languages = {
        "lang_to_id": {f"<|{name}|>": id_of[name] for name in LANGUAGES},
        "task_to_id": {name: id_of[name] for name in _CONTROLS[:2]},
        "forced_decoder_ids": [[1, None], [2, id_of["transcribe"]]],
    }
    model.generation_config = transformers.GenerationConfig(
        max_length=32,
        suppress_tokens=[1, 2, *id_of.values()],
        begin_suppress_tokens=[tokenizer.eos_token_id],
        no_timestamps_token_id=id_of["notimestamps"],
        is_multilingual=multilingual,
        **ends | (languages if multilingual else {}),
    )
    return model


def make_extractor():
    return transformers.WhisperFeatureExtractor(chunk_length=1)


def write_whisper(folder, **changes):
    make_whisper(**changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    make_extractor().save_pretrained(folder)
    (folder / "normalizer.json").write_text(json.dumps({"colour": "color"}))
    return folder


def stock_features(paths):
    waveforms = [soundfile.read(path, dtype="float32")[0] for path in paths]
    return make_extractor()(waveforms, sampling_rate=16_000, return_tensors="pt")["input_features"]


def stock_texts(folder, paths, model=None, **options):
    """By stock `generate`, with no argument beyond `options`."""
    model = model or transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    rows = model.generate(stock_features(paths), **options)
    texts = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(rows, skip_special_tokens=True)
    return [" ".join(text.split()) for text in texts]

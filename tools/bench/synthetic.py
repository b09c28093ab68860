"""A job without downloads: random weights of the real sizes, and made-up rows as long as the real ones."""

import json
import string
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import soundfile
import tokenizers
import transformers
from PIL import Image

from bench.jobs import JOBS, Job
from gaudi_llm.data.forms import prompt_text

# The lengths of the data sets in docs/performance.md at these quantiles, in seconds or in tokens.
_QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.995, 1)
_DIGITS = (0.14, 0.26, 0.35, 0.42, 0.5, 0.58, 0.68, 0.86, 2.28)
_SENTENCES = (1.78, 4.53, 5.59, 7.28, 8.49, 9.6, 9.69, 9.9, 9.95)
_CELLS = {
    "instruction": (4, 10, 12, 15, 18, 22, 26, 35, 71),
    "input": (1, 5, 9, 16, 23, 35, 59, 100, 265),
    "output": (1, 11, 21, 46, 85, 131, 193, 347, 540),
}
_LETTERS_PER_SECOND, _CLASSES, _HELD_OUT = 15, 10, 20

Size = Literal["real", "narrow", "tiny"]
"""A narrow model has the real one's depth, and so its ops."""

_SMOL_LM = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
_SMOL_LM |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
_NARROW = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_CONVOLUTIONS = {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 4}
_TINY_WHISPER = {"d_model": 12, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
_TINY_WHISPER |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "vocab_size": 640}
_SIZES: dict[Size, dict[str, Any]] = {  # where they differ from transformers' defaults
    "real": {"wav2vec2": {}, "vit": {}, "swin": {}, "llama": _SMOL_LM, "whisper": {}},
    "narrow": {
        "wav2vec2": _NARROW | _CONVOLUTIONS,
        "vit": _NARROW | {"patch_size": 32},
        "swin": {"embed_dim": 8, "num_heads": [2] * 4},
        "llama": _NARROW | {"vocab_size": 640},
    },
    "tiny": {
        "wav2vec2": _TINY | _CONVOLUTIONS,
        "vit": _TINY | {"image_size": 32},
        "swin": {"embed_dim": 4, "depths": [1], "num_heads": [1], "image_size": 32},
        "llama": _TINY | {"vocab_size": 640},
        "whisper": _TINY_WHISPER,
    },
}


def _lengths(values: tuple[float, ...], rows: int, rng: np.random.Generator) -> Any:
    return rng.permutation(np.interp(np.linspace(0, 1, rows), _QUANTILES, values))


def _write_noise(path: Path, seconds: float, rate: int, rng: np.random.Generator) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, rng.uniform(-0.5, 0.5, round(seconds * rate)), rate)


def _write_audio(job: Job, sizes: dict[str, Any], rng: np.random.Generator) -> int:
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).save_pretrained(job.model)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(job.model)
    tokens, vocabulary = (
        ["<pad>", "<s>", "</s>", "<unk>", *f"|'{string.ascii_uppercase}"],
        Path(job.model, "vocab.json"),
    )
    vocabulary.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(vocabulary).save_pretrained(job.model)
    if job.command == "classify":
        for flag, rows in (("train_dir", 600), ("validation_dir", _HELD_OUT)):
            for row, seconds in enumerate(_lengths(_DIGITS, rows, rng)):
                _write_noise(Path(job.data[flag], str(row % _CLASSES), f"{row}.wav"), seconds, 8000, rng)
        return 600
    lines = ["file_name,text"]
    for row, seconds in enumerate(_lengths(_SENTENCES, 32, rng)):
        _write_noise(Path(job.data["train_dir"], f"{row}.flac"), seconds, 22_050, rng)
        words = rng.choice(list(string.ascii_uppercase), (round(seconds * _LETTERS_PER_SECOND / 6), 5))
        lines.append(f"{row}.flac,{' '.join(map(''.join, words))}")
    Path(job.data["train_dir"], "metadata.csv").write_text("\n".join(lines))
    return 32


def _write_whisper(job: Job, sizes: dict[str, Any], rng: np.random.Generator) -> int:
    """A transcript is one letter, and so one token, as a digit's word is."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.WhisperTokenizer({each: at for at, each in enumerate(letters)}, [], pad_token=letters[-1])
    names = ("startoftranscript", "en", "translate", "transcribe", "startofprev", "notimestamps")
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in names]})
    id_of = {name: len(letters) + at for at, name in enumerate(names)}
    ends: dict[str, Any] = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), len(letters) - 1)
    ends["decoder_start_token_id"] = id_of["startoftranscript"]
    config = transformers.WhisperConfig(begin_suppress_tokens=None, **ends | sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    prompt = {"lang_to_id": {"<|en|>": id_of["en"]}, "task_to_id": {"transcribe": id_of["transcribe"]}}
    model.generation_config = transformers.GenerationConfig(
        max_length=8, no_timestamps_token_id=id_of["notimestamps"], is_multilingual=True, **ends | prompt
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor()):
        part.save_pretrained(job.model)
    for flag, rows in (("train_file", job.sampled), ("validation_file", _HELD_OUT)):
        table = Path(job.data[flag])
        for row, seconds in enumerate(_lengths(_DIGITS, rows, rng)):
            _write_noise(table.parent / table.stem / f"{row}.wav", seconds, 8000, rng)
        lines = (f"{table.stem}/{row}.wav,{string.ascii_lowercase[row % _CLASSES]}" for row in range(rows))
        table.write_text("\n".join(["audio,text", *lines]))
    return job.sampled


def _write_images(job: Job, family: str, sizes: dict[str, Any], rng: np.random.Generator) -> int:
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(job.model)
    resample = Image.Resampling.BILINEAR if family == "vit" else Image.Resampling.BICUBIC
    processor = {"image_processor_type": "ViTImageProcessor", "size": config.image_size, "resample": resample}
    Path(job.model, "preprocessor_config.json").write_text(json.dumps(processor))
    for flag, rows in (("train_dir", 1000), ("validation_dir", _HELD_OUT)):
        for row in range(rows):
            (folder := Path(job.data[flag], str(row % _CLASSES))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / f"{row}.jpg")
    return 1000


def _write_texts(job: Job, sizes: dict[str, Any], rng: np.random.Generator) -> int:
    """Each word, sign and line break is a token."""
    words = [f"w{index}" for index in range(500)]
    splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\w+|[^\w\s]+|\n"), "removed", invert=True)
    pieces = splitter.pre_tokenize_str(prompt_text({"form": "alpaca", "prompt": " ".join(words), "input": words[0]}))
    tokens = dict.fromkeys(["<unk>", "<s>", "</s>", *(piece for piece, _ in pieces)])
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({each: at for at, each in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer = splitter
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(job.model)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(job.model)
    for flag, count in (("train_file", 640), ("validation_file", _HELD_OUT)):
        columns = {name: _lengths(values, count, rng).round().astype(int) for name, values in _CELLS.items()}
        columns["input"][::2] = 0
        rows = [{name: " ".join(rng.choice(words, columns[name][row])) for name in columns} for row in range(count)]
        Path(job.data[flag]).write_text(json.dumps(rows))
    return 640


def write_job(name: str, folder: Path, size: Size) -> Job:
    """The job `name` on files that this writes, with its length in steps."""
    job, rng = JOBS[name], np.random.default_rng(0)
    data = job.data | ({"validation_file": "held-out.json"} if job.held_out else {})
    job = replace(job, model=str(folder / "model"), data={flag: str(folder / path) for flag, path in data.items()})
    transformers.set_seed(0)
    if job.package == "vision":
        rows = _write_images(job, name, _SIZES[size][name], rng)
    elif job.peer == "whisper":
        rows = _write_whisper(job, _SIZES[size]["whisper"], rng)
    elif job.package == "audio":
        rows = _write_audio(job, _SIZES[size]["wav2vec2"], rng)
    else:
        rows = _write_texts(job, _SIZES[size]["llama"], rng)
    return replace(job, steps=job.steps if job.steps > 0 else round(job.epochs * -(-rows // job.batch_size)))

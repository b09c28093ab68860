"""Making what transformers 5 saved mean the same to 4.55, which optimum-habana's users serve with.

Version 5 still reads the older spellings, so one folder serves both. The weights need no change.
"""

from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from gaudi_core.common.console import notice
from gaudi_core.common.files import read_json_object, write_json

__all__ = ["make_portable"]

# Where version 4 has a name of its own for a value of `rope_parameters`, by the start of the model's type.
_ROPE_NAMES = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gemma3": {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    "modernbert": {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
}
# Given `add_prefix_space`, version 4 builds these from a SentencePiece file, which version 5 does not write.
_REBUILT_TOKENIZERS = ("LlamaTokenizer", "T5Tokenizer")
_PROCESSOR_FILES = {
    "feature_extractor": "preprocessor_config.json",
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_notice_once = cache(notice)


def make_portable(folder: Path) -> None:
    """Call it after the last `save_pretrained` into `folder`."""
    menders = {"config.json": _model, "tokenizer_config.json": _tokenizer, "processor_config.json": _processor}
    for name, mend in menders.items():
        if (folder / name).exists():
            settings = read_json_object(folder / name)
            mend(settings, folder)
            write_json(folder / name, settings)


def _model(config: dict[str, Any], folder: Path) -> None:
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _model(part, folder)
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    if config.get("rope_parameters"):
        config |= _older_rope(config)


def _older_rope(config: dict[str, Any]) -> dict[str, Any]:
    names = next((names for kind, names in _ROPE_NAMES.items() if config.get("model_type", "").startswith(kind)), {})
    rope = dict(config["rope_parameters"])
    older = {names[kind]: rope[kind]["rope_theta"] for kind in rope.keys() & names if isinstance(rope[kind], dict)}
    if older:
        rope = {key: value for key, value in rope.get("full_attention", {}).items() if key != "rope_theta"}
    older |= {names.get(key, key): rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.get("rope_type", "default")
    if kind == "default" and "mrope_section" not in rope:
        return older
    # Phi-3 takes no key beyond those that it was published with.
    if rope.get("type") == kind:
        del rope["rope_type"]
    key, longest = "original_max_position_embeddings", config.get("max_position_embeddings")
    # With this key, version 4 takes YaRN's factor from the two lengths. Without it, both take `longest` for it.
    if key in rope and (rope[key] == longest if kind == "yarn" else kind == "longrope" and key in config):
        del rope[key]
    if kind == "yarn" and key in rope and rope.get("factor") and rope["factor"] * rope[key] != longest:
        _notice_once(
            f"transformers 4.55 will not use this model's YaRN factor of {rope['factor']}. To serve with it, set "
            f"max_position_embeddings in config.json to {rope['factor'] * rope[key]:.0f}."
        )
    return older | {"rope_scaling": rope}


def _tokenizer(settings: dict[str, Any], folder: Path) -> None:
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    name = settings.get("tokenizer_class", "")
    if "auto_map" in settings or not (folder / "tokenizer.json").exists() or not hasattr(transformers, name):
        return
    usual = transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES
    tokens = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    named = {key: token for key, token in tokens.items() if key not in usual}
    if named and not settings.get("additional_special_tokens"):  # given both, 5.17 would lose the list
        settings["extra_special_tokens"] = named
    # What version 5 leaves to the class or to tokenizer.json, and version 4 would overrule with its own defaults.
    for key in ("model_input_names", "padding_side"):
        settings.setdefault(key, getattr(getattr(transformers, name), key))
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.no_padding()
    added = core.encode("a")
    ends = [token if mask else None for token, mask in zip(added.tokens, added.special_tokens_mask, strict=True)]
    for end, found in (("bos", ends[:1]), ("eos", ends[-1:])):
        settings[f"add_{end}_token"] = found != [None] and found == [settings.get(f"{end}_token")]
    if hasattr(core.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = core.pre_tokenizer.add_prefix_space
    if name == "TokenizersBackend" or (name in _REBUILT_TOKENIZERS and settings.get("add_prefix_space") is not None):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"


def _processor(settings: dict[str, Any], folder: Path) -> None:
    """Version 4 wants each part in a file, and has no way to hold two parts that share a file's name."""
    parts = {name: part for part, name in _PROCESSOR_FILES.items() if isinstance(settings.get(part), dict)}
    if len(parts) == len(settings.keys() & _PROCESSOR_FILES):
        for name, part in parts.items():
            write_json(folder / name, settings.pop(part) | {"processor_class": settings.get("processor_class")})

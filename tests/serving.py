"""What a server makes of saved folders. It runs under transformers 5 and, as a script, under 4.55."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":  # installed for transformers 5: version 4 fails on the one, and the other is slow to load
    sys.modules.update(kernels=None, deepspeed=None)

import numpy as np
import torch
import transformers
from PIL import Image

IN_FP32 = {"torch_dtype": torch.float32}
TEXTS = ["red dog", " a  bird sings</s>café [X] <b>\n", "дом мод"]
CHAT = [{"role": "user", "content": "red dog"}, {"role": "assistant", "content": "bird"}]


def read_tokenizer(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    seen = {"inputs": [dict(tokenizer(text)) for text in TEXTS], "side": tokenizer.padding_side}
    seen |= {"eos": tokenizer.eos_token_id, "pad": tokenizer.pad_token_id, "vocabulary": tokenizer.get_vocab()}
    seen["text"] = [tokenizer.decode(each["input_ids"], skip_special_tokens=True) for each in seen["inputs"]]
    # Only version 5 counts a CTC vocabulary's delimiter as special.
    seen["special"] = set(tokenizer.all_special_tokens) - {getattr(tokenizer, "word_delimiter_token", None)}
    seen["image token"] = getattr(tokenizer, "image_token", None)
    if tokenizer.chat_template:
        seen["chat"] = dict(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True))
    return seen


def read_inputs(folder, kind):
    rng = np.random.default_rng(0)
    if "Image" in kind:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        image = Image.fromarray(rng.integers(0, 256, (50, 70, 3), np.uint8))
        return dict(AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt"))
    if "Audio" in kind or "CTC" in kind:
        loader = transformers.AutoProcessor if "CTC" in kind else transformers.AutoFeatureExtractor
        clip = rng.normal(0.1, 0.3, 8000).astype("float32")
        return dict(loader.from_pretrained(folder)(clip, sampling_rate=16_000, return_tensors="pt"))
    return dict(transformers.AutoTokenizer.from_pretrained(folder)("a red dog runs " * 12, return_tensors="pt"))


@torch.no_grad()
def read(folder, kind):
    """`kind` is the model's Auto class, or None for a tokenizer alone."""
    seen = {"tokenizer": read_tokenizer(folder)} if Path(folder, "tokenizer_config.json").exists() else {}
    if kind:
        if "Peft" in kind:
            import peft

            model = getattr(peft, kind).from_pretrained(folder, **IN_FP32)
        else:
            model, report = getattr(transformers, kind).from_pretrained(folder, **IN_FP32, output_loading_info=True)
            # Version 4 also stores Swin's index tables, and computes them where they are missing.
            lacking = [name for name in report["missing_keys"] if not name.endswith(".relative_position_index")]
            seen["strays"] = [*lacking, *report["unexpected_keys"]]
            seen["dtype"] = str(transformers.AutoConfig.from_pretrained(folder).torch_dtype)
        seen["inputs"] = read_inputs(folder, kind)
        seen |= {"labels": model.config.id2label, "logits": model.eval()(**seen["inputs"]).logits}
    return seen


if __name__ == "__main__":
    results = {"version": transformers.__version__}
    for name, (folder, kind) in json.loads(sys.argv[1]).items():
        try:
            results[name] = read(folder, kind)
        except Exception as error:  # so that each case fails by itself
            results[name] = repr(error)
    torch.save(results, sys.argv[2])

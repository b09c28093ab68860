"""A tiny model of each family of decoders that gaudi-llm is tested with, and checks against the stock libraries."""

import json

import peft
import pytest
import torch
import transformers

from gaudi_llm.cli import main
from tests.llamas import BOS, EOS, make_llama, make_rows, make_tokenizer, stock_scores

_HEADS = {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, **_HEADS}
FAMILIES = {
    "llama": {},
    "mistral": _HEADS,
    "qwen2": {},
    "qwen3": _HEADS,
    "gemma2": _HEADS,
    "gemma3_text": _HEADS,
    "gemma3": None,
    "phi3": {"pad_token_id": EOS},
    "granite": {},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
}


def make_decoder(family, **changes):
    if family != "gemma3":
        return make_llama(transformers.CONFIG_MAPPING[family], **FAMILIES.get(family, {}) | changes)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"boi_token_index": 397, "eoi_token_index": 398, "image_token_index": 399, "mm_tokens_per_image": 4}
    return make_llama(
        lambda **sizes: transformers.Gemma3Config(
            text_config=sizes | _HEADS | changes,
            vision_config=vision | {"image_size": 8, "patch_size": 2},
            initializer_range=0.2,
            bos_token_id=BOS,
            eos_token_id=EOS,
            **tokens,
        )
    )


def load_stock(base, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if adapter is None:
        return model
    spans = getattr(peft.PeftConfig.from_pretrained(adapter), "layer_replication", None)
    if spans and (kinds := getattr(model.config, "layer_types", None)):  # which PEFT forgets
        model.config.layer_types = [kinds[index] for span in spans for index in range(*span)]
    return peft.PeftModel.from_pretrained(model, adapter)


def assert_scores(output, model):
    expected = stock_scores(model, make_tokenizer(), make_rows(9, seed=1))
    assert {name: output.results[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def answer(capsys, model, *flags):
    capsys.readouterr()
    words = [f"--model_name_or_path={model}", "--device=cpu", "--json", "--max_new_tokens=4", *flags]
    assert main(["generate", *words, "Say red"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_merges(adapter, base, capsys):
    """The merged model has stock PEFT's logits, and gives the adapter's answer."""
    merged = adapter.with_name("merged")
    assert main(["merge", f"--model_name_or_path={adapter}", f"--output_dir={merged}"]) == 0
    logits = [model(torch.arange(40)[None]).logits for model in (load_stock(merged), load_stock(base, adapter))]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)  # they reach 10
    assert answer(capsys, merged) == answer(capsys, adapter)

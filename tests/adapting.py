"""Checks of a run's adapter against the stock libraries."""

import json

import peft
import pytest
import torch
import transformers

from gaudi_llm.cli import main
from tests.llamas import make_rows, make_tokenizer, stock_scores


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

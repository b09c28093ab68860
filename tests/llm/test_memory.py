"""A job that cannot fit is refused from its config alone."""

import re

import pytest
import transformers

from gaudi_core.runtime.base import Memory
from gaudi_core.runtime.cpu import CpuRuntime
from tests.llamas import LLAMA_2_70B, make_tokenizer


def give_memory(monkeypatch, size):
    monkeypatch.setattr(CpuRuntime, "memory", lambda _: Memory(0, 0, size))
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)


@pytest.mark.parametrize(("gigabytes", "cure"), [(200, "With --bf16 it"), (96, "--fp8 it would"), (8, "No flag")])
def test_the_flags_that_make_it_fit_are_named_before_any_weight_is_read(
    lora, tmp_path, monkeypatch, capsys, gigabytes, cure
):
    transformers.LlamaConfig(**LLAMA_2_70B).save_pretrained(tmp_path / "large")
    make_tokenizer().save_pretrained(tmp_path / "large")
    give_memory(monkeypatch, gigabytes << 30)
    flags = ["--do_train", "--model_name_or_path", tmp_path / "large"]
    lora(*flags, code=2)
    message = capsys.readouterr().err
    assert 257 < float(re.search(r"needs at least ([\d.]+) GB", message)[1]) < 300  # its weights alone are 257 in fp32
    assert cure in message
    lora(*flags, "--skip_memory_check", code=2)
    assert "Cannot load the weights" in capsys.readouterr().err


def test_full_training_counts_the_optimizer(classify_images, asr, classify, monkeypatch, capsys):
    give_memory(monkeypatch, 200_000)  # more than any of their weights take
    for recipe in (classify_images, asr, classify):
        recipe("--do_train", code=2)
        assert "This job needs at least" in capsys.readouterr().err

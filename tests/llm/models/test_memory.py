"""A job that cannot fit is refused from its config alone, and one that can is loaded a block at a time."""

import json
import re
import sys

import pytest
import torch
import transformers

from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.base import Memory
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_core.training.memory import Setup
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.models.adapters import add_adapter, plan_adapter
from gaudi_llm.models.loading import Source
from gaudi_llm.models.memory import estimate_memory
from tests import warm
from tests.launching import run
from tests.llamas import LLAMA_2_70B, make_llama, make_tokenizer

# The meta device stands for an accelerator: what is moved there leaves the host.
PEAK_OF_LOADING = """
import re, sys, threading, torch
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.cpu import CpuRuntime
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.models.loading import Source

def anonymous():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while not done.wait(0.001):
        samples.append(anonymous())

args = LoraArguments(model_name_or_path=sys.argv[1], output_dir="out")
source, runtime = Source.open(args), CpuRuntime(args, GaudiConfig())
source.load_empty()
runtime.device, runtime.dtype = torch.device("meta"), getattr(torch, sys.argv[2])
samples, done = [anonymous()], threading.Event()
threading.Thread(target=watch, daemon=True).start()
model = source.load_frozen(runtime, fp8=sys.argv[3] == "True")
print(max(*samples, anonymous()) - samples[0])
"""


def give_memory(monkeypatch, size):
    monkeypatch.setattr(CpuRuntime, "memory", lambda _: Memory(0, 0, size))
    monkeypatch.setattr(CpuRuntime, "has_bf16", lambda _: True)


@pytest.mark.parametrize(
    ("gigabytes", "cure"),
    [(200, "With --bf16 it"), (96, "--fp8 it would"), (48, "With --bf16 --load_in_4bit it"), (8, "No flag")],
)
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


def test_the_estimate_is_what_4_bits_store_and_counts_the_real_adapter(tmp_path):
    folder = write_checkpoint(tmp_path, make_llama(hidden_size=64, intermediate_size=128), "float32")
    flags = {"lora_target_modules": ["all-linear"], "modules_to_save": ["lm_head"], "load_in_4bit": True}
    args = LoraArguments(model_name_or_path=str(folder), output_dir="out", do_train=True, **flags)
    source = Source.open(args)
    model = add_adapter(source.load_frozen(CpuRuntime(args, GaudiConfig()), False, True), source, args)
    held = sum(each.nbytes * (4 if each.requires_grad else 1) for each in model.parameters())
    assert estimate_memory(plan_adapter(source, args), args, tokens_per_row=0)(Setup(1, 4, nf4=True)) == held


def test_full_training_counts_the_optimizer(classify_images, asr, classify, monkeypatch, capsys):
    give_memory(monkeypatch, 200_000)  # more than any of their weights take
    for recipe in (classify_images, asr, classify):
        recipe("--do_train", code=2)
        assert "This job needs at least" in capsys.readouterr().err


def write_checkpoint(folder, model, named, **options):
    """Its config names the dtype `named`, whatever the files hold."""
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": named}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "dtype", "fp8"),
    [("float16", "bfloat16", False), ("float32", "float32", False), ("float32", "bfloat16", True)],
)
def test_the_host_never_holds_a_converted_copy_of_the_model(tmp_path, named, dtype, fp8):
    model = make_llama(hidden_size=256, intermediate_size=1024, num_hidden_layers=32).half()
    folder = write_checkpoint(tmp_path, model, named, max_shard_size="20MB")
    peak = int(run(warm.command([sys.executable, "-c", PEAK_OF_LOADING, folder, dtype, fp8]), tmp_path).stdout)
    assert peak < 0.75 * model.num_parameters()  # a copy takes 1, 2 or 4 bytes for each weight


@pytest.mark.model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [transformers.GemmaConfig, transformers.GptOssConfig])
def test_block_by_block_it_becomes_what_transformers_loads(tmp_path, kind, stored, dtype):
    """Gemma computes a buffer in the model's dtype, and GPT-OSS keeps its norms in fp32 under fp16."""
    model = make_llama(kind, head_dim=8, num_local_experts=2, num_experts_per_tok=1).to(stored)
    model.model.norm.weight.data = torch.rand(32)
    args = LoraArguments(model_name_or_path=str(write_checkpoint(tmp_path, model, "float16")), output_dir="out")
    source, runtime = Source.open(args), CpuRuntime(args, GaudiConfig())
    runtime.dtype = dtype
    found, expected = (
        each.state_dict() | dict(each.named_buffers())
        for each in (source.load_frozen(runtime, fp8=False), source.load_stock(dtype))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

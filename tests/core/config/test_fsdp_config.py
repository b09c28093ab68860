"""From `--fsdp` and its file to what runs, and to the memory that it needs."""

import json
from types import SimpleNamespace

import pytest
import torch

from gaudi_core import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.config.parsing import parse
from gaudi_core.runtime.base import Memory
from gaudi_core.runtime.record import RunRecord
from gaudi_core.runtime.world import World
from gaudi_core.training import memory
from tests.launching import fsdp_file, write_json


def read(options, content=None, *flags, ranks=2):
    words = ["--fsdp", options, *flags, *(["--fsdp_config", json.dumps(content)] if content else [])]
    return FsdpConfig.read(parse(TrainingArguments, words, "test"), ranks)


def test_the_published_file_is_read(tmp_path, capsys):
    path = write_json(tmp_path / "fsdp.json", fsdp_file(activation_checkpointing=True))
    args = TrainingArguments(fsdp=["auto_wrap"], fsdp_config=str(path))
    assert FsdpConfig.read(args, 2) == FsdpConfig(layer_classes=("GaudiLlamaDecoderLayer",))
    assert args.gradient_checkpointing
    (line,) = capsys.readouterr().err.splitlines()
    assert "fsdp_cpu_ram_efficient_loading in --fsdp_config has no effect" in line


@pytest.mark.parametrize(
    ("options", "content", "wanted"),
    [
        ("full_shard auto_wrap", None, {}),
        ("True", {"xla": False, "min_num_params": 0, "version": 2, "cpu_offload": "False"}, {}),
        ("shard_grad_op", None, {"reshards_after_forward": False}),
        ("auto_wrap", {"fsdp_sharding_strategy": 2}, {"reshards_after_forward": False}),
        ("auto_wrap", {"reshard_after_forward": False}, {"reshards_after_forward": False}),
        ("auto_wrap", {"sharding_strategy": "HYBRID_SHARD"}, {"is_hybrid": True}),
        ("hybrid_shard_zero2", None, {"is_hybrid": True, "reshards_after_forward": False}),
        ("auto_wrap", {"forward_prefetch": "True"}, {"forward_prefetch": True}),
        ("auto_wrap", {"fsdp_backward_prefetch_policy": "NO_PREFETCH"}, {"backward_prefetch": False}),
        ("auto_wrap", {"transformer_layer_cls_to_wrap": "A, B"}, {"layer_classes": ("A", "B")}),
    ],
)
def test_settings_are_honoured(options, content, wanted, capsys):
    assert read(options, content) == FsdpConfig(**wanted)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "ranks", "shards", "said"),
    [
        (["auto_wrap", {"state_dict_type": "SHARDED_STATE_DICT"}], 2, True, "state_dict_type in --fsdp_config has no"),
        (["auto_wrap", {"min_num_params": 1e6}], 2, True, "min_num_params in --fsdp_config has no effect"),
        (["auto_wrap", {"backward_prefetch": "backward_post"}], 2, True, "backward_prefetch in --fsdp_config has no"),
        (["auto_wrap", None, "--ddp_bucket_cap_mb=9"], 2, True, "--ddp_bucket_cap_mb has no effect"),
        (["auto_wrap", None, "--no_use_regional_compilation"], 2, True, "compilation False has no effect"),
        (["", {"version": 2}], 2, False, "--fsdp_config has no effect without --fsdp"),
        (["no_shard"], 2, False, "With no_shard, --fsdp shards nothing"),
        (["full_shard"], 1, False, "With one process, --fsdp shards nothing"),
    ],
)
def test_what_has_no_effect_is_announced(words, ranks, shards, said, capsys):
    assert (read(*words, ranks=ranks) is not None) == shards
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["ful_shard"], "no option 'ful_shard'. Did you mean full_shard?"),
        (["full_shard offload"], "--fsdp offload is not supported"),
        (["full_shard shard_grad_op"], "full_shard and shard_grad_op, which exclude each other"),
        (["shard_grad_op", {"sharding_strategy": 1}], "full_shard and shard_grad_op, which exclude each other"),
        (["full_shard", {"reshard_after_forward": False}], "contradicts full_shard"),
        (["full_shard", None, "--deepspeed=zero3"], "two ways to shard"),
        (["auto_wrap", {"fsdp_forward_prefech": True}], "Did you mean forward_prefetch?"),
        (["auto_wrap", {"sharding_strategy": 9}], "cannot be '9'. Choose from full_shard"),
        (["auto_wrap", {"fsdp_offload_params": True}], "fsdp_offload_params in --fsdp_config is not supported"),
        (["auto_wrap", {"xla": True}], "it is for TPUs"),
        (["auto_wrap", {"transformer_layer_cls_to_wrap": 3}], "must be the name of a class"),
        (["auto_wrap", {"forward_prefetch": True, "fsdp_forward_prefetch": False}], "forward_prefetch twice"),
        (["auto_wrap", None, "--fsdp_config={'a': 1}"], "no valid JSON"),
        (["auto_wrap", None, "--fsdp_config=missing.json"], "Cannot read missing.json"),
    ],
)
def test_mistakes_are_refused(words, said):
    with pytest.raises(UserError) as error:
        read(*words)
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("options", "ranks", "said"),
    [
        ("full_shard", 2, "at least 8.0 GB .* With --fsdp full_shard --world_size 8 it would need 2.0 GB"),
        ("shard_grad_op", 8, "at least 6.0 GB .* With --fsdp full_shard it would need 2.0 GB"),
        ("hybrid_shard", 16, "at least 4.0 GB .* With --fsdp full_shard it would need 1.0 GB"),
    ],
)
def test_the_memory_check_counts_shards(options, ranks, said):
    runtime = SimpleNamespace(record=RunRecord(fsdp=read(options)), dtype=torch.float32, has_bf16=lambda: True)
    vars(runtime).update(device=torch.device("meta"), memory=lambda: Memory(0, 0, 3 * 2**30))
    vars(runtime).update(planned_world=World(size=ranks, local_size=min(ranks, 4)), shares_host_memory=False)
    with pytest.raises(UserError, match=said):
        memory.check_fit(lambda setup: setup.trained_bytes(2**30), TrainingArguments(do_train=True), runtime)

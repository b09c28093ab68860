"""From a DeepSpeed file and the flags to what runs."""

import math

import pytest
import torch

from gaudi_core import UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.parsing import parse
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime import zero_library
from tests.launching import write_json, zero_file
from tests.optimizing import rates_of


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        args = TrainingArguments(deepspeed=str(write_json(tmp_path / "zero.json", content)), **flags)
        return ZeroConfig.read(args, ranks=2), args

    return read


def test_every_auto_is_filled_and_sizes_are_whole(read):
    flags = {
        "fp16": True,
        "learning_rate": 0.1,
        "adam_beta2": 0.9,
        "max_grad_norm": 0.3,
        "gradient_accumulation_steps": 3,
    }
    settings = read(zero_file("W3"), **flags)[0].resolved("fp16", hidden_size=15)
    assert "auto" not in str(settings)
    assert settings["optimizer"]["params"] == {"lr": 0.1, "betas": [0.9, 0.9], "eps": 1e-6, "weight_decay": 0}
    assert [settings[key] for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")] == [8, 3]
    assert (settings["gradient_clipping"], settings["fp16"]["enabled"]) == (0.3, True)
    sizes = [value for key, value in settings["zero_optimization"].items() if key.endswith(("size", "threshold"))]
    assert repr(sizes) == "[225, 202, 1000000000, 150]"


@pytest.mark.parametrize(("timers", "expected"), [({}, False), ({"throughput": {"synchronized": True}}, True)])
def test_timers_wait_only_if_the_file_says_so(read, timers, expected):
    assert read({"timers": timers})[0].get("timers.throughput.synchronized") is expected


def test_a_files_values_stand_in_for_flags_that_were_left_alone(read, capsys):
    content = {
        "bfloat16": {"enabled": True},
        "train_batch_size": 64,
        "steps_per_print": "auto",
        "zero_optimization": {},
    }
    content["zero_optimization"] = {"stage": 2, "cpu_offload": True, "allgather_bucket_size": "auto"}
    config, args = read(content | {"optimizer": {"type": "Adam", "params": {"lr": 1, "betas": [0.5, "auto"]}}})
    assert (args.bf16, args.gradient_accumulation_steps, args.learning_rate, args.adam_beta1) == (True, 4, 1, 0.5)
    assert config.content["zero_optimization"] == {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    messages = capsys.readouterr().err
    assert all(
        text in messages for text in ("sets --bf16 True", "steps_per_print has no effect", "DeepSpeed's default")
    )


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (zero_file("L3"), {"max_grad_norm": 0.3}, "has gradient_clipping 1, and --max_grad_norm is 0.3"),
        (zero_file("L3"), {"fp16": True}, "Both bf16 and fp16"),
        ({"train_batch_size": 17}, {}, "2 ranks make 16"),
        ({"gradient_clipping": "1"}, {}, "gradient_clipping stands for a flag"),
        ({"bf16": True}, {}, "bf16 must be a JSON object"),
        ({"zero_optimization": {"stage": 4}}, {}, "must be 0, 1, 2 or 3"),
        ({"zero_optimization": {"overlap_com": True}}, {}, "Did you mean overlap_comm"),
        ({"zero_optimization": {"reduce_bucket_size": -1}}, {}, "refuses .* reduce_bucket_size"),
        ({"scheduler": {"type": "Warmup"}}, {}, "not one of WarmupLR"),
        ({"sparse_gradients": True}, {}, "DeepSpeed refuses"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 500}}}, {"warmup_steps": 2}, "is 2"),
        ({"optimizer": {"type": "Adm"}}, {}, "no optimizer Adm"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, flags, message):
    with pytest.raises(UserError, match=message):
        zero_library.check_file(read(content, **flags)[0], "fp32")


def test_the_files_scheduler_gives_the_rates_that_deepspeed_would(read):
    from deepspeed.runtime.lr_schedules import WarmupLR

    config, args = read(zero_file("W2"), learning_rate=0.5, warmup_steps=8)
    rates = rates_of(args, 20, config)
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler, expected = WarmupLR(optimizer, 0, 0.5, 8), []
    for _ in rates:
        expected.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == expected
    assert (rates[3], rates[-1]) == pytest.approx((0.5 * math.log(3) / math.log(8), 0.5))


def test_a_flag_that_is_typed_at_its_default_still_counts(tmp_path):
    file = write_json(tmp_path / "zero.json", {"gradient_clipping": 0.3})
    with pytest.raises(UserError, match="--max_grad_norm is 1"):
        ZeroConfig.read(parse(TrainingArguments, [f"--deepspeed={file}", "--max_grad_norm=1"], ""), ranks=1)


def test_a_file_that_turns_bf16_on_wins_over_the_flag(tmp_path, capsys):
    """optimum-habana's command for its ZeRO-1 file has `--bf16 False`."""
    file = write_json(tmp_path / "zero.json", {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}})
    args = parse(TrainingArguments, [f"--deepspeed={file}", "--bf16", "False"], "")
    assert (ZeroConfig.read(args, ranks=1).get("bf16.enabled"), args.bf16) == (True, True)
    assert "sets --bf16 True, over the flag" in capsys.readouterr().err


def test_keys_without_effect_are_named_and_the_flags_rate_is_the_peak(read, capsys):
    content = {
        "nebula": {"enabled": False},
        "sparse_gradients": False,
        "optimizer": {"type": "AdamW", "params": {"amsgrad": 1}},
    }
    content["zero_optimization"] = {"stage": 2, "mics_shard_size": -1, "offload_param": {"device": "cpu"}}
    content["scheduler"] = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}}
    config, args = read(content, learning_rate=1e-4)
    zero_library.check_file(config, "fp32")
    assert max(rates_of(args, 9, config)) == 1e-4
    messages = capsys.readouterr().err
    assert all(
        f"{key} has no effect" in messages for key in ("nebula", "gradients", "amsgrad", "size", "offload_param")
    )

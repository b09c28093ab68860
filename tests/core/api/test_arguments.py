import ast
import copy
import dataclasses
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from transformers import HfArgumentParser

from gaudi_core import GaudiTrainingArguments, UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.fsdp_config import FsdpConfig
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.training.members import StockMembers
from tests import launching


def stock_defaults(package):
    """Read from the source, since two versions of transformers cannot be imported at once."""
    tree = ast.parse(Path(package, "training_args.py").read_text())
    kind = next(each for each in tree.body if getattr(each, "name", "") == "TrainingArguments")
    return {
        each.target.id: next((getattr(k.value, "value", None) for k in each.value.keywords if k.arg == "default"), None)
        for each in kind.body
        if isinstance(each, ast.AnnAssign) and not each.target.id.startswith("_")
    }


@pytest.mark.parametrize("version", [4, 5])
def test_every_field_of_transformers_is_taken_at_its_default(version):
    if version == 4 and not Path(os.environ.get("TRANSFORMERS_4", "missing")).exists():
        pytest.skip("make test installs transformers 4")
    package = Path(os.environ["TRANSFORMERS_4"], "transformers") if version == 4 else transformers.__path__[0]
    defaults = stock_defaults(package)
    assert len(defaults) > 100
    for name in ("lr_scheduler_kwargs", "optim_args", "auto_find_batch_size", "eval_on_start"):
        del defaults[name]
    args = GaudiTrainingArguments(**defaults)
    assert {name for name in defaults if not hasattr(args, name)} <= {"no_cuda", "push_to_hub_model_id"}


def test_a_field_without_effect_is_announced_and_an_unsupported_one_is_refused(capsys):
    GaudiTrainingArguments(use_legacy_prediction_loop=False).announce_ignored()
    assert not capsys.readouterr().err
    args = GaudiTrainingArguments(use_legacy_prediction_loop=True, gradient_checkpointing_kwargs={"use_reentrant": 0})
    args.announce_ignored()
    assert capsys.readouterr().err.count("has no effect") == 2
    with pytest.raises(UserError, match="neftune_noise_alpha is not supported"):
        GaudiTrainingArguments(neftune_noise_alpha=5.0)
    with pytest.raises(UserError, match="takes inputs and loss, got logits"):
        GaudiTrainingArguments(include_for_metrics=["logits"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="auto is the GPU here")
@pytest.mark.parametrize("text", ["auto", "cpu"])
def test_the_device_suits_torch_and_equals_the_flag(text):
    args = GaudiTrainingArguments(device=text)
    assert args.device == text == args.to_dict()["device"]
    assert args.device != "hpu"
    assert args.device in {text}
    assert args.device == torch.device(args.device) == torch.ones(1, device=args.device).to(args.device).device
    assert (args.device.type, args.n_gpu, args.parallel_mode.value, args.local_rank) == ("cpu", 0, "not_parallel", -1)
    assert copy.deepcopy(args).to_dict() == dataclasses.replace(args).to_dict() == args.to_dict()


@dataclass
class Own:
    save_last_ckpt: bool = True
    use_cache: bool = True


@pytest.mark.parametrize("order", [1, -1])
def test_a_flag_yields_to_the_scripts_own(order):
    @dataclass
    class Extended(GaudiTrainingArguments):
        extra: int = 0

    for kind in (GaudiTrainingArguments, Extended):
        parser = HfArgumentParser([Own, kind][::order])
        own, args = parser.parse_args_into_dataclasses(["--save_last_ckpt", "true", "--use_cache", "false"])[::order]
        assert (own, args.save_last_ckpt) == (Own(True, False), False)
        alone = HfArgumentParser(kind)
        assert alone.parse_args_into_dataclasses(["--save_last_ckpt"])[0].save_last_ckpt
        assert alone.parse_dict({"save_last_ckpt": True})[0].save_last_ckpt


def test_old_spellings_parse():
    words = ["--evaluation_strategy", "epoch", "--use_lazy_mode", "--no_cuda", "--log_level", "error"]
    (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses(words)
    assert (args.eval_strategy, args.use_lazy_mode, args.use_cpu) == ("epoch", True, True)
    assert args.get_process_log_level() == logging.ERROR


def test_sharding_settings_come_in_each_form(tmp_path):
    content = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "fsdp_forward_prefetch": True}
    for config in (content, json.dumps(content), launching.write_json(tmp_path / "fsdp.json", content)):
        args = GaudiTrainingArguments(fsdp="shard_grad_op auto_wrap", fsdp_config=config)
        assert args.fsdp_config["auto_wrap_policy"] == "TRANSFORMER_BASED_WRAP"
        assert FsdpConfig.read(args, 2) == FsdpConfig(reshards_after_forward=False, forward_prefetch=True)
    assert not GaudiTrainingArguments(fsdp="").fsdp
    content = {"zero_optimization": {"stage": 2}}
    for config in (content, "zero2", launching.write_json(tmp_path / "zero.json", content)):
        assert ZeroConfig.read(GaudiTrainingArguments(deepspeed=config), 2).stage == 2
    assert content == {"zero_optimization": {"stage": 2}}


def test_the_stock_members_fit_the_commands_arguments_and_keep_secrets():
    class Mixed(StockMembers, TrainingArguments):
        pass

    args = Mixed(device="cpu", hub_token="a-long-secret", warmup_ratio=0.25, report_to=["none"])
    assert (args.n_gpu, args.project, args.get_warmup_steps(10)) == (0, "huggingface", 3)
    assert args.to_sanitized_dict()["report_to"] == "['none']"
    assert json.loads(args.to_json_string())["warmup_ratio"] == 0.25
    assert "a-long-secret" not in args.to_json_string()


FIRST = """
import pathlib, time
from gaudi_core import GaudiTrainingArguments
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import current_world

args = GaudiTrainingArguments(device="cpu")
for name in ("before", "after"):
    with args.main_process_first():
        if args.local_rank == 0:
            time.sleep(1)
            pathlib.Path(name).touch()
        assert pathlib.Path(name).exists()
    start_runtime(args)
    assert current_world().gather(args.process_index) == [0, 1]
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_the_others_wait_for_the_main_process_before_and_after_the_ranks_join(tmp_path):
    (tmp_path / "first.py").write_text(FIRST)
    launching.run([*launching.launcher("torchrun", 2), "first"], tmp_path)
    assert (tmp_path / "after").exists()


def test_a_script_keeps_its_own_flags_for_a_test_set():
    @dataclass
    class Data:
        test_file: str | None = None
        max_predict_samples: int | None = None

    parser = HfArgumentParser((Data, GaudiTrainingArguments))
    data, args = parser.parse_args_into_dataclasses(["--test_f", "rows.csv", "--max_predict_samples=3", "--do_p"])
    assert (data, args.do_predict) == (Data("rows.csv", 3), True)
    assert not hasattr(args, "test_file")

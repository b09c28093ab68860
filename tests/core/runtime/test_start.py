import json
import sys

import pytest

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import DeviceArguments, TrainingArguments
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import World, current_world
from tests.launching import run


def test_the_rank_is_fixed_when_the_runtime_starts(monkeypatch):
    start_runtime(TrainingArguments(device="cpu"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert current_world() == World()


def test_a_deepspeed_file_leaves_nothing_of_its_own_in_the_arguments():
    args = TrainingArguments(device="cpu", deepspeed="zero3")
    ZeroConfig.read(args, ranks=1)
    args.deepspeed = None
    assert json.loads(json.dumps(vars(args)))["deepspeed"] is None
    assert not start_runtime(args).shards_weights


def test_released_members_can_still_be_assigned():
    runtime = start_runtime(TrainingArguments(device="cpu"))
    zero = ZeroConfig("mine", {"zero_optimization": {"stage": 3}})
    runtime.kernels, runtime.zero, runtime.world = {"norm": "mine"}, zero, World()
    assert (runtime.record.kernels, runtime.record.zero, runtime.shards_weights) == ({"norm": "mine"}, zero, True)
    assert (runtime.kernels, runtime.world) == ({"norm": "mine"}, World())


def test_the_released_fall_back_announces_and_records(capsys):
    runtime = start_runtime(TrainingArguments(device="cpu"))
    runtime.fall_back("fast", "slow", "it is late")
    assert runtime.record.fallbacks == [{"wanted": "fast", "used": "slow", "reason": "it is late"}]
    assert "Using slow in place of fast: it is late." in capsys.readouterr().err


_JOIN = """
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.start import start_runtime

runtime = start_runtime(TrainingArguments(device="cpu"))
runtime.world.export(None)
runtime.join(ZeroConfig.read(TrainingArguments(device="cpu", deepspeed="zero3"), ranks=1), timeout=60)
import deepspeed

assert deepspeed.comm.is_initialized() and runtime.shards_weights
"""


@pytest.mark.slow
def test_the_released_join_starts_the_group_and_deepspeed(tmp_path):
    run([sys.executable, "-c", _JOIN], tmp_path)  # a process group would outlive the test


@pytest.mark.parametrize(
    ("args", "variables", "cause"),
    [
        (DeviceArguments(device="cpu"), {"RANK": "0"}, "this command runs in one process"),
        (TrainingArguments(device="cpu", world_size=4), {"RANK": "0"}, "is 4, but a launcher has started 2"),
        (TrainingArguments(device="cpu"), {"RANK": "first"}, "RANK is 'first', which is no count"),
        (TrainingArguments(device="cpu"), {"RANK": "2"}, "RANK is missing or too large"),
    ],
)
def test_a_launch_that_does_not_fit_the_command_is_refused(monkeypatch, args, variables, cause):
    for name, value in {"WORLD_SIZE": "2", **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=cause):
        start_runtime(args)


def test_use_deepspeed_without_a_file_says_that_nothing_is_sharded(capsys):
    assert start_runtime(TrainingArguments(device="cpu", use_deepspeed=True)).record.zero is None
    assert "nothing is sharded" in capsys.readouterr().err

import json

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.zero_config import ZeroConfig
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import World, current_world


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

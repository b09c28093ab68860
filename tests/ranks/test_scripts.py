"""Scripts through `GaudiTrainer` on two ranks, replicated and sharded, end where one process does."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gaudi_core.runtime.world import World, free_port
from tests import warm
from tests.changed_scripts import train
from tests.launching import run
from tests.support import CLOSE, Output, thorough

pytestmark = pytest.mark.slow

BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
CASES = {
    "adapter": {"changes": ["adapter", "summed loss"], "gradient_accumulation_steps": 2, "max_shapes": 2},
    "frozen": {"changes": ["frozen layer", "optimizer", "stopping"], "gradient_checkpointing": True, **BEST},
    "plain": {"changes": ["plain", "stream"]},
    "listener": {"changes": ["listener"], "eval_strategy": "epoch"},
}
SHARDS_WEIGHTS = [{"fsdp": "full_shard"}, {"deepspeed": "zero3"}]
SHARDING = [thorough(SHARDS_WEIGHTS[0]), SHARDS_WEIGHTS[1], thorough({"deepspeed": "zero2"}), thorough({})]


@pytest.mark.parametrize("sharding", SHARDING, ids=str)
def test_they_follow_one_process_and_resume(tmp_path, sharding):
    shared = {"device": "cpu", "save_steps": 1}
    cases = {name: each | shared | sharding | {"per_device_train_batch_size": 4} for name, each in CASES.items()}
    cases |= {f"{name} on": cases[name] | {"resume": f"{name}/checkpoint-1"} for name in CASES}
    cases["late"] = cases["adapter"] | {"evaluates_first": True}
    if sharding:
        cases["freezes"] = cases["plain"] | {"changes": ["freezes"]}
    words, port = warm.command([sys.executable, "-m", "tests.changed_scripts", json.dumps(cases)]), str(free_port())
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(
            lambda rank: run(words, tmp_path, MASTER_PORT=port, **World(rank, 2, rank, 2).variables()), range(2)
        )
    results = json.loads(first.stdout.splitlines()[-1])
    for name, options in CASES.items():
        alone = train(tmp_path / f"{name} alone", **options | shared)
        for each in (name, f"{name} on"):
            assert results[each]["losses"] == pytest.approx(alone["losses"], abs=1e-5), each
            assert results[each]["eval_loss"] == pytest.approx(alone["eval_loss"], abs=1e-5), each
            weights = (Output(tmp_path / folder).weights for folder in (each, f"{name} alone"))
            torch.testing.assert_close(*weights, **CLOSE[torch.float32])
    assert not sharding or "cannot be frozen" in results["freezes"]["refused"]
    shards_weights = sharding in SHARDS_WEIGHTS
    assert ("eval_on_start" in results["late"].get("refused", "")) == shards_weights

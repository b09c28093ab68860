"""Other optimizers, and a script's own, replicated and sharded: two ranks end where one process does."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gaudi_core.runtime.world import World, free_port
from tests import warm
from tests.launching import run
from tests.optimizing import train
from tests.support import CLOSE, Output, thorough

pytestmark = pytest.mark.slow

PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 1, "threshold": 0.9}}
CASES = {
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9", "watch": True},
    "rmsprop": {"optim": "rmsprop", "eval_strategy": "steps", **PLATEAU},
    "two rates": {"own": "two rates", "warmup_steps": 2},
    "one cycle": {"own": "one cycle"},
    "milestones": {"own": "milestones"},
    "handed back": {"own": "handed back"},
    "bf16": {"bf16": ["body", "norm", "head"]},
    "adagrad": {"own": "adagrad"},
    "adafactor": {"optim": "adafactor"},
}


@pytest.mark.parametrize(
    "sharding",
    [{"fsdp": ["full_shard"]}, *map(thorough, [{}, {"deepspeed": "zero2"}, {"deepspeed": "zero3"}])],
    ids=str,
)
def test_they_follow_one_process_and_resume_exactly_or_are_refused(tmp_path, sharding):
    refused = ({"adafactor": "Adafactor"} if sharding else {}) | (
        {"adagrad": "Adagrad"} if "deepspeed" in sharding else {}
    )
    cases = {name: options | sharding for name, options in CASES.items()}
    cases |= {f"{name} on": cases[name] | {"resume": f"{name}/checkpoint-3"} for name in CASES if name not in refused}
    words, port = warm.command([sys.executable, "-m", "tests.optimizing", json.dumps(cases)]), str(free_port())
    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(
            lambda rank: run(words, tmp_path, MASTER_PORT=port, **World(rank, 2, rank, 2).variables()), range(2)
        )
    results = json.loads(first.stdout.splitlines()[-1])
    assert "Warning" not in first.stderr
    for name, options in CASES.items():
        if name in refused:
            assert results[name].startswith(f"{refused[name]} is not supported under")
            continue
        weights, facts = train(tmp_path / f"{name} alone", **options)
        assert (results[name]["rates"], results[name]["entered"]) == (facts["rates"], facts["entered"]), name
        close = CLOSE[torch.bfloat16 if name == "bf16" else torch.float32]
        torch.testing.assert_close(Output(tmp_path / name).weights, weights, check_dtype=False, **close)
        torch.testing.assert_close(
            Output(tmp_path / f"{name} on").weights, Output(tmp_path / name).weights, rtol=0, atol=0
        )

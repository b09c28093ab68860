"""Other optimizers, and a script's own, on the simulated Gaudi: as on the CPU, and static or said not to be."""

import json
import sys

import pytest
import torch

from gaudi_core.runtime.world import World, free_port
from tests.optimizing import train
from tests.simulation import Running, simulated, static_faults
from tests.support import CLOSE, Output, thorough

pytestmark = simulated

MODES = {"lazy": {"use_lazy_mode": True}, "compile": {}}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 1, "threshold": 0.9}}
STATIC = {
    "adamw": {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}},
    "handed back": {"own": "handed back", "watch": True},
    "two rates": {"own": "two rates"},
    "fused": {"own": "fused"},
    "rmsprop": {"optim": "rmsprop", "optim_args": "momentum=0.5"},
    "sgd": {"optim": "sgd", "optim_args": "momentum=0.9"},
}
CHANGING = {
    "adagrad": {"own": "adagrad"},
    "adafactor": {"optim": "adafactor"},
    "milestones": {"own": "milestones"},
    "one cycle": {"own": "one cycle"},
}
OTHERS = {
    "plateau": {"eval_strategy": "steps", **PLATEAU},
    "own plateau": {"eval_strategy": "steps", "own": "plateau"},
    "bf16": {"bf16": ["body", "norm", "head"]},
    "bf16 head": {"bf16": ["head"]},
}


def simulate(folder, mode, cases, ranks=1):
    cases = {f"../{name}": options | {"device": "hpu"} | MODES[mode] for name, options in cases.items()}
    words = [sys.executable, "-m", "tests.optimizing", json.dumps(cases)]
    shared = {"PT_HPU_LAZY_MODE": str(int(mode == "lazy")), "MASTER_PORT": str(free_port())}
    places = [World(rank, ranks, rank, ranks).variables() for rank in range(ranks)] if ranks > 1 else [{}]
    runs = [Running(folder / str(rank), words, **shared, **place) for rank, place in enumerate(places)]
    simulation, *_ = [run.result() for run in runs]
    results = json.loads(simulation.stdout.splitlines()[-1])
    return simulation, {name.removeprefix("../"): each for name, each in results.items()}


@pytest.mark.parametrize("mode", ["lazy", thorough("compile")])
def test_they_follow_the_cpu_and_resume_exactly(tmp_path, mode):
    # Gaudi's AdamW adds its epsilon elsewhere.
    cases = {name: options | {"adam_epsilon": 1e-12} for name, options in (STATIC | CHANGING | OTHERS).items()}
    resumed = {f"{name} on": options | {"resume": f"../{name}/checkpoint-3"} for name, options in cases.items()}
    _, results = simulate(tmp_path, mode, cases | resumed)
    for name, options in cases.items():
        weights, facts = train(tmp_path / f"{name} on the CPU", **options)
        assert (results[name]["rates"], results[name]["entered"]) == (facts["rates"], facts["entered"]), name
        assert len(results[name]["fallbacks"]) == (name in CHANGING), name
        there = Output(tmp_path / name).weights
        torch.testing.assert_close(there, weights, **CLOSE[torch.bfloat16 if "bf16" in name else torch.float32])
        torch.testing.assert_close(Output(tmp_path / f"{name} on").weights, there, rtol=0, atol=0)
    assert {results[name]["kernel"] for name in ("adamw", "handed back", "bf16 head")} == {"FusedAdamW"}


@pytest.mark.parametrize("mode", ["compile", thorough("lazy")])
@pytest.mark.parametrize("case", [each if each == "two rates" else thorough(each) for each in STATIC])
def test_a_changing_rate_compiles_nothing_and_waits_for_nothing(tmp_path, mode, case):
    flags = {"max_steps": 12, "warmup_steps": 4, "logging_steps": 20, "save_strategy": "no"}
    simulation, _ = simulate(tmp_path, mode, {case: STATIC[case] | flags})
    assert static_faults(simulation) == []
    # The second update finds the state made, and a lazy graph counts where it is launched, which is after `step`.
    assert not any(simulation.each_step("new_graphs")[3 if mode == "lazy" else 2 :])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "sharding", [{"fsdp": ["full_shard"]}, {"deepspeed": "zero2"}, {"deepspeed": "zero3"}], ids=str
)
def test_two_sharded_ranks_follow_the_cpu_and_resume_exactly(tmp_path, sharding):
    plain = {name: options | {"adam_epsilon": 1e-12} for name, options in STATIC.items()}
    cases = {name: options | sharding for name, options in plain.items()}
    resumed = {f"{name} on": options | {"resume": f"../{name}/checkpoint-3"} for name, options in cases.items()}
    _, results = simulate(tmp_path, "compile", cases | resumed, ranks=2)
    for name, options in plain.items():
        weights, facts = train(tmp_path / f"{name} on the CPU", **options)
        assert results[name]["rates"] == facts["rates"], name
        there = Output(tmp_path / name).weights
        torch.testing.assert_close(there, weights, **CLOSE[torch.float32])
        torch.testing.assert_close(Output(tmp_path / f"{name} on").weights, there, rtol=0, atol=0)

"""A script's decoder on the packed path, on the simulated Gaudi."""

import json
import sys

import pytest

from tests import causal_scripts
from tests.simulation import LOGGING_STEPS, Running, simulated, static_faults
from tests.support import Output, thorough

pytestmark = simulated

MODES = {"compile": {}, "lazy": {}, "graphs": {"use_hpu_graphs_for_training": True}}


def simulate(folder, mode, **options):
    options |= {"device": "hpu", **MODES[mode]}
    command = [sys.executable, "-m", "tests.causal_scripts", json.dumps(options)]
    simulation = Running(folder, command, PT_HPU_LAZY_MODE=str(int(mode != "compile"))).result()
    return simulation, Output(folder / "out")


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("lazy", {"auto_find_batch_size": True}),
        thorough("compile", {"auto_find_batch_size": True}),
        thorough("compile", {"gradient_checkpointing": True, "use_regional_compilation": True}),
        thorough("graphs", {"auto_find_batch_size": True}),
    ],
)
def test_it_is_static_and_gives_the_losses_of_the_stock_pass_on_a_cpu(tmp_path, mode, options):
    options = options | {"max_steps": 60, "logging_steps": LOGGING_STEPS, "count": 200, "adam_epsilon": 1e-12}
    simulation, output = simulate(tmp_path, mode, **options)
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert (output.run["kernels"]["forward"], output.run["kernels"]["attention"]) == ("packed", "FusedSDPA")
    causal_scripts.train(tmp_path / "cpu", **options, use_packed_path=False)
    for name in ("loss", "eval_loss"):
        assert output.logged(name) == pytest.approx(Output(tmp_path / "cpu").logged(name), abs=1e-4)

"""optimum-habana's own trainer, from the folder that OPTIMUM_HABANA names. docs/simulator.md says how to make one."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.launching import environment
from tests.simulation import Running, simulated

FOLDER = os.environ.get("OPTIMUM_HABANA")
pytestmark = [*simulated, pytest.mark.skipif(not FOLDER, reason="OPTIMUM_HABANA names no folder that holds it")]


def test_its_trainer_learns_in_lazy_and_compile_mode(tmp_path):
    paths = os.pathsep.join([str(Path(FOLDER).resolve()), environment()["PYTHONPATH"]])
    script, jobs, losses = Path(__file__).with_name("optimum_job.py"), ["vit", "wav2vec2", "lora"], {}
    for mode, lazy in (("lazy", "1"), ("compile", "0")):
        command = [sys.executable, script, mode, *jobs]
        simulation = Running(tmp_path / mode, command, cold=True, PYTHONPATH=paths, PT_HPU_LAZY_MODE=lazy).result()
        assert (simulation.report["mode"], simulation.report["missing_mark_steps"]) == (mode, [])
        assert "Exception ignored" not in simulation.stderr
        losses[mode] = json.loads((tmp_path / mode / "losses.json").read_text())
        for job in jobs:
            assert losses[mode][job][-1] < losses[mode][job][0] - 0.01, (mode, job)
    for job in ("vit", "lora"):  # which draw no dropout masks
        assert losses["compile"][job] == pytest.approx(losses["lazy"][job], rel=0.02)

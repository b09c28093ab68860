"""optimum-habana's own trainer, from the folder that OPTIMUM_HABANA names. `make bench-sim` installs one."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from bench import sim, synthetic
from tests.simulation import simulated

FOLDER = os.environ.get("OPTIMUM_HABANA")
pytestmark = [*simulated, pytest.mark.skipif(not FOLDER, reason="OPTIMUM_HABANA names no folder that holds it")]


@pytest.mark.parametrize("name", ["vit", "classify", "lora"])
def test_its_trainer_learns_in_lazy_and_compile_mode(tmp_path, name):
    job = replace(synthetic.write_job(name, tmp_path / "job", "tiny"), steps=12)
    for mode in ("lazy", "compile"):
        log = tmp_path / f"{mode}.log"
        assert sim.count(job, mode, Path(FOLDER), log)
        report = json.loads(log.with_suffix(".json").read_text())
        assert (report["mode"], report["missing_mark_steps"]) == (mode, [])
        first, mean = next(
            json.loads(line) for line in log.read_text().splitlines() if line[:1] == "[" and line[-1] == "]"
        )
        assert mean < first

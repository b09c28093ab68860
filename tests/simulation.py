"""Running commands under gaudi-sim, and what "static" means for their reports."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests import warm

ROOT = Path(__file__).parents[1]
LOGGING_STEPS = 20
MODES = {
    "lazy": ["--use_lazy_mode", "--pipelining_fwd_bwd"],
    "graphs": ["--use_hpu_graphs_for_training", "--use_hpu_graphs_for_inference"],
    "eager": ["--use_lazy_mode=False"],
    "compile": [],
}
# Compiled calls in an update: unpacking the batch, clipping and counting, and then the model's own.
AROUND_THE_MODEL = 3
WHOLE = AROUND_THE_MODEL + 2
SIXTY_STEPS = ["--do_train", "--do_eval", "--max_steps=60", f"--logging_steps={LOGGING_STEPS}"]

# Runs the command with some code of a test's own first. That code may import torch only inside `after_start`.
DRIVER = """
import sys
from gaudi_core.recipes import program
from gaudi_{package} import cli

def after_start(): pass
{patch}
def start_runtime(args, start=program.start_runtime):
    runtime = start(args)
    after_start()
    return runtime

program.start_runtime = start_runtime
sys.exit(cli.main(sys.argv[1:]))
"""

simulated = [
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.__version__ < "2.13" or hasattr(torch, "hpu"), reason="gaudi-sim needs a stock torch 2.13"
    ),
]


@dataclass
class Simulation:
    report: dict
    stdout: str
    stderr: str

    def each_step(self, key):
        return [step[key] for step in self.report["steps"]]

    def later(self, key):
        """The distinct counts in the steps after the first."""
        return {step[key] for step in self.report["work"][1:]}

    @property
    def compiled_calls(self):
        return set(self.report["compiled_calls"][2:])


class Running:
    """Started at once, so that several can run side by side. Only a `cold` one does its own imports."""

    def __init__(self, folder, command, card="gaudi2", cold=False, **variables):
        command = command if cold else warm.command(command)
        folder.mkdir(parents=True, exist_ok=True)
        self.report = folder / "report.json"
        words = [sys.executable, "-m", "gaudi_sim", "--card", card, "--report", self.report, "--", *command]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PT_")}
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        environment = inherited | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | variables
        self.logs = folder / "stdout.txt", folder / "stderr.txt"
        with self.logs[0].open("w") as stdout, self.logs[1].open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, words)), cwd=folder, env=environment, stdout=stdout, stderr=stderr
            )

    def result(self, code=0):
        self.process.wait()
        stdout, stderr = (log.read_text() for log in self.logs)
        assert self.process.returncode == code, stdout[-6000:] + stderr[-6000:]
        return Simulation(json.loads(self.report.read_text()), stdout, stderr)


def start_script(folder, source, *arguments, lazy=True, **options):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "script.py").write_text(textwrap.dedent(source))
    return Running(folder, [sys.executable, "script.py", *arguments], PT_HPU_LAZY_MODE=str(int(lazy)), **options)


def run_script(folder, source, *arguments, code=0, **options):
    return start_script(folder, source, *arguments, **options).result(code)


def static_faults(simulation):
    """The ways in which a run with `--logging_steps 20` is not static, by its report alone."""
    graphs, syncs = simulation.each_step("new_graphs"), simulation.each_step("host_syncs")
    faults = []
    if sum(map(bool, graphs)) > 6:
        faults.append("over 6 steps compile")
    # A log line follows optimizer.step(), and so belongs to the next entry.
    if any(count for steps_before, count in enumerate(syncs) if steps_before % LOGGING_STEPS):
        faults.append("a step waits for the device")
    if any(simulation.later("blocking_copies")):
        faults.append("a copy blocks")
    if simulation.report["missing_mark_steps"]:
        faults.append("a mark_step is missing")
    if simulation.report["cpu_fallbacks"]:
        faults.append("an op falls back to the CPU")
    if simulation.report["doubts"]:
        faults.append("an op is in doubt")
    return faults

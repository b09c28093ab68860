import sys

import pytest

from tests.simulation import Running
from tests.support import Output

# Runs the command with some code of a test's own first. That code may import torch only inside `after_start`.
DRIVER = """
import sys
from gaudi_audio import cli

def after_start(): pass
{}
def start_runtime(args, start=cli.start_runtime):
    runtime = start(args)
    after_start()
    return runtime

cli.start_runtime = start_runtime
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def on_hpu(tiny_model, sounds, tmp_path):
    """Starts a run, and returns the function that waits for its simulation and output."""

    def start(name, *flags, command="classify", data=sounds, patch=None, **variables):
        program = ["gaudi-audio"] if patch is None else [sys.executable, "-c", DRIVER.format(patch)]
        words = [command, "--use_habana", "--model_name_or_path", tiny_model, "--output_dir=out", "--report_to=none"]
        words += ["--train_dir", data / "train", "--validation_dir", data / "test", "--learning_rate=1e-3", *flags]
        running = Running(tmp_path / name, [*program, *words], **variables)
        return lambda code=0: (running.result(code), Output(tmp_path / name / "out"))

    return start

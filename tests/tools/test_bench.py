import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_both_sides_run_and_the_ratio_is_printed(sounds, tiny_model, tmp_path):
    (tmp_path / "spoken-digits").symlink_to(sounds)
    command = [sys.executable, "-m", "bench", "--data", tmp_path, "--model", tiny_model, "--epochs", "2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "tools")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^(stock Trainer|gaudi-audio) .* s .* GB", result.stdout, re.MULTILINE)) == 2
    assert re.search(r"Speed: [\d.]+x stock. Peak memory: [\d.]+x stock.", result.stdout)

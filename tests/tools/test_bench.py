import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write_recognizer


@pytest.mark.slow
def test_both_sides_run_and_the_ratio_is_printed(sounds, speech, tmp_path):
    (tmp_path / "spoken-digits").symlink_to(sounds)
    (tmp_path / "read-speech").symlink_to(speech / "train")
    model = write_recognizer(tmp_path / "model", "ДОМ")
    command = [sys.executable, "-m", "bench", "--data", tmp_path, "--model", model, "--epochs", "2"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "tools")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"^(stock Trainer|gaudi-audio) .* s .* GB", result.stdout, re.MULTILINE)) == 4
    assert re.search(r"Speed: [\d.]+x stock. Peak memory: [\d.]+x stock.", result.stdout)

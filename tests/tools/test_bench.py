import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.llamas import make_rows, write_rows
from tests.support import write_recognizer

pytestmark = pytest.mark.slow


def bench(module, *words):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "tools")}
    result = subprocess.run([sys.executable, "-m", module, *words], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "job", [*(pytest.param(job, marks=pytest.mark.thorough) for job in ("classify", "asr", "vit")), "lora"]
)
def test_both_sides_run_and_the_ratio_is_printed(sounds, speech, images, tiny_vit, tiny_llama, tmp_path, job):
    for name, folder in {"spoken-digits": sounds, "read-speech": speech / "train", "cifar10-small": images}.items():
        (tmp_path / name).symlink_to(folder)
    write_rows(tmp_path / "code-alpaca-2k.json", make_rows(100, seed=0))
    model = {"vit": tiny_vit, "lora": tiny_llama}.get(job) or write_recognizer(tmp_path / "model", "ДОМ")
    table = bench("bench", "--data", tmp_path, "--jobs", job, "--model", model, "--steps=2")
    qualities = re.findall(r"^(?:stock Trainer|gaudi-\w+) .* s .* GB +([\d.]+)$", table, re.MULTILINE)
    assert len(qualities) == 2
    assert re.search(r"Speed: [\d.]+x stock. Peak memory: [\d.]+x stock.", table)
    if job == "lora":  # both have hardly trained, so they must score the same tokens
        assert float(qualities[0]) == pytest.approx(float(qualities[1]), rel=0.01)


@pytest.mark.thorough
def test_the_image_pipelines_run():
    assert len(re.findall(r"KB .* [\d.]+x$", bench("bench.images", "--crops=1"), re.MULTILINE)) == 3

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_environment_sees_gaudis_torch_and_numpy_and_pip_is_held_to_them(tmp_path):
    software = tmp_path / "gaudi"
    (software / "habana_frameworks").mkdir(parents=True)
    (software / "torch-2.7.1+hpu.1.dist-info").mkdir()
    (software / "torch-2.7.1+hpu.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.7.1+hpu.1\n")
    (tmp_path / "system" / "numpy-1.26.4.dist-info").mkdir(parents=True)
    (tmp_path / "system" / "numpy-1.26.4.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 1.26.4\n")
    venv.create(tmp_path / "venv", symlinks=True)

    share = "import install, pathlib; print(*install.share_gaudi_software(pathlib.Path('venv')))"
    paths = os.pathsep.join([str(software), str(tmp_path / "system"), str(Path(__file__).parents[2] / "tools")])
    printed = subprocess.check_output([sys.executable, "-c", share], cwd=tmp_path, env={"PYTHONPATH": paths}, text=True)
    assert printed.splitlines()[-1] == "--constraint venv/constraints.txt"
    assert (tmp_path / "venv" / "constraints.txt").read_text() == "torch==2.7.1+hpu.1\nnumpy==1.26.4\n"

    look = "import habana_frameworks, importlib.metadata as m; print(m.version('torch'), m.version('numpy'))"
    seen = subprocess.check_output([tmp_path / "venv/bin/python", "-c", look], env={}, text=True)
    assert seen == "2.7.1+hpu.1 1.26.4\n"

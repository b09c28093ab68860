import sys
import zipfile

import pytest

from bench import hardware
from gaudi_core.config.parsing import parse
from tests import public_api
from tests.simulation import ROOT, Running, simulated


@pytest.mark.parametrize("mode", hardware.MODES)
def test_every_command_parses_and_asks_for_its_mode(mode, tmp_path):
    for package, command, *flags in hardware.commands(list(hardware.JOBS), mode, tmp_path).values():
        arguments = public_api.commands(package)[f"{package.replace('_', '-')} {command}"]
        assert parse(arguments, flags, package).lazy == (mode == "lazy")


@pytest.mark.thorough
@simulated[0]
@simulated[1]
def test_it_goes_on_after_a_failure_and_writes_one_file(tiny_vit, images, tmp_path):
    job = f"gaudi_vision classify --model_name {tiny_vit} --train_dir {images / 'train'} --max_steps 10"
    jobs = {
        "broken": ("gaudi_vision classify --train_dir nowhere", ""),
        "tiny": (job, "--use_hpu_graphs_for_inference"),
    }
    script = f"import sys; sys.path.append({str(ROOT / 'tools')!r}); from bench import hardware; "
    Running(tmp_path, [sys.executable, "-c", f"{script}hardware.JOBS = {jobs}; sys.exit(hardware.main())"]).result(1)
    with zipfile.ZipFile(tmp_path / "check" / "gaudi-check.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert [line.partition(",")[0] for line in files["summary.txt"].splitlines()] == [
        *(
            f"{name}-{mode}: {outcome}"
            for mode in hardware.MODES
            for name, outcome in (("doctor", "ok"), ("broken", "FAILED with exit code 2"), ("tiny", "ok"))
        ),
        "report: ok",
    ]
    assert "nowhere" in files["broken-lazy.log"]
    assert all(part in files["report.html"] for part in ("tiny-compile", "tiny-lazy", "bridge.compilations"))

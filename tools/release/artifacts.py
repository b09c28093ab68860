"""Building a package's sdist and wheel, and trying them where nothing of the checkout can be imported."""

import os
import shutil
import sys
import venv
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from release.packages import CORE, Package, ReleaseError, run

# What shows that a package without a demo works.
_TRIALS = {
    CORE: ["doctor", "--device", "cpu"],
    "gaudi-sim": ["--", "python", "-c", "import torch; print(torch.ones(2, device='hpu').sum())"],
    "gaudi-report": ["html", "results.json"],
}


def export(package: Package, revision: str, folder: Path) -> Package:
    """A copy with only what git has at `revision`."""
    folder.mkdir(parents=True)
    run("git", "archive", "--output", folder / "files.zip", revision, package.path, folder=package.root)
    shutil.unpack_archive(folder / "files.zip", folder)
    return Package(folder, package.path)


def build(package: Package) -> tuple[Path, Path]:
    """The sdist, and a wheel that is built from it, so that trying the wheel tries both."""
    dist = package.root / "dist"

    def hatch(target: str, source: Path, suffix: str) -> Path:
        run(sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", dist, folder=source)
        return next(dist.glob(f"*{suffix}"))

    sdist = hatch("sdist", package.root / package.path, ".tar.gz")
    run("tar", "-xf", sdist, folder=package.root)
    wheel = hatch("wheel", package.root / sdist.name.removesuffix(".tar.gz"), ".whl")
    with zipfile.ZipFile(wheel) as archive:
        if strays := [name for name in archive.namelist() if not name.startswith(package.name.replace("-", "_"))]:
            raise ReleaseError(f"{wheel.name} holds {strays[0]}, which is outside the package. Leave it out.")
    return sdist, wheel


def try_out(package: Package, wheels: Sequence[Path], folder: Path) -> str:
    """Install the wheels in a new environment in `folder`, and run the package's demo there. Returns its output."""
    scripts = folder / "environment" / "bin"
    venv.create(scripts.parent, symlinks=True)
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    clean["PATH"] = os.pathsep.join([str(scripts), os.environ["PATH"]])
    install = [sys.executable, "-m", "pip", "--python", str(scripts / "python"), "install", "--quiet", "--no-compile"]
    run(*install, *_torch_pins(package), *wheels, folder=folder, environment=clean)
    (folder / "results.json").write_text('{"eval_loss": 1.0}')
    return run(scripts / package.name, *_TRIALS.get(package.name, ["demo"]), folder=folder, environment=clean)


def _torch_pins(package: Package) -> list[str]:
    """The development environment's torch, since a package itself never pins one."""
    if package.requirement("torch") is None and package.requirement(CORE) is None:
        return []
    workspace: Any = tomlkit.parse((package.root / "pyproject.toml").read_text(encoding="utf-8"))
    return list(workspace["dependency-groups"]["torch"])

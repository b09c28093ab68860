"""Make the project's virtual environment: `python tools/install.py VENV PIP_ARGUMENT...`.

The Gaudi bridge refuses any torch but its own. Where this Python has the bridge, the environment
sees this Python's packages and pip is held to its torch and NumPy. Elsewhere it gets the pinned torch.
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
import venv
from itertools import islice
from pathlib import Path


def share_gaudi_software(environment: Path) -> list[str]:
    """Let the environment import the bridge, its torch and its NumPy. Returns the pip options that protect them."""
    bridge = importlib.util.find_spec("habana_frameworks")
    if bridge is None:
        return []
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"{sys.executable} has Intel's Gaudi software but no torch. Install the torch of that release first.")
    folders = {Path(folder).parent for folder in bridge.submodule_search_locations or []}
    kept = [torch, *islice(importlib.metadata.distributions(name="numpy"), 1)]
    folders |= {Path(str(each.locate_file(""))) for each in kept}
    # Unlike --system-site-packages, this also works when the Gaudi software is itself in a virtual environment.
    site_packages = next(environment.glob("lib/python*/site-packages"))
    lines = [f"import site; site.addsitedir({str(folder)!r})\n" for folder in sorted(folders)]
    (site_packages / "gaudi-software.pth").write_text("".join(lines))
    constraints = environment / "constraints.txt"
    constraints.write_text("".join(f"{each.name}=={each.version}\n" for each in kept))
    print(f"Using torch {torch.version} from Intel's Gaudi software", flush=True)
    return ["--constraint", str(constraints)]


def main(environment: Path, requirements: list[str]) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - runs before anything has checked requires-python
        sys.exit(f"Python 3.10 or newer is needed, and {sys.executable} is older. Try: make PYTHON=python3.12")
    if not (environment / "bin" / "pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)

    def pip_install(*arguments: str) -> None:
        print("Installing", *arguments, flush=True)
        command = [str(environment / "bin" / "python"), "-m", "pip", "install", "--quiet", *arguments]
        if code := subprocess.run(command, check=False).returncode:
            sys.exit(code)

    pip_install("pip>=25.1")  # the first with --group
    keep_torch = share_gaudi_software(environment)
    if not keep_torch:
        pip_install("--group", "torch")
    pip_install(*keep_torch, *requirements)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

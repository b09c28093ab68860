"""The `gaudi-sim` command. It never imports torch: the simulation happens in the command's own processes."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gaudi_sim.report import choose_report, summarize
from gaudi_sim.settings import CARD_VARIABLE, REPORTS_VARIABLE

_VERSION = "1.24.0+simulated"
_PLUGIN = f"habana_torch_plugin-{_VERSION}.dist-info"
_SITE_FILES = {
    "habana_frameworks/__init__.py": "",
    "habana_frameworks/torch/__init__.py": "import gaudi_sim.loading\ngaudi_sim.loading.load_bridge()\n",
    f"{_PLUGIN}/METADATA": f"Metadata-Version: 2.1\nName: habana-torch-plugin\nVersion: {_VERSION}\n",
    f"{_PLUGIN}/entry_points.txt": "[torch.backends]\nhpu = gaudi_sim.loading:autoload\n"
    "[torch_dynamo_backends]\nhpu_backend = gaudi_sim.compiler:hpu_backend\n",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gaudi-sim",
        usage="gaudi-sim [--card gaudi2|gaudi3] [--report FILE] -- COMMAND...",
        description="Run a Python command and its child processes on a simulated Gaudi. It counts graphs and host "
        "syncs, and says nothing about a card's speed.",
    )
    parser.add_argument(
        "--card", choices=("gaudi2", "gaudi3"), default="gaudi2", help="the card to simulate (default: gaudi2)"
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the counts of each optimizer step as JSON")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command to run, such as `python train.py`"
    )
    return parser


def main(words: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(words)
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("name a command, as in: gaudi-sim -- python train.py")
    if args.report and (args.report.is_dir() or not os.access(args.report.parent, os.W_OK)):
        parser.error(f"cannot write {args.report}. Name a file in a folder that exists.")
    if importlib.util.find_spec("habana_frameworks"):
        parser.error("this Python already has habana_frameworks. Use an environment without Intel's Gaudi software.")

    with tempfile.TemporaryDirectory(prefix="gaudi-sim-") as folder:
        try:
            code = _run(command, _environment(Path(folder), args.card))
        except OSError as error:
            parser.error(f"cannot run {command[0]}: {error.strerror}. For a script, write: python {command[0]}")
        report = choose_report(Path(folder, "reports"), args.card)
    print(summarize(report), file=sys.stderr)
    if args.report:
        args.report.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return code


def _environment(folder: Path, card: str) -> dict[str, str]:
    """Lay out a `habana_frameworks` that exists only for this run, also for a Python of another environment."""
    site = folder / "site"
    for name, content in _SITE_FILES.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(content)
    (site / "gaudi_sim").symlink_to(Path(__file__).parent)
    (folder / "reports").mkdir()
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        # So that the scripts beside gaudi-sim are found in an environment that is not activated.
        "PATH": os.pathsep.join(filter(None, [os.environ.get("PATH"), str(Path(sys.executable).parent)])),
        CARD_VARIABLE: card,
        REPORTS_VARIABLE: str(folder / "reports"),
    }


def _run(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as process:
        # A terminal sends Ctrl-C to the command too. A termination has to be passed on.
        earlier = {
            signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number)),
        }
        code = process.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return code if code >= 0 else 128 - code

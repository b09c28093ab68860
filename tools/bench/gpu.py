"""Time whole runs and steady steps on a GPU against the stock Trainer, and profile ours. It needs no downloads."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench import gpu_sides, synthetic
from bench.gpu_sides import Setting, Timing
from bench.turns import kill_with_children

JOBS = ("classify", "asr", "whisper", "lora", "vit", "swin")
OUR_FLAGS = {"ours": ("--cuda_graphs",), "ours-plain": (), "ours-compiled": ("--cuda_graphs", "--torch_compile")}
PEERS = ("stock", "stock-compiled")
_PRELOADED = [f"bench.{name}" for name in ("gpu_sides", "synthetic", "stock_whisper", "stock_llm", "stock_vision")]

Outcome = Timing | str
"""Or why there is none."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench.gpu", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--sides", nargs="+", choices=[*OUR_FLAGS, *PEERS], default=["ours", "ours-plain", *PEERS])
    parser.add_argument("--steady_steps", type=int, default=60, help="updates that are timed after the job's own")
    parser.add_argument("--limit", type=float, default=500, help="seconds after which no side goes on")
    parser.add_argument("--compile_limit", type=float, default=210, help="seconds for the compiled peers' whole runs")
    parser.add_argument("--output_dir", type=Path, default=Path("out-bench-gpu"), help="for profiles and logs")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the benchmark out")
    parser.add_argument("--tiny", action="store_true", help="tiny models, for the same purpose")
    return parser


class Child:
    """A fork of a process that has done the imports and has not touched the device."""

    def __init__(self, log: Path, work: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self._log, self._process = log, context.Process(target=gpu_sides.serve, args=(work, arguments, log, theirs))
        self._process.start()
        theirs.close()

    def receive(self, deadline: float) -> Any:
        """Its next message. Without one in time it is stopped. Raises `ChildProcessError`."""
        try:
            if self.pipe.poll(max(0, deadline - time.monotonic())):
                return self.pipe.recv()
        except EOFError:
            raise ChildProcessError(f"failed, see {self._log}") from None
        self.stop()
        raise ChildProcessError("did not finish in its time limit")

    def result(self, deadline: float) -> Any:
        result = self.receive(deadline)
        self.stop()
        return result

    def stop(self) -> None:
        if self._process.pid and self._process.is_alive():
            kill_with_children(self._process.pid)
        self._process.join()


def _attempt(step: Callable[[float], Any], deadline: float) -> Any:
    try:
        return step(deadline)
    except ChildProcessError as error:
        return str(error)


def measure(args: argparse.Namespace, scratch: Path, deadline: float) -> dict[str, dict[str, Outcome]]:
    out = args.output_dir
    machine = Child(out / "machine.log", gpu_sides.describe_machine, args.device, args.precision)
    size = "tiny" if args.tiny else "real"
    writers = {job: Child(out / f"{job}.log", synthetic.write_job, job, scratch / job, size) for job in args.jobs}
    jobs = {name: writer.result(deadline) for name, writer in writers.items()}
    print(machine.result(deadline), flush=True)

    def start(name: str, side: str) -> Child:
        setting = Setting(jobs[name], args.device, args.precision, args.steady_steps, scratch / name / side)
        log, profile = out / f"{name}-{side}.log", out / f"{name}-profile.txt" if side == "ours" else None
        if side in OUR_FLAGS:
            return Child(log, gpu_sides.ours, setting, profile, *OUR_FLAGS[side])
        return Child(log, gpu_sides.stock if side == "stock" else gpu_sides.compiled, setting)

    outcomes: dict[str, dict[str, Outcome]] = {name: {} for name in jobs}

    def record(name: str, side: str, outcome: Outcome) -> None:
        outcomes[name][side] = outcome
        print(f"bench: {name:<10}{_row(side, outcome)}", file=sys.stderr, flush=True)

    for name in jobs:
        for side in (side for side in args.sides if side != "stock-compiled"):
            record(name, side, _attempt(start(name, side).result, deadline))
    compiling = {name: start(name, "stock-compiled") for name in jobs if "stock-compiled" in args.sides}
    compile_deadline = min(deadline, time.monotonic() + args.compile_limit)
    for name, ready in [(name, _attempt(child.receive, compile_deadline)) for name, child in compiling.items()]:
        if ready is True:
            compiling[name].pipe.send(True)
        record(name, "stock-compiled", _attempt(compiling[name].result, deadline) if ready is True else ready)
    return outcomes


def _row(side: str, outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return f"{side:<18}{outcome}"
    whole, step, memory, notes = outcome
    return "\n  ".join([f"{side:<18}{whole:>9.2f} s{1000 * step:>11.1f} ms{memory:>12.2f} GB", *notes])


def print_table(name: str, sides: dict[str, Outcome]) -> None:
    print(f"\n{name:<18}{'whole run':>11}{'steady step':>14}{'peak reserved':>15}")
    print(*map(_row, sides, sides.values()), sep="\n")
    ours, peers = sides.get("ours"), [each for side in PEERS if isinstance(each := sides.get(side), Timing)]
    if isinstance(ours, Timing) and peers:
        whole = min(each.whole_seconds for each in peers) / ours.whole_seconds
        steady = min(each.step_seconds for each in peers) / ours.step_seconds
        print(f"Against the faster peer: {whole:.2f}x for the whole run, {steady:.2f}x in steady state")


def main(words: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(words)
    if args.steady_steps < 1:
        parser.error("--steady_steps must be at least 1.")
    deadline = time.monotonic() + args.limit
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else an import that looks for a GPU spoils CUDA for the forks
    multiprocessing.set_forkserver_preload([*_PRELOADED, "transformers.trainer"])
    with tempfile.TemporaryDirectory(dir=args.output_dir) as scratch:
        try:
            outcomes = measure(args, Path(scratch), deadline)
        except ChildProcessError as error:
            sys.exit(f"The preparation {error}.")
    for name, sides in outcomes.items():
        print_table(name, sides)
    print(f"\nProfiles and logs are in {args.output_dir}")
    missing = (side for sides in outcomes.values() for side, outcome in sides.items() if isinstance(outcome, str))
    return int(any(side != "stock-compiled" for side in missing))


if __name__ == "__main__":
    sys.exit(main())

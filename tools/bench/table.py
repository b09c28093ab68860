"""Printing one job's outcome."""

import math
from collections.abc import Mapping, Sequence
from operator import truediv
from statistics import mean, median

from bench.contest import COMPILED, OURS, STOCK, TUNED, Measurement, Outcome
from bench.jobs import Job

_WARM_UP = 2


def print_table(name: str, job: Job, outcome: Outcome) -> None:
    run, sides = outcome.run, outcome.sides
    length = f"{job.steps} steps" if job.steps > 0 else f"{job.epochs:g} epochs"
    print(f"\n{name}: {job.model}, batch {job.batch_size}, {length}, all in {run['precision']}")
    print(run["device_name"], *(f"{package} {version}" for package, version in run["versions"].items()), sep=", ")
    for fallback in run["fallbacks"]:
        print("Used {used} in place of {wanted}: {reason}".format(**fallback))
    tuning = ", ".join(f"{key}={value}" for key, value in outcome.tuning.items())
    print(f"Tuned peer: {tuning or 'the defaults are the best, so it shares the stock runs'}")

    seconds = {side: median(each.seconds for each in runs) for side, runs in sides.items()}
    memory = {side: median(each.peak_gb for each in runs) for side, runs in sides.items()}
    steps = {side: [_steady_step(each) for each in runs] for side, runs in sides.items()}
    heading, columns = f"median of {len(sides[OURS])}", f"{'steady step':>13}{'other time':>12}{'peak memory':>13}"
    print(f"{heading:<16}{'train_runtime':>14}{'spread':>8}{columns}{job.quality:>15}")
    peers = [STOCK, TUNED, *job.variants]
    titles = {side: f"{side} {'TRL' if job.peer == 'trl' else 'Trainer'}" for side in peers}
    titles |= {OURS: f"gaudi-{job.package}"} | ({COMPILED: "--torch_compile"} if COMPILED in sides else {})
    if COMPILED in sides:
        steps[COMPILED] = list(map(_compiled_step, sides[COMPILED], sides[OURS]))
    for side, title in titles.items():
        other = median(each.other_seconds for each in sides[side])
        quality = median(each.results[job.quality] for each in sides[side])
        print(
            f"{title:<16}{seconds[side]:>12.2f} s{_spread([each.seconds for each in sides[side]]):>8}"
            f"{median(steps[side]):>11.3f} s{other:>10.1f} s{memory[side]:>10.2f} GB{quality:>15.4f}"
        )

    times = {side: [each.seconds for each in runs] for side, runs in sides.items()}
    print(f"Speed: {_ratios(times, OURS, peers)}. Peak memory: {memory[OURS] / memory[STOCK]:.2f}x stock.")
    if not math.isnan(steps[OURS][0]):
        print(f"Steady state: {_ratios(steps, OURS, peers)}.")
    if COMPILED in sides and not math.isnan(steps[COMPILED][0]):
        print(f"Steady state of --torch_compile, against the sides above: {_ratios(steps, COMPILED, [*peers, OURS])}.")
    rate = max(outcome.matrix_rates)
    least_seconds = sides[OURS][0].results["total_flos"] / rate
    print(
        f"Limit: {seconds[STOCK] / least_seconds:.2f}x stock at {rate / 1e9:,.0f} GFLOP/s "
        f"(spread {_spread(outcome.matrix_rates)}), of which ours reaches {least_seconds / seconds[OURS]:.0%}.",
        flush=True,
    )


def _spread(values: Sequence[float]) -> str:
    return f"{(max(values) - min(values)) / median(values):.0%}" if len(values) > 1 else "-"


def _ratios(times: Mapping[str, Sequence[float]], side: str, others: Sequence[str]) -> str:
    """Within each round, as the machine's speed differs from one to the next."""
    return ", ".join(f"{median(map(truediv, times[other], times[side])):.2f}x {other}" for other in others)


def _steady_step(run: Measurement) -> float:
    laps = [each for each in run.laps[_WARM_UP:] if each is not None]
    return mean(laps) if laps else math.nan


def _compiled_step(compiled: Measurement, plain: Measurement) -> float:
    """The steps that compile include the largest batch, so the others are compared with the same ones uncompiled."""
    pairs = [(own, other) for own, other in [*zip(compiled.laps, plain.laps, strict=True)][_WARM_UP:] if own and other]
    return _steady_step(plain) * sum(own for own, _ in pairs) / sum(other for _, other in pairs) if pairs else math.nan

"""Printing one job's outcome."""

from statistics import median

from bench.contest import OURS, STOCK, TUNED, Outcome
from bench.jobs import Job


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
    heading = f"median of {len(sides[OURS])}"
    print(f"{heading:<14}{'train_runtime':>14}{'spread':>8}{'other time':>12}{'peak memory':>13}{job.quality:>15}")
    peers = [STOCK, TUNED, *job.variants]
    titles = {side: f"{side} {'TRL' if job.peer == 'trl' else 'Trainer'}" for side in peers}
    for side, title in (titles | {OURS: f"gaudi-{job.package}"}).items():
        times = [each.seconds for each in sides[side]]
        spread = f"{(max(times) - min(times)) / seconds[side]:.0%}" if len(times) > 1 else "-"
        other = median(each.other_seconds for each in sides[side])
        quality = median(each.results[job.quality] for each in sides[side])
        print(f"{title:<14}{seconds[side]:>12.2f} s{spread:>8}{other:>10.1f} s{memory[side]:>10.2f} GB{quality:>15.4f}")

    least_seconds = sides[OURS][0].results["total_flos"] / outcome.matrix_flops
    print(
        f"Speed: {', '.join(f'{seconds[side] / seconds[OURS]:.2f}x {side}' for side in peers)}. "
        f"Peak memory: {memory[OURS] / memory[STOCK]:.2f}x stock.\n"
        f"Limit: {seconds[STOCK] / least_seconds:.2f}x stock at {outcome.matrix_flops / 1e9:,.0f} GFLOP/s, "
        f"of which ours reaches {least_seconds / seconds[OURS]:.0%}.",
        flush=True,
    )

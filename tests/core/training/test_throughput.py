import pytest

from gaudi_core.training.throughput import Stopwatch


class FakeClock:
    def __init__(self):
        self.now = 100.0
        self.waits = 0

    def event(self):
        return FakeEvent(self)


class FakeEvent:
    def __init__(self, clock):
        self.clock, self.time = clock, clock.now

    def synchronize(self):
        self.clock.waits += 1

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


def run(warmup, steps, setup=0, pauses=None):
    """`steps` are (seconds, samples), and `pauses` maps a step's number to the seconds that follow it."""
    clock = FakeClock()
    stopwatch = Stopwatch(clock.event, warmup)
    clock.now += setup
    for number, (seconds, samples) in enumerate(steps, 1):
        clock.now += seconds
        stopwatch.count_step(samples, tokens=10 * samples)
        if number in (pauses or {}):
            with stopwatch.paused():
                clock.now += pauses[number]
    return stopwatch, clock


def rates(stopwatch, **options):
    return tuple(stopwatch.metrics("train", **options).values())


def test_without_warmup_everything_is_timed_setup_included():
    stopwatch, _ = run(0, [(1, 16), (1, 16), (1, 8)], setup=2)
    assert stopwatch.metrics("train", tokens=True) == {
        "train_runtime": 5,
        "train_samples_per_second": 8,
        "train_steps_per_second": 0.6,
        "train_tokens_per_second": 80,
    }


def test_warmup_leaves_the_rates_but_not_the_runtime():
    stopwatch, _ = run(2, [(10, 16), (5, 4), (1, 16), (1, 6)], setup=3)
    assert rates(stopwatch) == (20, 11, 1)


@pytest.mark.parametrize(("adjusted", "expected"), [(False, (26, 4, 0.5)), (True, (26, 8, 1))])
def test_a_pause_inside_warmup_is_removed_once(adjusted, expected):
    stopwatch, _ = run(2, [(5, 8), (5, 8), (1, 8), (1, 8)], pauses={1: 7, 2: 5, 3: 2})
    assert rates(stopwatch, without_pauses=adjusted) == expected


@pytest.mark.parametrize("warmup", [2, 50])
def test_warmup_that_covers_the_run_gives_the_whole_runs_rates(warmup):
    stopwatch, _ = run(warmup, [(3, 8), (1, 8)])
    assert stopwatch.warmup_covers_run
    assert rates(stopwatch) == (4, 4, 0.5)


def test_no_steps_give_zero():
    assert rates(run(3, [])[0]) == (0, 0, 0)


def test_the_device_is_waited_for_only_at_pauses_and_the_end():
    stopwatch, clock = run(3, [(1, 8)] * 20, pauses={10: 1})
    assert clock.waits == 1
    stopwatch.metrics("train")
    assert clock.waits == 2

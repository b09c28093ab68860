"""Keeping count of a run: its steps, tokens, time and losses."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gaudi_core.common.console import notice
from gaudi_core.common.errors import Diverged
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.state import Counters, Totals, TrainerState
from gaudi_core.training.step import Step
from gaudi_core.training.task import Task
from gaudi_core.training.throughput import Stopwatch
from gaudi_core.training.updates import Update, UpdateSource

_MOST_DISCARDED_IN_A_ROW = 5


class Meter:
    """Its clock starts as it is built. Only `pause` reads the device."""

    def __init__(
        self,
        state: TrainerState,
        totals: Totals,
        task: Task,
        source: UpdateSource,
        step: Step,
        args: TrainingArguments,
        runtime: Runtime,
    ) -> None:
        self.state, self.totals = state, totals
        self.stopwatch = Stopwatch(runtime.event, args.throughput_warmup_steps)
        self._task, self._source, self._step, self._args, self._runtime = task, source, step, args, runtime
        self._pause: ExitStack | None = None
        self.ends_epoch = False
        """Whether the last update did."""

    @property
    def position(self) -> int:
        """In the source of updates."""
        return self.state.global_step + self.totals.skipped_steps

    @contextmanager
    def after(self, update: Update) -> Iterator[None]:
        """Count an update that has been launched. A pause lasts until this context ends."""
        state, size = self.state, update.size
        self.stopwatch.count_step(size.rows, size.tokens)
        state.global_step, state.epoch = update.number, update.epoch
        self.ends_epoch, self.totals.stream = update.ends_epoch, update.position
        state.num_input_tokens_seen += size.tokens
        state.total_flos += (size.tokens - size.shared_tokens) * self._task.flops_per_token
        state.total_flos += size.terms * self._task.flops_per_term + size.scores * self._task.flops_per_score
        self.totals.shared_tokens += size.shared_tokens
        self.totals.positions += size.positions
        self.totals.scores += size.scores
        self.totals.computed_scores += size.computed_scores
        yield
        self.go_on()

    def go_on(self) -> None:
        """End a pause."""
        if self._pause is not None:
            self._pause.close()
            self._pause = None

    def pause(self) -> None:
        """For a hook that has work to do: wait for the device, and bring the clock and the totals up to date."""
        if self._pause is None:
            self._pause = ExitStack()
            self._pause.enter_context(self.stopwatch.paused())
            self._read_counters()

    def _read_counters(self) -> None:
        earlier, counters = self.totals.unlogged, self._step.read_counters()
        self.totals.unlogged, step = counters, self.state.global_step
        if counters.discarded_in_a_row >= min(_MOST_DISCARDED_IN_A_ROW, self.state.max_steps):
            raise Diverged(
                f"The gradient was not finite in the last {counters.discarded_in_a_row} updates up to step {step}, so "
                "the run stops and these weights are not saved. Lower --learning_rate, or add --warmup_ratio 0.1."
            )
        if new := counters.discarded - earlier.discarded:
            fate = "counted as zero" if self._runtime.precision != "fp16" else "those were skipped"
            notice(f"The gradient was not finite in {new} of the latest updates up to step {step}, and {fate}.")

    def take_losses(self) -> dict[str, float]:
        """The mean loss since the last call, and the last gradient's norm."""
        self.pause()
        step, totals = self.state.global_step, self.totals
        loss_sum, discarded, in_a_row = totals.unlogged
        entry = {"loss": loss_sum / kept} if (kept := step - totals.logged_step - discarded) else {}
        if not in_a_row and math.isfinite(norm := self._step.grad_norm.item()):
            entry["grad_norm"] = norm
        entry |= self._task.take_training_metrics()
        if discarded:
            entry["discarded_steps"] = discarded
        totals.logged_step, totals.unlogged = step, Counters(discarded_in_a_row=in_a_row)
        totals.logged_loss += loss_sum
        totals.logged_discarded += discarded
        self._step.set_counters(totals.unlogged)
        return entry

    def summary(self) -> dict[str, float]:
        """Stop the clock, and give the whole run's metrics."""
        args, state, totals, stopwatch = self._args, self.state, self.totals, self.stopwatch
        rates = stopwatch.metrics("train", without_pauses=args.adjust_throughput, tokens=args.include_tokens_per_second)
        if stopwatch.warmup_covers_run:
            notice("--throughput_warmup_steps covers every step, so the rates are those of the whole run.")
        self._read_counters()
        kept_steps = state.global_step - totals.logged_discarded - totals.unlogged.discarded
        if not kept_steps:
            raise Diverged("Every update overflowed, so nothing was learnt. Lower the loss scale, or use --bf16.")
        computed_tokens = state.num_input_tokens_seen - totals.shared_tokens
        padding = {"train_padding_fraction": round(1 - computed_tokens / totals.positions, 4)}
        if totals.computed_scores:
            padding["train_attention_padding_fraction"] = round(1 - totals.scores / totals.computed_scores, 4)
        return {
            "epoch": state.epoch,
            "train_loss": (totals.logged_loss + totals.unlogged.loss_sum) / kept_steps,
            "train_samples": self._source.rows or stopwatch.whole.work["samples"],
            **padding,
            "total_flos": state.total_flos,
            **rates,
            **self.memory(),
        }

    def memory(self) -> dict[str, float]:
        return memory_metrics(self._runtime)


def memory_metrics(runtime: Runtime) -> dict[str, float]:
    """Under optimum-habana's names."""
    names = ("memory_allocated (GB)", "max_memory_allocated (GB)", "total_memory_available (GB)")
    return {name: round(size / 2**30, 2) for name, size in zip(names, runtime.memory(), strict=True)}

"""The one training loop."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.meter import Meter
from gaudi_core.training.reporting import Reporter
from gaudi_core.training.step import Step
from gaudi_core.training.updates import UpdateSource


def run_loop(source: UpdateSource, step: Step, hooks: Sequence[Hook], meter: Meter, reporter: Reporter) -> None:
    """Take the updates that are left, give each to the step, and call the hooks in their order."""
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook.active())
        updates = stack.enter_context(closing(source.updates(meter.position)))
        while meter.position < source.total_steps:
            reporter.fire("on_epoch_begin")
            for update in updates:
                update = update._replace(number=meter.state.global_step + 1)
                for hook in hooks:
                    hook.before_update(update.number)
                step.update(update)
                with meter.after(update):
                    for hook in hooks:
                        hook.after_update(update.number)
                if reporter.control.should_training_stop:
                    return
                if update.ends_epoch or reporter.control.should_epoch_stop:
                    break
            while not update.ends_epoch:  # a callback has cut the epoch short
                update = next(updates)
                meter.totals.skipped_steps += 1

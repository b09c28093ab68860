"""The one training loop."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.meter import Meter
from gaudi_core.training.step import Step
from gaudi_core.training.updates import UpdateSource


def run_loop(source: UpdateSource, step: Step, hooks: Sequence[Hook], meter: Meter) -> None:
    """Take the updates that are left, give each to the step, and call the hooks in their order."""
    with ExitStack() as stack:
        for hook in reversed(hooks):  # the last catches signals, also while the others close
            stack.enter_context(hook.active())
        for update in stack.enter_context(closing(source.updates(meter.state.global_step))):
            for hook in hooks:
                hook.before_update(update.number)
            step.update(update)
            with meter.after(update):
                for hook in hooks:
                    hook.after_update(update.number)

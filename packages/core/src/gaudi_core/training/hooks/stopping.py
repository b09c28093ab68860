"""Turning SIGTERM and Ctrl-C into a checkpoint and a stop between two steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gaudi_core.common.console import say
from gaudi_core.common.errors import Stopped
from gaudi_core.config.arguments import ModelArguments, TrainingArguments
from gaudi_core.runtime.world import current_world
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.saving import Saving
from gaudi_core.training.meter import Meter


class Stopping(Hook):
    """A second Ctrl-C interrupts at once. SIGTERM may come twice, from a scheduler and from a launcher."""

    def __init__(self, meter: Meter, saving: Saving, args: TrainingArguments) -> None:
        self._meter, self._saving, self._checkpointer, self._args = meter, saving, saving.checkpointer, args
        self._world = current_world()
        self._signal = 0
        self._vote: Callable[[], list[int]] = lambda: [0]

    @contextmanager
    def active(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        earlier = {
            each: signal.signal(each, self._note) for each in numbers if signal.getsignal(each) != signal.SIG_IGN
        }
        try:
            yield
        except RuntimeError:
            if self._world.size > 1 and self._signal:  # a launcher's answer to the failure of which this is a symptom
                os._exit(128 + self._signal)
            raise
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def after_update(self, step: int) -> None:
        # One rank's request stops all. Ranks count the vote of the step before, so that none waits for another.
        earlier, self._vote = self._vote, self._world.start_sum([self._signal])
        is_urgent = self._world.size == 1 or step == self._meter.state.max_steps
        if not (earlier()[0] or (is_urgent and self._vote()[0])):
            return
        args, state, folder = self._args, self._meter.state, self._checkpointer.folder(step)
        if self._checkpointer.resumable_step != step:
            self._meter.pause()
            self._saving.save(resumable=True)
        if not isinstance(args, ModelArguments):
            way = "call train(resume_from_checkpoint=True)"
        elif args.overwrite_output_dir or args.resume_from_checkpoint:
            way = f"run the same command with --resume_from_checkpoint {folder}"
        else:
            way = "run the same command again"
        say(f"Stopped after step {step} of {state.max_steps}, and saved {folder}. To go on, {way}.")
        self._world.barrier()  # the launcher ends the rest when the first rank exits
        raise Stopped(self._signal or signal.SIGTERM)

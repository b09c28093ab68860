"""Ending a run early without losing its work: on a signal, and on a failure that leaves the weights good."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gaudi_core.common.console import say
from gaudi_core.common.errors import Diverged, FullDisk, Stopped, UserError, first_line
from gaudi_core.common.files import explaining_full_disk
from gaudi_core.common.signals import StopRequest
from gaudi_core.runtime.failures import by_one_rank, is_lost_peer, is_shared, share
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.advice import way_on
from gaudi_core.training.hooks.base import Hook
from gaudi_core.training.hooks.saving import Saving
from gaudi_core.training.strategies.base import Strategy


class Stopping(Hook):
    """It acts between two updates, and only within `guarding`."""

    def __init__(self, saving: Saving, strategy: Strategy) -> None:
        self._saving, self._checkpointer, self._strategy = saving, saving.checkpointer, strategy
        self._state, self._reporter, self._args = saving.meter.state, saving.reporter, saving.checkpointer.args
        self._world, self._request = current_world(), StopRequest()
        self._vote: Callable[[], list[int]] = lambda: [0]
        self._is_over = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around the loop and the saving of its model, with `end_training` between them."""
        world, request = self._world, self._request
        with request.listening(f"Rank {world.rank}" if world.size > 1 else "The run"):
            try:
                with explaining_full_disk(Path(self._args.output_dir)), self._reporter.deferring(world.size > 1):
                    yield
                    if any(world.gather(request.number)):
                        say("Stopped after training was over.")
                        raise Stopped(request.number or signal.SIGTERM)
            except Exception as error:
                if request.number and isinstance(error, RuntimeError) and not is_shared(error):
                    os._exit(128 + request.number)  # a launcher's answer to the failure of which this is a symptom
                request.is_heeded = True
                if outcome := "" if is_lost_peer(error) else self._after_failure(error):
                    if isinstance(error, UserError):
                        error.args = (f"{error}\n{outcome}",)
                    else:
                        say(outcome, on_any_rank=not is_shared(error))
                if request.number and isinstance(error, BrokenPipeError):  # Ctrl-C has ended a `tee` too
                    raise Stopped(request.number) from error
                raise

    def after_update(self, step: int) -> None:
        # One rank's request stops all. Ranks count the vote of the step before, so that none waits for another.
        wishes = bool(self._request.number or self._reporter.failure)
        earlier, self._vote = self._vote, self._world.start_sum([wishes])
        if earlier()[0] or (self._world.size == 1 and wishes):
            self._stop()

    def stop_if_asked(self) -> None:
        """At once, and so with a wait for the other ranks."""
        if any(self._world.gather(bool(self._request.number or self._reporter.failure))):
            self._stop()

    def end_training(self) -> None:
        """From here on the weights may be other than the last update's."""
        self.stop_if_asked()
        self._is_over = True

    def _stop(self) -> None:
        self._request.is_heeded = True
        share(self._reporter.failure)
        self._save()
        state, folder = self._state, self._checkpointer.resumable
        way = way_on(self._args, folder)
        say(f"Stopped after step {state.global_step} of {state.max_steps}, and saved {folder}. {way}")
        self._world.barrier()  # the launcher ends the rest when the first rank exits
        raise Stopped(self._request.number or signal.SIGTERM)

    def _save(self) -> None:
        if self._checkpointer.resumable_step != self._state.global_step:
            self._saving.meter.pause()
            self._saving.save(resumable=True)

    def _after_failure(self, error: Exception) -> str:
        """What was saved, and how to go on."""
        step, record = self._state.global_step, self._saving.runtime.record
        is_good = not (self._is_over or self._strategy.is_stepping or isinstance(error, Diverged))
        if is_good and step and is_shared(error):
            outcome = self._rescue()
            self._world.barrier()
            return outcome
        if is_good and step and not (record.zero or record.fsdp):  # each rank has all that a checkpoint holds
            return by_one_rank(f"rescue/{step}", self._rescue, self._args.ddp_timeout)
        folder = self._checkpointer.resumable
        return way_on(self._args, folder, isinstance(error, Diverged)) if folder or isinstance(error, FullDisk) else ""

    def _rescue(self) -> str:
        step, checkpointer = self._state.global_step, self._checkpointer
        try:
            try:
                self._save()
                saved = f"The run is saved up to step {step}, in {checkpointer.resumable}."
            except FullDisk:
                saved = f"Only the weights of step {step} had room, in {checkpointer.save_weights(step)}."
        except Exception as error:  # the failure that led here is the one to report
            saved = f"Step {step} could not be saved: {first_line(error)}."
        return f"{saved} {way_on(self._args, checkpointer.resumable)}"

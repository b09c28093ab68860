"""What the loop asks of a hook. `Trainer._hooks` lists those of a run."""

from contextlib import AbstractContextManager, nullcontext


class Hook:
    """Work between updates, on every rank. One that needs the device's results calls `Meter.pause` first."""

    def active(self) -> AbstractContextManager[object]:
        """Around the whole loop."""
        return nullcontext()

    def before_update(self, step: int) -> None:
        """Steps count from 1."""

    def after_update(self, step: int) -> None:
        """The update has been launched, and may still be running."""

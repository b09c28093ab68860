"""Whom a run tells what happens: its history, the console, TensorBoard and transformers' callbacks."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import trainer_callback
from transformers.trainer_callback import CallbackHandler, ExportableState, TrainerCallback, TrainerControl

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, first_line, suggestion
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.output import check_writable
from gaudi_core.storage.state import TrainerState
from gaudi_core.training.flow import Flow

_SHOWN_ELSEWHERE = ("step", "(GB)", "_per_second", "_runtime", "_samples", "_duration")


class CallbackState(TrainerState, trainer_callback.TrainerState):  # type: ignore[misc]
    """transformers' class for callbacks, with the fields of our format whatever its version adds."""


class Reporter:
    """`args` are what callbacks get, and so have the members of transformers' arguments."""

    def __init__(self, args: Any, callbacks: Sequence[Any] = ()) -> None:
        self.args = args
        self.handler = CallbackHandler([Flow, *_integrations(args), *callbacks], None, None, None, None)
        self.control = TrainerControl()
        self.adopt(TrainerState())
        self._writer: Any = None
        self._is_training = False

    def adopt(self, state: TrainerState) -> TrainerState:
        world = current_world()
        places: dict[str, Any] = {
            "is_world_process_zero": world.is_main,
            "is_local_process_zero": world.local_rank == 0,
        }
        self.state: TrainerState = CallbackState(**asdict(state) | places)
        return self.state

    def fire(self, event: str, *arguments: Any) -> None:
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, *arguments)

    def is_heard(self, *events: str) -> bool:
        """Whether a callback does anything on one of these."""
        listeners = (each for each in self.handler.callbacks if type(each) is not Flow)
        return any(
            getattr(getattr(each, event, None), "__func__", None) is not getattr(TrainerCallback, event)
            for each in listeners
            for event in events
        )

    def is_heard_anywhere(self, *events: str) -> bool:
        """On any rank, since a script may give a callback to one alone. All must call."""
        return any(current_world().gather(self.is_heard(*events)))

    def _stateful(self) -> dict[str, list[Any]]:
        by_class: dict[str, list[Any]] = {}
        for each in self.handler.callbacks:
            if isinstance(each, ExportableState):
                by_class.setdefault(type(each).__name__, []).append(each)
        return by_class

    def export_callbacks(self) -> None:
        """Put their states in the run's, in transformers' form."""
        states = {name: [each.state() for each in alike] for name, alike in self._stateful().items()}
        self.state.stateful_callbacks = {name: each if each[1:] else each[0] for name, each in states.items()}

    def restore_callbacks(self) -> None:
        """In place, so that a script's references to them stay good."""
        for name, alike in self._stateful().items():
            saved = self.state.stateful_callbacks.get(name, [])
            for each, state in zip(alike, saved if isinstance(saved, list) else [saved], strict=False):
                vars(each).update(vars(type(each).from_state(state)))

    def board_folder(self) -> Path | None:
        """TensorBoard's, if it is written to."""
        wanted = {"all"} if self.args.report_to is None else set(self.args.report_to)
        is_installed = importlib.util.find_spec("tensorboard") is not None
        if "tensorboard" in wanted and not is_installed:
            raise UserError("--report_to tensorboard needs TensorBoard. Run `pip install tensorboard`.")
        if not (is_installed and wanted & {"all", "tensorboard"}):
            return None
        folder = Path(self.args.logging_dir or Path(self.args.output_dir, "runs"))
        check_writable(folder, "--logging_dir")
        return folder

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around training. Entries are shown and drawn only within it."""
        if (folder := self.board_folder()) and current_world().is_main:
            from torch.utils.tensorboard import SummaryWriter

            # Hides what an earlier run logged past this step, which would otherwise fold the curves back.
            steps_done = self.state.global_step
            self._writer = SummaryWriter(str(folder), purge_step=steps_done + bool(steps_done))
        self._is_training = True
        try:
            yield
        finally:
            if self._writer is not None:
                self._writer.close()
            self._writer, self._is_training = None, False

    def log(self, values: dict[str, Any]) -> None:
        """Once training has begun, `values` gain the epoch, as in transformers."""
        if self._is_training or self.state.global_step:
            values["epoch"] = self.state.epoch
        self.state.log_history.append(entry := {"step": self.state.global_step, **values})
        if self._is_training:
            self._show({name: value for name, value in entry.items() if isinstance(value, int | float)})
        self.fire("on_log", values)

    def _show(self, entry: dict[str, float]) -> None:
        names = sorted((name for name in entry if not name.endswith(_SHOWN_ELSEWHERE)), key="epoch".__ne__)
        say(
            "  ".join(
                [f"step {entry['step']}/{self.state.max_steps}", *(f"{name} {entry[name]:.4g}" for name in names)]
            )
        )
        if self._writer is not None:
            for name, value in entry.items():
                if name != "step":
                    tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                    self._writer.add_scalar(tag, value, entry["step"])
            self._writer.flush()


def _integrations(args: Any) -> list[TrainerCallback]:
    """transformers' own callbacks for `--report_to`. One that is not installed is announced, and the run goes on."""
    names, callbacks = [name for name in args.report_to or () if name not in ("none", "tensorboard")], []
    if names:
        from transformers.integrations import integration_utils as stock

        names += stock.get_available_reporting_integrations() if "all" in names else []
    for name in (name for name in dict.fromkeys(names) if name not in ("all", "tensorboard")):
        if name not in stock.INTEGRATION_TO_CALLBACK:
            notice(
                f"--report_to {name} has no effect: it is no target.{suggestion(name, stock.INTEGRATION_TO_CALLBACK)}"
            )
            continue
        try:
            callbacks.append(stock.INTEGRATION_TO_CALLBACK[name]())
        except (RuntimeError, ImportError, ValueError) as error:
            notice(f"--report_to {name} has no effect: {first_line(error)}.")
    if "wandb" in names and os.environ.get("WANDB_LOG_MODEL", "false").lower() in ("end", "checkpoint"):
        raise UserError("WANDB_LOG_MODEL is not supported: it saves through transformers' own Trainer. Unset it.")
    if args.run_name and not callbacks:
        notice("--run_name has no effect without a --report_to that has runs. --logging_dir names one in TensorBoard.")
    return callbacks

"""What the parts of `GaudiTrainer` share: its attributes, its callbacks and its log. No part imports torch early."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.state import TrainerState

if TYPE_CHECKING:
    from gaudi_core.api.placed import PlacedModel
    from gaudi_core.runtime.base import Runtime
    from gaudi_core.training.reporting import Reporter


class TrainerBase:
    """A script may assign any public attribute, also after construction."""

    model: Any
    args: GaudiTrainingArguments
    data_collator: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    compute_metrics: Callable[[Any], Mapping[str, Any]] | None
    is_in_train = False
    _own_accelerator: Any = None
    _runtime: "Runtime"
    _reporter: "Reporter"
    _placed: "PlacedModel"

    @property
    def state(self) -> TrainerState:
        return self._reporter.state

    @state.setter
    def state(self, state: TrainerState) -> None:
        self._reporter.state = state

    @property
    def control(self) -> Any:
        return self._reporter.control

    @control.setter
    def control(self, control: Any) -> None:
        self._reporter.control = control

    @property
    def callback_handler(self) -> Any:
        return self._reporter.handler

    @callback_handler.setter
    def callback_handler(self, handler: Any) -> None:
        self._reporter.handler = handler

    @property
    def tokenizer(self) -> Any:
        """The older name of `processing_class`."""
        return self.processing_class

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.processing_class = tokenizer

    @property
    def accelerator(self) -> Any:
        from gaudi_core.api.accelerator import Accelerator

        return self._own_accelerator or Accelerator(self.args, self._runtime)

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        """For the script's own use. The loop never reads it."""
        self._own_accelerator = accelerator

    @property
    def model_wrapped(self) -> Any:
        return self.model

    @model_wrapped.setter
    def model_wrapped(self, model: Any) -> None:
        self.model = model

    @property
    def is_deepspeed_enabled(self) -> bool:
        return self._runtime.record.zero is not None

    @property
    def is_fsdp_enabled(self) -> bool:
        return self._runtime.record.fsdp is not None

    def is_world_process_zero(self) -> bool:
        return current_world().is_main

    def is_local_process_zero(self) -> bool:
        return current_world().local_rank == 0

    def add_callback(self, callback: Any) -> None:
        """A `transformers.TrainerCallback`, or its class."""
        if not hasattr(callback, "on_train_begin"):
            raise UserError(f"callbacks must be transformers.TrainerCallbacks, and one is {callback!r}.")
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """To the history, the console, the targets of `report_to` and the callbacks. Every entry passes here."""
        self._reporter.log(logs)

"""A script's model on its device. The script may change or replace it between two calls of its trainer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from gaudi_core.api.inputs import unwrapped
from gaudi_core.api.task import ModelTask
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.own_optimization import following_the_move
from gaudi_core.training.placement import move, place
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.strategies.choice import choose_strategy

_NEW_TRAINER = "Save the model, and load it for a new GaudiTrainer."
_LAYER_DROPS = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")


class PlacedModel:
    """`script` is the `GaudiTrainer`."""

    def __init__(self, script: Any, runtime: Runtime) -> None:
        self._script, self._runtime, self._strategy = script, runtime, choose_strategy(runtime)
        self._parts: list[nn.Module] = []
        self._evaluators: dict[object, Evaluator] = {}
        self._taken_for: str | None = None
        """What DeepSpeed or FSDP has taken the model over for, which it does for good."""
        self.trained_by: Strategy | None = None
        self.task: ModelTask
        self.is_ready = False
        """Whether `task` is on the device."""
        model = self._model()
        if not self._strategy.shards_weights:  # else it may not fit
            with self._moving():
                move(model, model, runtime)
            runtime.mark_step()

    def _model(self) -> nn.Module:
        model = self._script.model
        if not isinstance(model, nn.Module):
            raise UserError(f"GaudiTrainer needs a torch.nn.Module as model, and got {type(model).__name__}.")
        if "_orig_mod" in model._modules:
            notice("The model's own torch.compile is left out. torch_compile=True in the arguments compiles it.")
            model = self._script.model = model._orig_mod
        handler = self._script.callback_handler
        handler.model, handler.processing_class = model, self._script.processing_class
        return model  # type: ignore[no-any-return]

    def _moving(self) -> AbstractContextManager[None]:
        script = self._script
        return following_the_move(script.optimizer or getattr(script.lr_scheduler, "optimizer", None), script.model)

    def refresh(self) -> ModelTask:
        """The task of the model as it is now. A new one is not on the device yet."""
        script, model = self._script, self._model()
        if self._taken_for and model is not self.task.model:
            raise UserError("DeepSpeed or FSDP holds this trainer's first model. Make a new GaudiTrainer for another.")
        if not self._taken_for and self._parts != list(model.modules()):
            self.task = ModelTask(model, script.args, self._runtime, script)
            self._parts, self.is_ready, self.trained_by = list(model.modules()), False, None
            self._evaluators.clear()
        if self.task.args is not script.args:
            self._evaluators.clear()
        self.task.args = script._reporter.args = script.args
        self.task.describe(script.label_names)
        return self.task

    def _place(self) -> None:
        task, runtime = self.task, self._runtime
        if self.is_ready:
            return
        with self._moving():
            for block in task.blocks if self._strategy.shards_weights else ():
                move(block, None, runtime)
                with _without_trained_weights(block):  # an optimizer may hold those, and the strategy sees to them
                    self._strategy.shard(block, getattr(task.model, "config", None))
                runtime.mark_step()
            place(task, runtime)
        self.is_ready, task.can_run = True, not self._strategy.shards_weights

    def for_evaluation(self) -> ModelTask:
        task = self.refresh()
        self._place()
        if self._strategy.shards_weights and not self._taken_for:
            self._strategy.set_up_evaluation(task)
            self._taken_for, task.can_run = "evaluation", True
        return task

    def for_training(self) -> ModelTask:
        """Call `note_training` once a strategy has set it up."""
        task = self.refresh()
        if self._taken_for == "evaluation":
            raise UserError("A model that is sharded for evaluate() cannot train afterwards. Use eval_on_start=True.")
        if self._taken_for:
            raise UserError(f"Under DeepSpeed or FSDP, train() runs once. {_NEW_TRAINER}")
        config = getattr(unwrapped(task.model), "config", None)
        for name in _LAYER_DROPS if self._strategy.needs_every_gradient else ():
            if getattr(config, name, 0):
                raise UserError(f"Under DeepSpeed or FSDP every layer must run. Load the model with {name}=0.")
        self._place()
        return task

    def note_training(self, strategy: Strategy) -> None:
        self.trained_by, self.task.can_run = strategy, True
        if strategy.needs_every_gradient:
            self._taken_for = "training"
            self._evaluators.clear()  # DeepSpeed has replaced the module
        self.task.plan_widths()

    def evaluator(self, *asked: object) -> Evaluator:
        """One for each way of evaluating, since a replay keeps to the Python that it captured."""
        return self._evaluators.setdefault(asked, Evaluator(self.task, self._script.args, self._runtime))

    def whole_weights(self) -> AbstractContextManager[None]:
        """All ranks must enter."""
        if self._taken_for == "evaluation":
            raise UserError("A model that is sharded for evaluate() cannot be saved. Call save_model() before it.")
        return self.trained_by.gathered_weights() if self.trained_by else nullcontext()


@contextmanager
def _without_trained_weights(block: nn.Module) -> Iterator[None]:
    places = [
        (owner, name, weight)
        for owner in block.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.requires_grad
    ]
    for owner, name, _ in places:
        setattr(owner, name, None)
    try:
        yield
    finally:
        for owner, name, weight in places:
            setattr(owner, name, weight)

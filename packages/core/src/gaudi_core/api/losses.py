"""`GaudiTrainer`'s methods for one batch. The loop calls them once a script has changed what they do."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gaudi_core.api.base import TrainerBase
from gaudi_core.api.overrides import has_own_loss
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.world import current_world


class Losses(TrainerBase):
    compute_loss_func: Callable[..., Any] | None
    preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None
    label_smoother: Any = None
    loss_is_scaled_for_ga: bool | None = None
    """Whether `compute_loss` divides by the whole update's `num_items_in_batch`. None decides as transformers does."""
    _label_names: Sequence[str] | None = None
    _accepts_loss_kwargs: bool | None = None

    @property
    def label_names(self) -> list[str]:
        from gaudi_core.api.inputs import describe_inputs

        found = describe_inputs(self.model, self._label_names or self.args.label_names).labels
        return list(found) or ["labels"] * has_own_loss(self)

    @label_names.setter
    def label_names(self, names: Sequence[str]) -> None:
        self._label_names = names

    @property
    def model_accepts_loss_kwargs(self) -> bool:
        from gaudi_core.api.inputs import takes, unwrapped

        if self._accepts_loss_kwargs is not None:
            return self._accepts_loss_kwargs
        base = unwrapped(self.model)
        return bool(getattr(base, "accepts_loss_kwargs", takes(type(base).forward)))

    @model_accepts_loss_kwargs.setter
    def model_accepts_loss_kwargs(self, accepts: bool) -> None:
        self._accepts_loss_kwargs = accepts

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's mean loss, or with `num_items_in_batch` its part of the update's. Override it to change that."""
        is_outside = self.compute_loss_func is not None or self.label_smoother is not None
        labels = inputs.pop("labels", None) if is_outside else None
        tells_model = num_items_in_batch is not None and self.model_accepts_loss_kwargs
        outputs = model(**inputs, **({"num_items_in_batch": num_items_in_batch} if tells_model else {}))
        if self.compute_loss_func is not None:
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items_in_batch)
        elif labels is not None:
            loss = self._smoothed_loss(outputs, labels, num_items_in_batch)
        elif (loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs[0]) is None:
            raise UserError(f"The model returned no loss from {', '.join(inputs)}. The batches need labels.")
        if model.training and num_items_in_batch is not None and current_world().size > 1:
            loss = loss * current_world().size  # the ranks' losses are averaged
        return (loss, outputs) if return_outputs else loss

    def _smoothed_loss(self, outputs: Any, labels: Any, items: Any) -> Any:
        import torch

        from gaudi_core.training.task import NO_LABEL

        if labels.is_floating_point():
            raise UserError("label_smoothing_factor needs labels that are classes, and these are floats. Remove it.")
        shifts = self._placed.task.inputs.loss_terms == "shifted labels"
        with torch.autocast(labels.device.type, enabled=False):
            logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
            mean = self.label_smoother({"logits": logits.float()}, labels, shift_labels=shifts)
            scored = ((labels[..., 1:] if shifts else labels) != NO_LABEL).sum()
            return mean if items is None else torch.where(scored > 0, mean, 0) * scored / items

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        """A batch's mean loss, its predictions and its labels. Each may be None."""
        import torch

        task = self._placed.task if self._placed.is_ready else self._placed.for_evaluation()
        inputs = dict(self._prepare_inputs(inputs))
        labels = task.forward.labels_of(inputs)
        with torch.no_grad(), self._runtime.autocast(), task.forward.compiled():
            if labels is None and not inputs.get("return_loss"):
                loss, predictions = task.forward.split(model(**task.forward.options | inputs), False, ignore_keys)
            else:
                counted = {"num_items_in_batch": task.inputs.count_labels(inputs)} if task.counts_items(inputs) else {}
                loss, outputs = self.compute_loss(model, inputs, return_outputs=True, **counted)
                predictions = task.forward.split(outputs, True, ignore_keys)[1]
        return (loss, None, None) if prediction_loss_only else (loss, predictions, labels)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return self._prepare_input(inputs)

    def _prepare_input(self, data: Any) -> Any:
        from torch import Tensor
        from torch.utils import _pytree as pytree

        device, data = self._runtime.device, dict(data) if isinstance(data, Mapping) else data
        return pytree.tree_map_only(
            Tensor, lambda each: each if each.device.type == device.type else each.to(device), data
        )

    def compute_loss_context_manager(self) -> AbstractContextManager[object]:
        return self._runtime.autocast()

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> AbstractContextManager[object]:
        return self._runtime.autocast()

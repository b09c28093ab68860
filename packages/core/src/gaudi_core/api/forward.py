"""From a batch to its summed loss and its predictions: by the model's own loss, or by the script's code."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from gaudi_core.api.attempt import Attempt
from gaudi_core.api.inputs import ModelInputs, is_a, takes, unwrapped
from gaudi_core.api.unpadded import Unpadded
from gaudi_core.api.wrapping import around
from gaudi_core.common.errors import UserError
from gaudi_core.kernels.stock import StockPass
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.task import BY_SCRIPT, UPDATE_TERMS

_NOT_PREDICTIONS = ("loss", "past_key_values")


class ScriptForward(nn.Module):
    """Its outputs are flat. `form_of` tells how their predictions and labels were nested."""

    inputs: ModelInputs
    script: Any = None
    """The `GaudiTrainer`, whose methods and functions may be a script's own."""
    unpadded: Unpadded | None = None

    def __init__(self, stock: StockPass, runtime: Runtime) -> None:
        super().__init__()
        self.stock, self.attempt = stock, Attempt(runtime.record)
        self._forms: dict[object, Any] = {}
        base = unwrapped(stock.model)
        self._gives_sum = is_a(base, "ForCTC") and base.config.ctc_loss_reduction == "sum"
        self.options = {"use_cache": False} if "use_cache" in inspect.signature(base.forward).parameters else {}
        self._unwanted = getattr(getattr(base, "config", None), "keys_to_ignore_at_inference", ())

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        if self.stock.model.training != self.training:  # a callback has switched it
            self.train(self.training)
        batch = inputs["model"]
        if "is_trial" in inputs:
            return self._try(batch, inputs)
        if self.training and inputs[BY_SCRIPT]:
            return {"loss": self._script_loss(batch, inputs)}
        if inputs[BY_SCRIPT]:
            asked = {"ignore_keys": inputs["ignore_keys"] and list(inputs["ignore_keys"])}
            mean, predictions, labels = self.script.prediction_step(
                self.stock.model, dict(batch), not inputs["keeps_outputs"], **asked
            )
            loss = None if mean is None else _times(mean.mean().to(inputs["count"].device), inputs["count"])
        else:
            with self.unpadded.around(batch) if self.unpadded and self.training else nullcontext():
                loss, predictions = self.attempt.run(self._own_pass, inputs)
            labels = self.labels_of(batch)
        if loss is None and self.training:
            raise UserError(f"The model returned no loss from {', '.join(batch)}. The batches need labels.")
        results = {} if loss is None else {"loss": loss}
        if inputs["keeps_outputs"]:
            if predictions is not None and (preprocess := self.script.preprocess_logits_for_metrics):
                predictions = preprocess(predictions, labels)
            leaves, shape = pytree.tree_flatten((predictions, labels if inputs[BY_SCRIPT] else None))
            results |= {str(index): each for index, each in enumerate(leaves) if isinstance(each, Tensor)}
            others = [None if isinstance(each, Tensor) else each for each in leaves]
            self._forms[self._kind(inputs, results)] = shape, others
        return results

    def form_of(self, inputs: Mapping[str, Any], outputs: Mapping[str, Tensor]) -> Any:
        """Kept for each kind of pass, since a replay runs no Python and may follow one of another kind."""
        return self._forms.get(self._kind(inputs, outputs))

    def _kind(self, inputs: Mapping[str, Any], outputs: Mapping[str, Tensor]) -> object:
        return inputs[BY_SCRIPT], id(self.script.preprocess_logits_for_metrics), *outputs

    def labels_of(self, batch: Mapping[str, Any]) -> Any:
        return one_or_tuple([batch[name] for name in self.inputs.labels if batch.get(name) is not None])

    def split(self, outputs: Any, has_loss: bool, ignore_keys: Sequence[str] | None) -> tuple[Tensor | None, Any]:
        """A model's outputs as its loss and its predictions."""
        if not isinstance(outputs, Mapping):
            values = [outputs] if isinstance(outputs, Tensor) else list(outputs)
            has_loss = has_loss and (values[0].numel() == 1 if values[1:] else not values[0].dim())
            outputs = {"loss" if has_loss and not at else str(at): each for at, each in enumerate(values)}
        ignored = (*_NOT_PREDICTIONS, *(self._unwanted if ignore_keys is None else ignore_keys))
        kept = [each for name, each in outputs.items() if name not in ignored and isinstance(each, Tensor)]
        return outputs.get("loss"), one_or_tuple(kept)

    def quiet_loss(self, batch: Mapping[str, Any]) -> Tensor | None:
        """The model's own, without dropout."""
        was_training = self.training
        try:
            return self.split(self.eval().stock(**{**self.options, **batch}), True, None)[0]
        finally:
            self.train(was_training)

    def _try(self, batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Every result that padding must leave as it is."""
        if inputs[BY_SCRIPT]:
            asked = {"return_outputs": True} if takes(self.script.compute_loss, "return_outputs") else {}
            given = self._compute_loss(batch, inputs["items"], **asked)
            results = (given, None) if isinstance(given, Tensor) else (given[0], self.split(given[1], True, None)[1])
        else:
            results = self.split(self.stock(**{**self.options, **batch}), True, None)
        return {str(at): each for at, each in enumerate(pytree.tree_leaves(results)) if each is not None}

    def _own_pass(self, inputs: Mapping[str, Any]) -> tuple[Tensor | None, Any]:
        batch = inputs["model"]
        has_loss = self.training or self.labels_of(batch) is not None
        loss, predictions = self.split(self.stock(**{**self.options, **batch}), has_loss, inputs["ignore_keys"])
        if loss is not None:
            loss = loss.float() if self._gives_sum else _times(loss, inputs["count"])
        return loss, predictions if inputs["keeps_outputs"] else None

    def _script_loss(self, batch: Mapping[str, Any], inputs: Mapping[str, Any]) -> Tensor:
        """The step divides by the update's terms, so a loss that has done so itself is multiplied by them."""
        self.attempt.has_run = False
        with self.compiled():
            loss = self._compute_loss(batch, inputs[UPDATE_TERMS] if inputs["counts_items"] else None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UserError("compute_loss must return one number as a tensor, unless return_outputs is set.")
        if self.attempt.is_on and not self.attempt.has_run:
            self.attempt.give_up("compute_loss calls parts of the model, and not the model")
        if UPDATE_TERMS not in inputs:
            return loss.float().reshape(())
        return _times(loss, inputs[UPDATE_TERMS].float(), current_world().size)

    def _compute_loss(self, batch: Mapping[str, Any], items: Tensor | None, **asked: Any) -> Any:
        script = self.script
        asked |= {"num_items_in_batch": items} if takes(script.compute_loss, "num_items_in_batch") else {}
        return script.compute_loss(self.stock.model, script._prepare_inputs(dict(batch)), **asked)

    def compiled(self) -> AbstractContextManager[None]:
        """Within it, calling the model launches its one graph. A script's own code around the call is never traced."""
        return around(self.stock.model, self.attempt.run) if self.attempt.is_on else nullcontext()


def _times(mean: Tensor, count: Tensor, divisor: int = 1) -> Tensor:
    """A mean is NaN when nothing is scored. Gaudi's autocast would round the product."""
    with torch.autocast(count.device.type, enabled=False):
        return torch.where(count > 0, mean.float().reshape(()), 0) * (count / divisor if divisor > 1 else count)


def one_or_tuple(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None

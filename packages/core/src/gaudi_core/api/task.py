"""Any transformers model as a `Task`, through its own forward pass."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.generic import find_labels

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.examples import CollatedExamples, Collator, ModelInputs
from gaudi_core.common.errors import UserError
from gaudi_core.kernels.recompute import enable_recompute
from gaudi_core.kernels.stock import listed_blocks, prepare_stock
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import find_mismatch
from gaudi_core.training.task import NO_LABEL, Batch, Task

_NOT_PREDICTIONS = ("loss", "past_key_values")


class _ModelForward(nn.Module):
    def __init__(self, model: Any, inputs: ModelInputs, preprocess: Callable[[Any, Any], Any] | None) -> None:
        super().__init__()
        self.model = model
        self._labels = inputs.labels
        self._preprocess = preprocess
        self._gives_sum = _is_a(model, "ForCTC") and model.config.ctc_loss_reduction == "sum"
        self._options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        self._ignored = {*_NOT_PREDICTIONS, *getattr(model.config, "keys_to_ignore_at_inference", ())}

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        outputs = self.model(**self._options | inputs["model"])
        labels = [inputs["model"][name] for name in self._labels if name in inputs["model"]]
        if not isinstance(outputs, Mapping):
            names = ["loss"] * bool(labels) + [f"output {index}" for index in range(len(outputs))]
            outputs = dict(zip(names, outputs, strict=False))
        results = {}
        if outputs.get("loss") is not None and self._gives_sum:
            results["loss"] = outputs["loss"].float()
        elif outputs.get("loss") is not None:
            # The model gives a mean, which is NaN when nothing is scored. Gaudi's autocast would round the product.
            with torch.autocast(inputs["count"].device.type, enabled=False):
                results["loss"] = torch.where(inputs["count"] > 0, outputs["loss"].float(), 0) * inputs["count"]
        elif self.training:
            raise UserError(f"The model returned no loss from {', '.join(inputs['model'])}. The batches need labels.")
        if inputs["keeps_outputs"]:
            kept = [value for name, value in outputs.items() if name not in self._ignored and isinstance(value, Tensor)]
            if self._preprocess is not None:
                processed = self._preprocess(_one_or_tuple(kept), _one_or_tuple(labels))
                kept = [processed] if isinstance(processed, Tensor) else list(processed)
            results |= {f"prediction {index}": value for index, value in enumerate(kept)}
        return results


class ModelTask(Task):
    """Any transformers model, trained through its own forward pass."""

    metric_names = None
    compute_metrics: Callable[[Any], Mapping[str, Any]] | None = None

    def __init__(
        self,
        model: Any,
        processor: Any,
        args: GaudiTrainingArguments,
        runtime: Runtime,
        preprocess: Callable[[Any, Any], Any] | None,
    ) -> None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise UserError(f"GaudiTrainer does not support {type(model).__name__} as model. Pass a PreTrainedModel.")
        self.model = model
        self._processor = processor
        self._runtime = runtime
        self._inputs = _describe_inputs(model, args, runtime)
        self.module = _ModelForward(model, self._inputs, preprocess)
        self.blocks = list(listed_blocks(model))
        self.flops_per_token = 6.0 * model.num_parameters(exclude_embeddings=True)
        runtime.record.kernels["forward"] = "the model's own"
        if args.gradient_checkpointing:
            enable_recompute(model)
        prepare_stock(model, runtime)

    def examples(self, dataset: Any, name: str, collator: Collator | None, keeps_outputs: bool) -> CollatedExamples:
        if collator is None:
            pads = (transformers.PreTrainedTokenizerBase, transformers.SequenceFeatureExtractor)
            can_pad = isinstance(self._processor, pads)
            collator = (
                transformers.DataCollatorWithPadding(self._processor) if can_pad else transformers.default_data_collator
            )
        return CollatedExamples(dataset, name, collator, self._inputs, self._runtime, keeps_outputs)

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if not batch.inputs["keeps_outputs"]:
            return {}
        inputs = batch.inputs["model"]
        kept = {name: value for name, value in outputs.items() if name != "loss"}
        kept |= {f"label {name}": inputs[name] for name in self._inputs.labels if name in inputs}
        arrays = {
            name: [(value.float() if value.is_floating_point() else value).numpy()] for name, value in kept.items()
        }
        return {"rows": list(batch.rows), **arrays}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        if self.compute_metrics is None or not any(name.startswith("label") for name in totals):
            return {}
        computed = self.compute_metrics(transformers.EvalPrediction(*gather_predictions(totals)))
        return {
            name.removeprefix("eval_"): value.tolist() if hasattr(value, "tolist") else value
            for name, value in computed.items()
        }

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self._processor is not None:
            self._processor.save_pretrained(folder)


def gather_predictions(totals: Mapping[str, Any]) -> tuple[Any, Any]:
    """Predictions and labels in the data's order: each one array, a tuple of several, or None."""
    order = np.argsort(totals["rows"])

    def join(parts: list[Any]) -> Any:
        largest = np.max([part.shape for part in parts], axis=0)
        padding = [[(0, 0), *((0, extra) for extra in (largest - part.shape)[1:])] for part in parts]
        padded = [np.pad(part, pad, constant_values=NO_LABEL) for part, pad in zip(parts, padding, strict=True)]
        return np.concatenate(padded)[order]

    predictions, labels = (
        _one_or_tuple([join(parts) for name, parts in totals.items() if name.startswith(kind)])
        for kind in ("prediction", "label")
    )
    return predictions, labels


def _one_or_tuple(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


def _is_a(model: Any, suffix: str) -> bool:
    return any(kind.__name__.endswith(suffix) for kind in type(model).__mro__)


def _describe_inputs(model: Any, args: GaudiTrainingArguments, runtime: Runtime) -> ModelInputs:
    config = model.config
    labels = args.label_names or find_labels(type(model))
    columns = {*inspect.signature(model.forward).parameters, "label", "label_ids", *labels}
    is_causal = any(_is_a(model, name) for name in ("ForCausalLM", *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
    shifts = is_causal and not config.is_encoder_decoder
    pad_id = getattr(config, "pad_token_id", None) or 0
    pad_values = {"input_ids": pad_id, "attention_mask": 0, "token_type_ids": 0, "labels": NO_LABEL}
    return ModelInputs(
        columns if args.remove_unused_columns else None,
        labels,
        loss_terms="rows" if _is_a(model, "ForCTC") else "shifted labels" if shifts else "labels",
        pad_values={} if config.is_encoder_decoder else pad_values,  # whose labels have a width of their own
        agree=partial(_agree, model, runtime),
    )


def _agree(model: Any, runtime: Runtime, inputs: Mapping[str, Any], padded: Mapping[str, Any]) -> bool:
    def results(batch: Mapping[str, Any]) -> dict[str, Tensor]:
        with torch.no_grad():
            outputs = model(**runtime.to_device(batch), return_dict=True)
        return {name: value.cpu().nan_to_num() for name, value in outputs.items() if isinstance(value, Tensor)}

    def cut_to_size() -> dict[str, Tensor]:
        return {name: value[tuple(map(slice, expected[name].shape))] for name, value in results(padded).items()}

    was_training = model.training
    model.eval()
    expected = results(inputs)
    mismatch = find_mismatch(
        cut_to_size, lambda: expected, torch.float32 if model.dtype == torch.float32 else torch.bfloat16
    )
    model.train(was_training)
    return mismatch is None

"""A script's model as a `Task`, through its own forward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.examples import CollatedExamples, Collating
from gaudi_core.api.forward import ScriptForward
from gaudi_core.api.inputs import describe_inputs, takes, unwrapped
from gaudi_core.api.overrides import has_own_loss, overrides
from gaudi_core.api.predictions import Kept, as_arrays
from gaudi_core.api.weights import load_weights, save_weights
from gaudi_core.api.widths import Inputs
from gaudi_core.common.console import notice
from gaudi_core.kernels.recompute import enable_recompute, recompute_inside_hooks, recomputes
from gaudi_core.kernels.stock import StockPass
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.selfcheck import find_mismatch
from gaudi_core.training.task import BY_SCRIPT, UPDATE_TERMS, Batch, Task

_notice_once = cache(notice)


class ModelTask(Task):
    """It reads the functions and the processor of its `script`, a `GaudiTrainer`, when it needs them."""

    metric_names = None
    can_run = True
    """Not while some weights are sharded and no strategy gathers them yet."""

    def __init__(self, model: Any, args: GaudiTrainingArguments, runtime: Runtime, script: Any = None) -> None:
        self.model, self.args, self._runtime, self._script = model, args, runtime, script
        base = unwrapped(model)
        has_switch = hasattr(base, "gradient_checkpointing_enable")
        if args.gradient_checkpointing and has_switch:
            enable_recompute(base)
        stock = StockPass(model, runtime, recompute=args.gradient_checkpointing and not has_switch)
        runtime.record.kernels["forward"] = "the model's own"
        self.blocks = stock.blocks
        for block in self.blocks if runtime.mode == "compile" and recomputes(base) else ():
            recompute_inside_hooks(block)  # also in one graph, for the sake of fused attention's dropout
        self.module = self.forward = ScriptForward(stock, runtime)
        """DeepSpeed replaces the first."""
        self.forward.script = script
        self._unplanned: list[tuple[CollatedExamples, bool]] = []
        self.describe(args.label_names)
        tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
        self.flops_per_token = 6.0 * sum(each.numel() for each in model.parameters() if id(each) not in tables)

    def describe(self, label_names: Sequence[str] | None) -> None:
        self.inputs = self.forward.inputs = describe_inputs(self.model, label_names)

    def collating(self, collator: Any) -> Collating:
        return Collating(collator, self.inputs.columns if self.args.remove_unused_columns else None)

    def examples(
        self,
        dataset: Any,
        name: str,
        collating: Collating,
        keeps_outputs: bool | None = None,
        ignore_keys: Sequence[str] | None = None,
    ) -> CollatedExamples:
        """For training, or with `keeps_outputs` for evaluation."""
        script, runtime, trains = self._script, self._runtime, keeps_outputs is None
        by_script = script is not None and (
            has_own_loss(script) or (not trains and overrides(script, "prediction_step"))
        )
        asked = {
            BY_SCRIPT: by_script,
            "keeps_outputs": bool(keeps_outputs),
            "ignore_keys": ignore_keys and tuple(ignore_keys),
        }
        data = CollatedExamples(dataset, name, collating, self.inputs, partial(self._weigh, asked))
        # What a script makes of the logits may have no entry for each row, and could not be sorted back.
        preprocesses = keeps_outputs and script.preprocess_logits_for_metrics is not None
        data.keeps_order = bool(by_script or preprocesses or not self.args.eval_do_concat_batches)
        data.by_script = by_script
        config = getattr(unwrapped(self.model), "config", None)
        for key in ("hidden_states", "attentions") if keeps_outputs else ():
            if getattr(config, f"output_{key}", False) and key not in (ignore_keys or ()):
                _notice_once(f"Predictions leave out the model's {key}. Your own prediction_step can return them.")
        # A collator may draw from torch's generator, which on a CPU is also the one that dropout uses.
        data.has_threads = runtime.device.type != "cpu"
        self._unplanned += [(data, trains)] * (runtime.max_shapes is not None)
        self.plan_widths()
        return data

    def plan_widths(self) -> None:
        while self._unplanned and self.can_run:
            data, trains = self._unplanned.pop(0)
            data.plan_widths(partial(self._agree, trains), self._runtime)

    def _weigh(self, asked: dict[str, Any], inputs: Inputs, rows: int, trains: bool) -> tuple[int, dict[str, Any]]:
        if not (asked[BY_SCRIPT] and trains):
            count = rows if asked[BY_SCRIPT] else self.inputs.count(inputs, rows)
            return count, asked | {"count": torch.tensor(float(count))}
        # As in transformers: a loss that is told the update's count must divide by it, and others are averaged.
        counts = self.counts_items(inputs)
        is_divided = counts or self._script.compute_loss_func is not None
        is_divided = is_divided if self._script.loss_is_scaled_for_ga is None else self._script.loss_is_scaled_for_ga
        beside = (
            asked | {"counts_items": counts and is_divided} | ({UPDATE_TERMS: torch.tensor(1)} if is_divided else {})
        )
        return int(self.inputs.count_labels(inputs)) if counts and is_divided else 1, beside

    def counts_items(self, inputs: Inputs) -> bool:
        """Whether `compute_loss` gets a `num_items_in_batch` for this batch."""
        script = self._script
        is_wanted = script.model_accepts_loss_kwargs or script.compute_loss_func is not None
        has_labels = isinstance(inputs.get("labels"), Tensor)
        return is_wanted and has_labels and takes(script.compute_loss, "num_items_in_batch")

    def _agree(self, trains: bool, inputs: Inputs, padded: Inputs) -> bool:
        runtime, module, was_training = self._runtime, self.module, self.model.training
        needs_loss = trains or self.forward.labels_of(inputs) is not None
        by_script = self._script is not None and has_own_loss(self._script) and needs_loss
        items = self.inputs.count_labels(inputs) if by_script and self.counts_items(inputs) else None
        asked = {"is_trial": True, BY_SCRIPT: by_script, "items": items}

        def results(batch: Inputs) -> dict[str, Tensor]:
            # Through the module, within which sharded weights are whole. Its shapes are not worth a graph.
            uncompiled = torch.compiler.set_stance("force_eager") if runtime.mode == "compile" else nullcontext()
            with torch.no_grad(), runtime.keeping_generators(), uncompiled:
                outputs = module(runtime.to_device({"model": batch, **asked}))
            return {name: each.cpu().nan_to_num() for name, each in outputs.items()}

        def cut_to_size() -> dict[str, Tensor]:
            return {name: each[tuple(map(slice, expected[name].shape))] for name, each in results(padded).items()}

        module.eval()
        expected = results(inputs)
        is_exact = all(each.dtype == torch.float32 for each in self.model.parameters())
        mismatch = find_mismatch(cut_to_size, lambda: expected, torch.float32 if is_exact else torch.bfloat16)
        module.train(was_training)
        return mismatch is None

    def infer(self, batch: Batch, forward: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        outputs = forward(batch)
        batch.inputs["form"] = self.forward.form_of(batch.inputs, outputs)
        self._script._reporter.fire("on_prediction_step")
        return outputs

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        if not batch.inputs["keeps_outputs"]:
            return {}
        inputs, (shape, leaves), wanted = (
            batch.inputs["model"],
            batch.inputs["form"],
            self.args.include_for_metrics or (),
        )
        predictions, labels = pytree.tree_unflatten(
            [outputs.get(str(at), each) for at, each in enumerate(leaves)], shape
        )
        has_losses = "loss" in wanted and "loss" in outputs
        kept = Kept(
            predictions,
            labels if batch.inputs[BY_SCRIPT] else self.forward.labels_of(inputs),
            inputs[getattr(self.model, "main_input_name", "input_ids")] if "inputs" in wanted else None,
            np.full(len(batch.rows), float(outputs["loss"]) / max(1, batch.count)) if has_losses else None,
        )
        return {"batches": [(batch.rows, as_arrays(kept))]}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """`GaudiTrainer` computes them, from the predictions that it also returns."""
        return {}

    def own_optimization(self, total_steps: int) -> tuple[Any, Any]:
        return self._script._own_optimization(total_steps)  # type: ignore[no-any-return]

    def save(self, folder: Path) -> None:
        save_weights(self.model, folder)
        processor = self._script.processing_class
        if processor is None:
            processor = getattr(self._script.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)

    def load_weights(self, folder: Path) -> None:
        load_weights(self.model, folder)

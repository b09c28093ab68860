"""`GaudiTrainer`'s data loaders, evaluation and prediction."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gaudi_core.api.losses import Losses
from gaudi_core.api.overrides import check_overrides, overrides, refuse_keywords
from gaudi_core.common.errors import UserError
from gaudi_core.runtime.world import current_world

if TYPE_CHECKING:
    from gaudi_core.api.examples import CollatedExamples


class PredictionOutput(NamedTuple):
    predictions: Any
    label_ids: Any
    metrics: dict[str, float]


class Evaluating(Losses):
    _held: dict[object, tuple[Any, "CollatedExamples"]]
    """While it trains: each evaluation set, as it was measured the first time."""

    def get_train_dataloader(self) -> Any:
        """For a script to look at. The run has its own order, and reads `train_dataset` itself."""
        from torch.utils.data import DistributedSampler

        from gaudi_core.api.examples import check_dataset, is_stream

        args, world, dataset = self.args, current_world(), self.train_dataset
        check_dataset(dataset, "train_dataset")
        sampler: Any = (
            None if is_stream(dataset) else DistributedSampler(dataset, world.size, world.rank, seed=args.seed)
        )
        options = {"sampler": sampler, "drop_last": args.dataloader_drop_last}
        return self._loader(dataset, "train_dataset", args.per_device_train_batch_size, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Of all rows in their order. A text names one of several sets in `eval_dataset`."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._loader(dataset, "eval_dataset", self.args.per_device_eval_batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._loader(test_dataset, "test_dataset", self.args.per_device_eval_batch_size)

    def _loader(self, dataset: Any, name: str, batch_size: int, **options: Any) -> Any:
        from torch.utils.data import DataLoader

        from gaudi_core.api.examples import check_dataset
        from gaudi_core.api.inputs import default_collator

        check_dataset(dataset, name)
        collator = default_collator(self.processing_class) if self.data_collator is None else self.data_collator
        loader = DataLoader(dataset, batch_size, collate_fn=self._placed.refresh().collating(collator), **options)
        vars(loader)["name"] = name
        return loader

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """transformers' `EvalLoopOutput`. The loader gives the rows, the collator and the batch size."""
        from transformers.trainer_utils import EvalLoopOutput

        from gaudi_core.api.predictions import Kept, join

        args, placed, prefix = self.args, self._placed, metric_key_prefix
        check_overrides(type(self), vars(self))
        keeps = not (args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        placed.for_evaluation().module.eval()  # the script may have switched the model inside it
        data = self._evaluation_data(dataloader, keeps, ignore_keys)
        self.callback_handler.eval_dataloader = dataloader
        evaluator = placed.evaluator(data.by_script, self.preprocess_logits_for_metrics, *ignore_keys or ())
        metrics, totals = evaluator.evaluate(data, not self.is_in_train, prefix, dataloader.batch_size)
        kept = join(totals["batches"], args.eval_do_concat_batches) if keeps else Kept(None, None, None, None)
        return EvalLoopOutput(kept.predictions, kept.label_ids, metrics | self._score(kept, prefix), len(data))

    def _evaluation_data(self, loader: Any, keeps: bool, ignore_keys: Sequence[str] | None) -> "CollatedExamples":
        from torch.utils.data import DataLoader, SequentialSampler

        from gaudi_core.api.examples import Collating, is_stream

        is_plain = isinstance(loader, DataLoader) and loader.batch_size and not loader.drop_last
        if not is_plain or not (is_stream(loader.dataset) or isinstance(loader.sampler, SequentialSampler)):
            raise UserError(
                "evaluation_loop takes a DataLoader of all rows in their order, and shares them out itself. "
                "Remove its sampler, batch_sampler, shuffle and drop_last."
            )
        dataset, collating = loader.dataset, loader.collate_fn
        collating = collating if isinstance(collating, Collating) else Collating(collating)
        held = self._held if self.is_in_train else {}
        if (key := (id(dataset), keeps, *(ignore_keys or ()))) not in held:
            rows, name = list(dataset) if is_stream(dataset) else dataset, vars(loader).get("name", "the DataLoader")
            held[key] = dataset, self._placed.task.examples(rows, name, collating, keeps, ignore_keys)
        return held[key][1].collated_by(collating)

    def _check_evaluation_sets(self) -> None:
        """So that a fault in one shows before training. A script's own methods may need none, or other ones."""
        if not any(overrides(self, name) for name in ("evaluate", "get_eval_dataloader", "evaluation_loop")):
            keeps = self.compute_metrics is not None and not self.args.prediction_loss_only
            for each in self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]:
                self._evaluation_data(self.get_eval_dataloader(each), keeps, None)

    def _score(self, kept: Any, prefix: str) -> dict[str, Any]:
        from transformers import EvalPrediction

        if self.compute_metrics is None or kept.predictions is None or kept.label_ids is None:
            return {}
        named = {
            name.removeprefix(f"{prefix}_" if name.startswith(f"{prefix}_") else "eval_"): value
            for name, value in self.compute_metrics(EvalPrediction(*kept)).items()
        }
        return {f"{prefix}_{name}": each.tolist() if hasattr(each, "tolist") else each for name, each in named.items()}

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **unsupported: Any,
    ) -> dict[str, Any]:
        """Of a dict of sets each is scored alone, with its name after the prefix."""
        from gaudi_core.training.meter import memory_metrics

        refuse_keywords("GaudiTrainer.evaluate", unsupported)
        if isinstance(sets := self.eval_dataset if eval_dataset is None else eval_dataset, Mapping):
            metrics: dict[str, Any] = {}
            for name, each in sets.items():
                asked: dict[str, Any] = {"ignore_keys": ignore_keys, "metric_key_prefix": f"{metric_key_prefix}_{name}"}
                metrics |= self.evaluate(eval_dataset=name if eval_dataset is None else each, **asked)
            return metrics
        loss_only = True if self.compute_metrics is None else None
        loader = self.get_eval_dataloader(eval_dataset)
        asked = {"prediction_loss_only": loss_only, "ignore_keys": ignore_keys, "metric_key_prefix": metric_key_prefix}
        metrics = self.evaluation_loop(loader, description="Evaluation", **asked).metrics | memory_metrics(
            self._runtime
        )
        self.log(metrics)
        self._reporter.fire("on_evaluate", metrics)
        return dict(metrics)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        **unsupported: Any,
    ) -> PredictionOutput:
        """Predictions and labels are NumPy arrays in the data's order, padded with -100 to one length."""
        from gaudi_core.training.meter import memory_metrics

        refuse_keywords("GaudiTrainer.predict", unsupported)
        asked: dict[str, Any] = {"ignore_keys": ignore_keys, "metric_key_prefix": metric_key_prefix}
        output = self.evaluation_loop(self.get_test_dataloader(test_dataset), description="Prediction", **asked)
        metrics = output.metrics | memory_metrics(self._runtime)
        self._reporter.fire("on_predict", metrics)
        return PredictionOutput(output.predictions, output.label_ids, metrics)

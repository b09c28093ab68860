"""`GaudiTrainer`. It imports torch late, so that `configure` can follow `from gaudi_core import GaudiTrainer`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError
from gaudi_core.common.files import replacing_files, write_json
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.storage.checkpoints import STATE_NAME, list_checkpoints, newest_whole_checkpoint
from gaudi_core.storage.output import check_writable, locked
from gaudi_core.storage.state import TrainerState
from gaudi_core.storage.upload import HubRepository

# Methods that subclasses of transformers' Trainer override. Our loop would pass them over without a word.
_HOOKS = """compute_loss training_step prediction_step evaluation_loop create_optimizer create_scheduler log
create_optimizer_and_scheduler get_train_dataloader get_eval_dataloader get_test_dataloader _get_train_sampler _save"""


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class PredictionOutput(NamedTuple):
    predictions: Any
    label_ids: Any
    metrics: dict[str, float]


class GaudiTrainer:
    """Trains and evaluates a transformers model on a Gaudi, a GPU or a CPU."""

    def __init__(
        self,
        model: Any = None,
        gaudi_config: GaudiConfig | None = None,
        args: GaudiTrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        tokenizer: Any = None,
        compute_metrics: Callable[[Any], Mapping[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        **unsupported: Any,
    ) -> None:
        _refuse("GaudiTrainer", unsupported)
        self.args = GaudiTrainingArguments() if args is None else args
        if not isinstance(self.args, GaudiTrainingArguments) or not isinstance(gaudi_config, GaudiConfig | None):
            raise UserError("args must be gaudi_core's GaudiTrainingArguments, and gaudi_config its GaudiConfig.")
        self.args.__post_init__()  # they may have been changed since
        self.args.announce_ignored()
        self._runtime = start_runtime(self.args, gaudi_config)

        from transformers import set_seed

        from gaudi_core.api.task import ModelTask
        from gaudi_core.training.evaluation import Evaluator
        from gaudi_core.training.placement import place

        self.model = model
        self.gaudi_config = self._runtime.config
        self.data_collator = data_collator
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.compute_metrics = compute_metrics
        self.state = TrainerState()
        self._task = ModelTask(model, self.processing_class, self.args, self._runtime, preprocess_logits_for_metrics)
        if self.args.push_to_hub and self.is_world_process_zero():
            HubRepository(self.args, Path(self.args.output_dir))
        set_seed(self.args.seed)
        place(self._task, self._runtime)
        self._evaluator = Evaluator(self._task, self.args, self._runtime)
        self._saved_splits = ["train", "eval"]

    def __init_subclass__(cls) -> None:
        if overridden := [name for name in _HOOKS.split() if name in vars(cls)]:
            raise UserError(
                f"GaudiTrainer does not support overriding {', '.join(overridden)}: it would never be called."
            )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"GaudiTrainer does not support {name}")

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **unsupported: Any) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint folder, or True for the newest in `output_dir`."""
        from gaudi_core.api.trial import STOCK_TRIAL
        from gaudi_core.training.stepcheck import check_step_once
        from gaudi_core.training.trainer import Trainer

        _refuse("GaudiTrainer.train", unsupported)
        output = Path(self.args.output_dir)
        check_writable(output)
        checkpoint = self._checkpoint(resume_from_checkpoint)
        self._task.train_data = self._examples(self.train_dataset, "train_dataset", keeps_outputs=False)
        evaluates = self.args.eval_strategy != "no"
        self._task.eval_data = self._examples(self.eval_dataset, "eval_dataset") if evaluates else None
        from gaudi_core.api.packing import packed_task
        from gaudi_core.training.batch_size import find_batch_size

        packed = self.args.use_packed_path and self._task._inputs.loss_terms == "shifted labels"
        packed = packed and packed_task(self._task, self.args, self._runtime)
        task, trial, package = (
            (packed[0], packed[1].trial, packed[1].package) if packed else (self._task, STOCK_TRIAL, "gaudi-core")
        )
        check_step_once(trial, package, self.args, self._runtime, len(task.blocks))
        find_batch_size(task, self.args, self._runtime, checkpoint)
        trainer = Trainer(task, self.args, self._runtime, self._evaluator, checkpoint)
        if checkpoint is None and list_checkpoints(output) and not self.args.overwrite_output_dir:
            notice(f"Starting afresh, though {output} has checkpoints. resume_from_checkpoint=True would use them.")
        self.state = trainer.state
        with locked(self._folder()) if self.is_world_process_zero() else nullcontext():
            metrics = trainer.train()
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval", **unsupported: Any
    ) -> dict[str, Any]:
        _refuse("GaudiTrainer.evaluate", unsupported)
        data = self._examples(self.eval_dataset if eval_dataset is None else eval_dataset, "eval_dataset")
        metrics, _ = self._evaluate(data, metric_key_prefix)
        metrics |= {"epoch": self.state.epoch} if self.state.global_step else {}
        self.state.log_history.append({**metrics, "step": self.state.global_step})
        return metrics

    def predict(self, test_dataset: Any, *, metric_key_prefix: str = "test", **unsupported: Any) -> PredictionOutput:
        """Predictions and labels are NumPy arrays in the data's order, padded with -100 to one length."""
        from gaudi_core.api.task import gather_predictions

        _refuse("GaudiTrainer.predict", unsupported)
        data = self._examples(test_dataset, "test_dataset", keeps_outputs=True)
        metrics, totals = self._evaluate(data, metric_key_prefix)
        return PredictionOutput(*gather_predictions(totals), metrics)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Write the model, its processor, `gaudi_config.json` and `run.json`. With `args.push_to_hub`, upload them."""
        self._write_model(output_dir)
        if self.args.push_to_hub:
            self._upload(output_dir)

    def push_to_hub(self, commit_message: str | None = None, **unsupported: Any) -> str | None:
        """Save the model and upload it. The first process gets the commit's address."""
        _refuse("GaudiTrainer.push_to_hub", unsupported)
        self._write_model(None)
        return self._upload(None, commit_message)

    def _upload(self, output_dir: str | Path | None, message: str | None = None) -> str | None:
        if not self.is_world_process_zero():
            return None
        return HubRepository(self.args, Path(self.args.output_dir)).upload(self._folder(output_dir), message)

    def _write_model(self, output_dir: str | Path | None) -> None:
        from gaudi_core.storage.results import describe_run
        from gaudi_core.training.checkpointer import save_model

        if not self.is_world_process_zero():
            return
        with replacing_files(self._folder(output_dir)) as staging:
            save_model(self._task, self._runtime, staging)
            write_json(staging / "run.json", describe_run(self.args, self._runtime, "gaudi-core"))

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        from gaudi_core.storage.results import print_metrics

        if self.is_world_process_zero():
            print_metrics(split, metrics)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        from gaudi_core.storage.results import save_metrics

        self._saved_splits += [split] if combined else []
        if self.is_world_process_zero():
            save_metrics(self._folder(), split, metrics, combine=self._saved_splits if combined else ())

    def save_state(self) -> None:
        if self.is_world_process_zero():
            write_json(self._folder() / STATE_NAME, asdict(self.state))

    def is_world_process_zero(self) -> bool:
        return current_world().is_main

    def _folder(self, given: str | Path | None = None) -> Path:
        folder = Path(given or self.args.output_dir)
        check_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _checkpoint(self, asked: str | Path | bool | None) -> Path | None:
        asked = self.args.resume_from_checkpoint if asked is None else asked
        if asked is not True:
            return Path(asked) if asked else None
        if checkpoint := newest_whole_checkpoint(Path(self.args.output_dir)):
            return checkpoint
        raise UserError(f"{self.args.output_dir} has no checkpoint to resume. Leave resume_from_checkpoint out.")

    def _examples(self, dataset: Any, name: str, keeps_outputs: bool | None = None) -> Any:
        self._task.compute_metrics = self.compute_metrics
        keeps_outputs = self.compute_metrics is not None if keeps_outputs is None else keeps_outputs
        return self._task.examples(dataset, name, self.data_collator, keeps_outputs)

    def _evaluate(self, data: Any, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
        from gaudi_core.training.meter import memory_metrics

        self._task.module.eval()  # the user may have switched the model inside it
        metrics, totals = self._evaluator.evaluate(data, final=True, prefix=prefix)
        return metrics | memory_metrics(self._runtime), totals


def _refuse(where: str, keywords: Mapping[str, Any]) -> None:
    """Keywords left at transformers' defaults ask for nothing, and pass."""
    if asked := [name for name, value in keywords.items() if value not in (None, [], (None, None))]:
        raise UserError(f"{where} does not support {', '.join(asked)}. Remove {'them' if len(asked) > 1 else 'it'}.")

"""`GaudiTrainer`. It imports torch late, so that `configure` can follow `from gaudi_core import GaudiTrainer`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.evaluating import Evaluating
from gaudi_core.api.evaluating import PredictionOutput as PredictionOutput
from gaudi_core.api.optimizing import Optimizing
from gaudi_core.api.overrides import check_overrides, refuse_keywords
from gaudi_core.api.saving import Saving
from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, is_out_of_memory
from gaudi_core.common.signals import telling_where
from gaudi_core.config.gaudi_config import GaudiConfig
from gaudi_core.runtime.start import start_runtime
from gaudi_core.storage.advice import way_afresh
from gaudi_core.storage.checkpoints import MANIFEST_NAME, find_damage, list_checkpoints, newest_whole_checkpoint
from gaudi_core.storage.output import check_writable, locked
from gaudi_core.storage.upload import HubRepository

if TYPE_CHECKING:
    from gaudi_core.training.trainer import Trainer


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class GaudiTrainer(Evaluating, Optimizing, Saving):
    """Trains and evaluates a model on a Gaudi, a GPU or a CPU, with the members of transformers' `Trainer`."""

    _run: "Trainer | None" = None
    _made_for_run: Sequence[Any] = ()
    """The optimizer and the scheduler, if the last run made them. The next one makes its own."""

    def __init__(
        self,
        model: Any = None,
        gaudi_config: GaudiConfig | None = None,
        args: GaudiTrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Mapping[str, Any]] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[Any], Mapping[str, Any]] | None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] | None = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, Mapping[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        *,
        tokenizer: Any = None,
        **unsupported: Any,
    ) -> None:
        refuse_keywords("GaudiTrainer", unsupported)
        self.args = GaudiTrainingArguments() if args is None else args
        if not isinstance(self.args, GaudiTrainingArguments) or not isinstance(gaudi_config, GaudiConfig | None):
            raise UserError("args must be gaudi_core's GaudiTrainingArguments, and gaudi_config its GaudiConfig.")
        self.optimizer, self.lr_scheduler = optimizers or (None, None)
        if self.optimizer is not None and not hasattr(self.optimizer, "param_groups"):
            raise UserError("optimizers takes a torch optimizer and its scheduler, either of which may be None.")
        if model_init is not None and (model is not None or self.optimizer or self.lr_scheduler):
            raise UserError("model_init makes a new model for each run. Remove it, or remove model and optimizers.")
        if self.optimizer and optimizer_cls_and_kwargs:
            raise UserError("optimizers and optimizer_cls_and_kwargs each give an optimizer. Remove one.")
        self.args.__post_init__()  # they may have been changed since
        self.args.announce_ignored()
        self._runtime = start_runtime(self.args, gaudi_config)

        from transformers import set_seed
        from transformers.trainer_pt_utils import LabelSmoother

        from gaudi_core.api.placed import PlacedModel
        from gaudi_core.training.reporting import Reporter

        self.model_init = model_init
        self.model = model if model_init is None else self._new_model()
        self.gaudi_config = self._runtime.config
        self.data_collator = data_collator
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.processing_class = tokenizer if processing_class is None else processing_class
        self.compute_loss_func = compute_loss_func
        self.compute_metrics = compute_metrics
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        if self.args.label_smoothing_factor:
            self.label_smoother = LabelSmoother(self.args.label_smoothing_factor)
        self._reporter = Reporter(self.args)
        for callback in callbacks or ():
            self.add_callback(callback)
        if self.args.push_to_hub and self.is_world_process_zero():
            HubRepository(self.args, Path(self.args.output_dir))
        set_seed(self.args.seed)
        self._placed = PlacedModel(self, self._runtime)
        self._reporter.fire("on_init_end")

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        check_overrides(cls, {})

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"GaudiTrainer does not support {name}")

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        *,
        ignore_keys_for_eval: list[str] | None = None,
        **unsupported: Any,
    ) -> TrainOutput:
        """`resume_from_checkpoint` is a checkpoint folder, or True for the newest in `output_dir`."""
        refuse_keywords("GaudiTrainer.train", unsupported)
        check_overrides(type(self), vars(self))
        output = Path(self.args.output_dir)
        check_writable(output)
        checkpoint = self._checkpoint(resume_from_checkpoint)
        evaluate = partial(self.evaluate, ignore_keys=ignore_keys_for_eval) if ignore_keys_for_eval else self.evaluate
        self.is_in_train, self._held = True, {}
        try:
            with telling_where():
                run = self._set_up_run(checkpoint)
            if self._is_origin(output):
                notice(f"{output} is the folder that the model came from, so save_model() will write over it.")
            if checkpoint is None and list_checkpoints(output) and not self.args.overwrite_output_dir:
                notice(f"Starting afresh, though {output} has checkpoints. resume_from_checkpoint=True would use them.")
            with locked(self._folder()) if self.is_world_process_zero() else nullcontext(), telling_where():
                metrics = run.train(evaluate, self.log)
        except RuntimeError as error:
            if is_out_of_memory(error):
                notice(f"The device ran out of memory. {self.args.memory_advice()}")
            raise
        finally:
            self.is_in_train, self._held = False, {}
        self._reporter.fire("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def _set_up_run(self, checkpoint: Path | None) -> "Trainer":
        from gaudi_core.api.run import set_up_run

        if self.model_init is not None and self._run is not None:
            self.model = self._new_model()
        earlier = self.optimizer, self.lr_scheduler
        given = self.optimizer, self.lr_scheduler = [None if each in self._made_for_run else each for each in earlier]
        self._run, self._made_for_run = None, ()
        task = self._placed.for_training()
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            self._check_evaluation_sets()
        run = self._run = set_up_run(self, task, self._runtime, self._reporter, checkpoint)
        self._placed.note_training(run.strategy)
        self.optimizer, self.lr_scheduler = run.strategy.optimization.optimizer, run.strategy.optimization.scheduler
        self._made_for_run = [each for each in (self.optimizer, self.lr_scheduler) if each not in given]
        if checkpoint and self.args.restore_callback_states_from_checkpoint:
            self._reporter.restore_callbacks()
        return run

    def _new_model(self) -> Any:
        from transformers import set_seed

        assert self.model_init is not None
        set_seed(self.args.seed)
        takes_trial = bool(inspect.signature(self.model_init).parameters)
        return self.model_init(None) if takes_trial else self.model_init()

    def _checkpoint(self, asked: str | Path | bool | None) -> Path | None:
        asked = self.args.resume_from_checkpoint if asked is None else asked
        if isinstance(asked, str | Path) and self._is_origin(Path(asked)):
            notice(f"{asked} is the model's own folder and no checkpoint, so training starts at the first step.")
            return None
        if asked is not True:
            if asked and Path(asked).is_dir() and (damage := find_damage(Path(asked))):
                raise UserError(f"Cannot resume from {asked}, which is damaged: {damage}. Name an earlier checkpoint.")
            return Path(asked) if asked else None
        if checkpoint := newest_whole_checkpoint(Path(self.args.output_dir), way_afresh(self.args)):
            return checkpoint
        raise UserError(f"{self.args.output_dir} has no checkpoint to resume. Leave resume_from_checkpoint out.")

    def _is_origin(self, folder: Path) -> bool:
        """Some example scripts resume from whichever local folder they loaded the model from."""
        return (
            self._came_from(folder)
            and not folder.resolve().name.startswith("checkpoint-")
            and not (folder / MANIFEST_NAME).exists()
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Scripts call it after `train`. A step that has its checkpoint keeps it."""
        refuse_keywords(
            "GaudiTrainer._save_checkpoint", {"trial": trial, "another model": model is not self.model or None}
        )
        if self._run is None:
            raise UserError("A checkpoint needs a run. Call train() first, or save_model().")
        if (self._run.saving.saved or (0,))[0] != self.state.global_step:
            self._run.saving.save(resumable=not self.args.save_only_model)
            self._reporter.fire("on_save")

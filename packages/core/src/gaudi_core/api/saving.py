"""What `GaudiTrainer` writes and uploads when a script asks: the model, its card, the metrics and the state."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gaudi_core.api.base import TrainerBase
from gaudi_core.api.overrides import refuse_keywords
from gaudi_core.common.files import write_json
from gaudi_core.storage.checkpoints import STATE_NAME
from gaudi_core.storage.model_files import replacing_model
from gaudi_core.storage.output import check_writable
from gaudi_core.storage.upload import HubRepository

Names = str | Sequence[str] | None


class Saving(TrainerBase):
    _saved_splits: tuple[str, ...] = ("train", "eval")

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Write the model, its processor, `gaudi_config.json` and `run.json`. With `args.push_to_hub`, upload them."""
        self._write_model(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self._upload(output_dir)

    def push_to_hub(self, commit_message: str | None = None, blocking: bool = True, **unsupported: Any) -> str | None:
        """Save the model and upload it, with a card if given `create_model_card`'s keywords.

        The first process gets the commit's address.
        """
        refuse_keywords("GaudiTrainer.push_to_hub", {"blocking=False": None if blocking else True})
        self._write_model(None)
        if unsupported:
            self.create_model_card(**unsupported)
        return self._upload(None, commit_message)

    def _upload(self, output_dir: str | Path | None, message: str | None = None) -> str | None:
        if not self.is_world_process_zero():
            return None
        return HubRepository(self.args, Path(self.args.output_dir)).upload(self._folder(output_dir), message)

    def _write_model(self, output_dir: str | Path | None) -> None:
        from gaudi_core.storage.results import describe_run
        from gaudi_core.training.checkpointer import save_model

        task = self._placed.refresh()
        with self._placed.whole_weights():
            if self.is_world_process_zero():
                folder = self._folder(output_dir)
                with replacing_model(folder, by_script=True, is_origin=self._came_from(folder)) as staging:
                    save_model(task, self._runtime, staging)
                    write_json(staging / "run.json", describe_run(self.args, self._runtime, "gaudi-core"))

    def create_model_card(
        self,
        language: Names = None,
        license: str | None = None,
        tags: Names = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: Names = None,
        dataset_tags: Names = None,
        dataset: Names = None,
        dataset_args: Names = None,
        **unsupported: Any,
    ) -> None:
        """Write `README.md` in `output_dir`, with the last evaluation's results."""
        from gaudi_core.storage.card import save_model_card
        from gaudi_core.storage.results import describe_run

        refuse_keywords("GaudiTrainer.create_model_card", unsupported)
        if not self.is_world_process_zero():
            return
        scored = [entry for entry in self.state.log_history if any(name.startswith("eval_") for name in entry)]
        data = {"data set": ", ".join(_listed(dataset)), "data set arguments": ", ".join(_listed(dataset_args))}
        metrics: Any = {name: each for name, each in data.items() if each} | (scored[-1] if scored else {})
        pipeline_tag, *other_tasks = _listed(tasks) or [None]
        save_model_card(
            self._folder(),
            self.args,
            describe_run(self.args, self._runtime, "gaudi-core"),
            pipeline_tag,
            metrics,
            title=model_name,
            base_model=finetuned_from or getattr(self.model, "name_or_path", None),
            tags=[*_listed(tags), *other_tasks],
            language=_listed(language) or None,
            license=license,
            datasets=_listed(dataset_tags) or None,
        )

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        from gaudi_core.storage.results import print_metrics

        if self.is_world_process_zero():
            print_metrics(split, metrics)

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        from gaudi_core.storage.results import save_metrics

        self._saved_splits += (split,) * combined
        if self.is_world_process_zero():
            save_metrics(self._folder(), split, metrics, combine=self._saved_splits if combined else ())

    def save_state(self) -> None:
        if self.is_world_process_zero():
            write_json(self._folder() / STATE_NAME, asdict(self.state))

    def _came_from(self, folder: Path) -> bool:
        origin = getattr(self.model, "name_or_path", None)
        return bool(origin) and folder.is_dir() and Path(str(origin)).resolve() == folder.resolve()

    def _folder(self, given: str | Path | None = None) -> Path:
        folder = Path(given or self.args.output_dir)
        check_writable(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _listed(names: Names) -> list[Any]:
    return [names] if isinstance(names, str) else list(names or ())

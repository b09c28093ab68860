"""Writing, rotating and restoring `checkpoint-N` folders. docs/checkpoints.md describes the format."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.files import explaining_full_disk, publish_folder, read_json_object, staging_folder, write_json
from gaudi_core.config.arguments import DataArguments, ModelArguments, TrainingArguments
from gaudi_core.config.lora import LoraArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.failures import failing_together
from gaudi_core.runtime.generators import host_generators, set_host_generators
from gaudi_core.runtime.world import World, current_world
from gaudi_core.storage.advice import way_afresh
from gaudi_core.storage.checkpoints import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    RNG_NAME,
    STATE_NAME,
    checkpoint_folder,
    checkpoint_step,
    list_checkpoints,
    remove_checkpoints,
    tensor_checksums,
)
from gaudi_core.storage.finite import check_finite
from gaudi_core.storage.model_files import superseded_folder
from gaudi_core.storage.output import ADAPTED_CONFIG_NAME, ADAPTER_CONFIG_NAME, WEIGHTS_PREFIX
from gaudi_core.storage.portable import make_portable
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_core.storage.state import Totals, TrainerState
from gaudi_core.training.direction import criterion_of
from gaudi_core.training.optimizers import ADAMW_FLAGS
from gaudi_core.training.origin import Origin
from gaudi_core.training.schedulers import SCHEDULE_FLAGS
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import Task

_SPLIT_FLAGS = ("per_device_train_batch_size", "gradient_accumulation_steps")
# With any of these changed, a checkpoint's step would point at other rows.
_ORDER_FLAGS = (
    *_SPLIT_FLAGS,
    "seed",
    "data_seed",
    "group_by_length",
    "dataloader_drop_last",
)
# With any of these or of AdamW's changed it is another experiment, unless the user names the checkpoint.
_SCHEDULE_FLAGS = ("learning_rate", *SCHEDULE_FLAGS, "max_grad_norm")
_IF_UNSAID: dict[str, Any] = {"--world_size": 1, "--deepspeed": None, "--streaming": False}
_INCIDENTAL_CONFIG_KEYS = {"_name_or_path", "architectures", "dtype", "transformers_version"}
_FOLLOW_A_METRIC = ("reduce_lr_on_plateau", "greedy")


class Checkpointer:
    """Build it before the strategy shards the model. All ranks must make the same calls."""

    def __init__(self, task: Task, strategy: Strategy, args: TrainingArguments, runtime: Runtime) -> None:
        self._task, self._strategy, self.args, self._runtime = task, strategy, args, runtime
        self._output = Path(args.output_dir)
        self._settings: dict[str, Any] = {f"--{name}": getattr(args, name) for name in _ORDER_FLAGS} | task.settings()
        self._settings["the training data"] = task.train_data.fingerprint if task.train_data else None
        self._settings["the number of trained weights"] = sum(map(torch.numel, task.trained_weights().values()))
        self._settings |= strategy.resume_settings(args)
        if isinstance(args, DataArguments):
            self._settings["--streaming"] = args.streaming
            self._settings |= {"--shuffle_buffer": args.shuffle_buffer} if args.streaming else {}
            self._settings |= {"--stratify": args.stratify} if hasattr(args, "stratify") else {}
        if isinstance(args, LoraArguments):
            self._settings |= {f"--{entry.name}": getattr(args, entry.name) for entry in fields(LoraArguments)}
        self._origin = Origin(args, task.needs_first_weights) if isinstance(args, ModelArguments) else None
        self._optimization = {f"--{name}": getattr(args, name) for name in ADAMW_FLAGS + _SCHEDULE_FLAGS}
        if args.lr_scheduler_type in _FOLLOW_A_METRIC:
            self._optimization["--metric_for_best_model"] = criterion_of(args)[0]
        self._first_step: int | None = 0
        """Where this process began, until its first checkpoint."""
        self._resumable: tuple[int, Path] | None = None
        self.restored: Mapping[str, Any] = {}
        """The manifest of the checkpoint that was restored."""

    @property
    def resumable(self) -> Path | None:
        """This run's newest checkpoint with the optimizer's state, unless rotation has taken it."""
        return self._resumable[1] if self._resumable and self._resumable[1].exists() else None

    @property
    def resumable_step(self) -> int | None:
        return self._resumable[0] if self._resumable else None

    def folder(self, step: int) -> Path:
        return checkpoint_folder(self._output, step)

    def save(self, state: TrainerState, totals: Totals, resumable: bool, owes_evaluation: bool = False) -> None:
        """The folder appears whole or not at all, and older ones go only after that."""
        target, world = self.folder(state.global_step), current_world()
        generators = world.gather(self._generators() if resumable else {})
        with shared_staging_folder(target.parent, world) as staging:
            with _writing(target):
                self.save_model(staging)
            if resumable:
                with _writing(target):
                    self._strategy.save_state(staging)
            with _writing(target):
                if world.is_main:
                    write_json(staging / STATE_NAME, asdict(state))
                    if resumable:
                        self._task.companion.save_state(staging)
                        save_file(
                            {key: value for each in generators for key, value in each.items()}, staging / RNG_NAME
                        )
                    write_json(staging / MANIFEST_NAME, self._manifest(staging, totals, owes_evaluation))
                    self._publish(staging, target, self.folder(state.best_global_step or state.global_step))
        if resumable:
            self._resumable = state.global_step, target
        world.barrier()

    def _manifest(self, staging: Path, totals: Totals, owes_evaluation: bool) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "optimization": self._optimization,
            "best_by": criterion_of(self.args),
            "totals": asdict(totals),
            "owes_evaluation": owes_evaluation,
            "checksums": tensor_checksums(staging),
        } | ({"origin": self._origin.record} if self._origin else {})

    def _publish(self, staging: Path, target: Path, best: Path) -> None:
        self._supersede_later_checkpoints()
        publish_folder(staging, target)
        if limit := self.args.save_total_limit:
            remove_checkpoints(self._output, keep={target, best}, limit=limit)

    def save_weights(self, step: int) -> Path:
        """The model alone, under a name that no resume looks for."""
        target, world = self._output / f"{WEIGHTS_PREFIX}{step}", current_world()
        with shared_staging_folder(self._output, world) as staging, _writing(target):
            self.save_model(staging)
            if world.is_main:
                publish_folder(staging, target)
        return target

    def save_model(self, folder: Path) -> None:
        """All ranks must call. The main one writes."""
        with self._strategy.gathered_weights():
            if current_world().is_main:
                save_model(self._task, self._runtime, folder)

    def _generator_key(self, name: str) -> str:
        return f"{name}.{rank}" if (rank := current_world().rank) else name

    def _generators(self) -> dict[str, torch.Tensor]:
        states = host_generators() | {self._runtime.device.type: self._runtime.rng_state()}
        return {self._generator_key(name): state for name, state in states.items()}

    def _supersede_later_checkpoints(self) -> None:
        """Those of another run, past the step where this one began, would win the rotation and the next resume."""
        if self._first_step is None:
            return
        output, source = self._output, Path(getattr(self._task.model, "name_or_path", "")).resolve()
        later = [folder for folder in list_checkpoints(output) if checkpoint_step(folder) > self._first_step]
        self._first_step = None
        if self.args.overwrite_output_dir and source not in map(Path.resolve, later):
            remove_checkpoints(output, keep=set(list_checkpoints(output)) - set(later))
        elif later:
            aside = superseded_folder(output)
            for folder in later:
                folder.rename(aside / folder.name)
            notice(f"The checkpoints of an earlier run are moved to {aside}.")

    def restore(self, folder: Path) -> tuple[TrainerState, Totals]:
        manifest = read_json_object(folder / MANIFEST_NAME) if (folder / MANIFEST_NAME).exists() else None
        if manifest is not None:
            self._check(folder, manifest)
        if manifest is None or not (folder / self._strategy.state_name).exists():
            way = "load the model from it, and leave resume_from_checkpoint out"
            if isinstance(self.args, ModelArguments):
                way = "give it as --model_name_or_path with another --output_dir"
                way += ", and remove --resume_from_checkpoint" * bool(self.args.resume_from_checkpoint)
            raise UserError(
                f"Cannot resume from {folder}: it has no {self._strategy.state_name}, so it was saved with "
                f"--save_only_model or by another tool. To train on from its weights, {way}."
            )
        try:
            state = TrainerState(**read_json_object(folder / STATE_NAME))
            totals = Totals(**manifest["totals"])
            self._strategy.load_state(folder, state.global_step, lambda: self._read_weights(folder))
            self._task.companion.load_state(folder)
            saved = load_file(folder / RNG_NAME)
            generators = {
                name: saved[key]
                for name in (*host_generators(), self._runtime.device.type)
                if (key := self._generator_key(name)) in saved
            }
            if generators:  # a rank that saved alone has kept only its own
                set_host_generators(generators)
        except (OSError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(
                f"{folder} is damaged ({first_line(error)}). Name an earlier one with --resume_from_checkpoint."
            ) from error
        if self._runtime.device.type in generators:
            self._runtime.set_rng_state(generators[self._runtime.device.type])
        self._first_step, self._resumable, self.restored = state.global_step, (state.global_step, folder), manifest
        return state, totals

    def load_model(self, folder: Path) -> None:
        """The weights alone."""
        with self._strategy.gathered_weights(changes=True):
            self._read_weights(folder)
        self._runtime.mark_step()

    def _read_weights(self, folder: Path) -> None:
        with quiet_transformers():
            self._task.load_weights(folder)
        self._runtime.mark_step()

    def _check(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        if manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {manifest.get('format_version')}, and this gaudi-core reads "
                f"{FORMAT_VERSION}. Upgrade gaudi-core."
            )
        settings = {**_IF_UNSAID, **self._task.settings_if_unsaid, **manifest.get("settings", {})}
        resplit = self._resplit(settings)
        changes = _changes(settings | resplit, self._settings)
        changes += self._origin.changes(folder, manifest) if self._origin else []
        config = folder / (ADAPTED_CONFIG_NAME if (folder / ADAPTER_CONFIG_NAME).exists() else "config.json")
        has_config = isinstance(self._task.model, PreTrainedModel) and config.name != ADAPTED_CONFIG_NAME
        saved = read_json_object(config) if has_config or config.exists() else {}
        current = json.loads(self._task.model.config.to_json_string()) if saved else {}
        changes += [
            f"the model's {key} has changed"
            for key in sorted(saved.keys() & current.keys() - _INCIDENTAL_CONFIG_KEYS)
            if saved[key] != current[key] and not isinstance(saved[key], dict)
        ]
        afresh = f"start afresh: {way_afresh(self.args)}"
        if changes:
            raise UserError(f"Cannot resume from {folder}: {'; '.join(changes)}. Undo that, or {afresh}.")
        changed = "; ".join(_changes(manifest.get("optimization", {}), self._optimization))
        if changed and isinstance(self.args, ModelArguments) and not self.args.resume_from_checkpoint:
            raise UserError(
                f"Cannot resume from {folder}: {changed}. To go on regardless, add --resume_from_checkpoint {folder}. "
                f"Or undo that, or {afresh}."
            )
        if changed := "; ".join(filter(None, [changed, *_changes(settings, resplit)])):
            notice(f"Since {folder}, {changed}.")

    def _resplit(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The batch size and accumulation, if they split the same updates. That is the cure for a lack of memory."""
        now = {f"--{name}": getattr(self.args, name) for name in _SPLIT_FLAGS}
        keeps_rows = self.args.auto_find_batch_size or not self.args.dataloader_drop_last
        return now if keeps_rows and math.prod(saved.get(name, 0) for name in now) == math.prod(now.values()) else {}


def _changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} has changed" + (f" from {old} to {current[name]}" if name.startswith("--") else "")
        for name, old in saved.items()
        if current.get(name, old) != old
    ]


@contextmanager
def shared_staging_folder(parent: Path, world: World) -> Iterator[Path]:
    """The main rank makes and removes it, and the others wait until it is there."""
    with ExitStack() as stack:
        with _writing(parent):
            name = stack.enter_context(staging_folder(parent)).name if world.is_main else ""
        yield Path(parent, world.gather(name)[0])


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    """A write that fails on one rank fails on all."""
    with failing_together(UserError, OSError), explaining_full_disk(target):
        yield


def save_model(task: Task, runtime: Runtime, folder: Path) -> None:
    with quiet_transformers():
        task.save(folder)
    check_finite(task.model, folder)
    make_portable(folder)
    runtime.config.save_pretrained(folder)

"""Writing, rotating and restoring `checkpoint-N` folders. docs/training.md describes the format."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from gaudi_core.common.console import notice
from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.files import publish_folder, read_json_object, staging_folder, write_json
from gaudi_core.config.arguments import DataArguments, ModelArguments, TrainingArguments
from gaudi_core.config.lora import LoraArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.runtime.generators import host_generators, set_host_generators
from gaudi_core.runtime.world import World, current_world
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
from gaudi_core.storage.output import ADAPTED_CONFIG_NAME, ADAPTER_CONFIG_NAME
from gaudi_core.storage.portable import make_portable
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_core.storage.state import Totals, TrainerState
from gaudi_core.training.optimizers import ADAMW_FLAGS
from gaudi_core.training.schedulers import SCHEDULE_FLAGS
from gaudi_core.training.strategies.base import Strategy
from gaudi_core.training.task import Task

# With any of these changed, a checkpoint's step would point at other rows.
_ORDER_FLAGS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "seed",
    "data_seed",
    "group_by_length",
    "dataloader_drop_last",
)
# With any of these or of AdamW's changed it is another experiment, unless the user names the checkpoint.
_SCHEDULE_FLAGS = ("learning_rate", *SCHEDULE_FLAGS, "max_grad_norm")
_IF_UNSAID: dict[str, Any] = {"--world_size": 1, "--deepspeed": None, "--streaming": False}
_INCIDENTAL_CONFIG_KEYS = {"_name_or_path", "architectures", "dtype", "transformers_version"}
_START_AFRESH = "add --overwrite_output_dir to start afresh, or choose another --output_dir"


class Checkpointer:
    """Build it before the strategy shards the model. All ranks must make the same calls."""

    def __init__(self, task: Task, strategy: Strategy, args: TrainingArguments, runtime: Runtime) -> None:
        self._task, self._strategy, self._args, self._runtime = task, strategy, args, runtime
        self._world, self._output = current_world(), Path(args.output_dir)
        self._settings: dict[str, Any] = {f"--{name}": getattr(args, name) for name in _ORDER_FLAGS} | task.settings()
        self._settings["the training data"] = task.train_data.fingerprint if task.train_data else None
        self._settings["the number of trained weights"] = sum(map(torch.numel, task.trained_weights().values()))
        self._settings |= strategy.resume_settings(args)
        if isinstance(args, DataArguments):
            self._settings["--streaming"] = args.streaming
            self._settings |= {"--shuffle_buffer": args.shuffle_buffer} if args.streaming else {}
        if isinstance(args, LoraArguments):
            self._settings |= {f"--{entry.name}": getattr(args, entry.name) for entry in fields(LoraArguments)}
        # By its last name, so that it may move. A checkpoint of the run itself is a usual way to name the model too.
        if isinstance(args, ModelArguments) and not Path(args.model_name_or_path, MANIFEST_NAME).exists():
            self._settings["--model_name_or_path"] = Path(args.model_name_or_path).name
        self._optimization = {f"--{name}": getattr(args, name) for name in ADAMW_FLAGS + _SCHEDULE_FLAGS}
        self._first_step: int | None = 0
        """Where this process began, until its first checkpoint."""
        self.resumable_step: int | None = None
        """Of the last checkpoint that this process saved with the optimizer's state."""

    def folder(self, step: int) -> Path:
        return checkpoint_folder(self._output, step)

    def save(self, state: TrainerState, totals: Totals, resumable: bool) -> None:
        """The folder appears whole or not at all, and older ones go only after that."""
        target, world = self.folder(state.global_step), self._world
        generators = world.gather(self._generators() if resumable else {})
        with shared_staging_folder(target.parent, world) as staging:
            self.save_model(staging)
            if resumable:
                self._strategy.save_state(staging)
            if world.is_main:
                write_json(staging / STATE_NAME, asdict(state))
                if resumable:
                    self._task.companion.save_state(staging)
                    save_file({key: value for each in generators for key, value in each.items()}, staging / RNG_NAME)
                manifest = {"format_version": FORMAT_VERSION, "settings": self._settings, "totals": asdict(totals)}
                manifest |= {"optimization": self._optimization, "checksums": tensor_checksums(staging)}
                write_json(staging / MANIFEST_NAME, manifest)
                self._supersede_later_checkpoints()
                publish_folder(staging, target)
                if limit := self._args.save_total_limit:
                    best = self.folder(state.best_global_step or state.global_step)
                    remove_checkpoints(self._output, keep={target, best}, limit=limit)
        if resumable:
            self.resumable_step = state.global_step
        world.barrier()

    def save_model(self, folder: Path) -> None:
        """All ranks must call. The main one writes."""
        with self._strategy.gathered_weights():
            if self._world.is_main:
                save_model(self._task, self._runtime, folder)

    def _generator_key(self, name: str) -> str:
        return name if self._world.is_main else f"{name}.{self._world.rank}"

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
        if self._args.overwrite_output_dir and source not in map(Path.resolve, later):
            remove_checkpoints(output, keep=set(list_checkpoints(output)) - set(later))
        elif later:
            aside = Path(tempfile.mkdtemp(prefix="superseded-", dir=output))
            for folder in later:
                folder.rename(aside / folder.name)
            notice(f"The checkpoints of an earlier run are moved to {aside}.")

    def restore(self, folder: Path) -> tuple[TrainerState, Totals]:
        manifest = read_json_object(folder / MANIFEST_NAME) if (folder / MANIFEST_NAME).exists() else None
        if manifest is not None:
            self._check(folder, manifest)
        if manifest is None or not (folder / self._strategy.state_name).exists():
            raise UserError(
                f"Cannot resume from {folder}: it has no {self._strategy.state_name}, so it was saved with "
                "--save_only_model or by another tool. To train on from its weights, give it as --model_name_or_path "
                "with another --output_dir."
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
            set_host_generators(generators)
        except (OSError, KeyError, TypeError, SafetensorError) as error:
            raise UserError(
                f"{folder} is damaged ({first_line(error)}). Delete it to resume from the checkpoint before it."
            ) from error
        if self._runtime.device.type in generators:
            self._runtime.set_rng_state(generators[self._runtime.device.type])
        self._first_step = state.global_step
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
        changes = _changes(
            {**_IF_UNSAID, **self._task.settings_if_unsaid, **manifest.get("settings", {})}, self._settings
        )
        config = folder / (ADAPTED_CONFIG_NAME if (folder / ADAPTER_CONFIG_NAME).exists() else "config.json")
        has_config = isinstance(self._task.model, PreTrainedModel) and config.name != ADAPTED_CONFIG_NAME
        saved = read_json_object(config) if has_config or config.exists() else {}
        current = json.loads(self._task.model.config.to_json_string()) if saved else {}
        changes += [
            f"the model's {key} has changed"
            for key in sorted(saved.keys() & current.keys() - _INCIDENTAL_CONFIG_KEYS)
            if saved[key] != current[key] and not isinstance(saved[key], dict)
        ]
        if changes:
            raise UserError(f"Cannot resume from {folder}: {'; '.join(changes)}. Undo that, {_START_AFRESH}.")
        changed = "; ".join(_changes(manifest.get("optimization", {}), self._optimization))
        if changed and isinstance(self._args, ModelArguments) and not self._args.resume_from_checkpoint:
            raise UserError(
                f"Cannot resume from {folder}: {changed}. To go on regardless, add --resume_from_checkpoint {folder}. "
                f"Or undo that, {_START_AFRESH}."
            )
        if changed:
            notice(f"Since {folder}, {changed}.")


def _changes(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} has changed" + (f" from {old} to {current[name]}" if name.startswith("--") else "")
        for name, old in saved.items()
        if current.get(name, old) != old
    ]


@contextmanager
def shared_staging_folder(parent: Path, world: World) -> Iterator[Path]:
    """The main rank makes and removes it, and the others wait until it is there."""
    with staging_folder(parent) if world.is_main else nullcontext() as own:
        yield Path(parent, world.gather(own.name if own else "")[0])


def save_model(task: Task, runtime: Runtime, folder: Path) -> None:
    with quiet_transformers():
        task.save(folder)
    make_portable(folder)
    runtime.config.save_pretrained(folder)

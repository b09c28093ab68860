"""`GaudiTrainingArguments`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from typing import Any, Literal

from gaudi_core.api.hf_parser import fit_to_parser
from gaudi_core.api.idle_flags import IdleArguments
from gaudi_core.common.errors import UserError, suggestion
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.flags import flag, refused
from gaudi_core.config.fsdp_config import load_settings
from gaudi_core.runtime.start import find_device, wait_for_ranks
from gaudi_core.runtime.world import World
from gaudi_core.training.members import StockMembers

_START_RANKS = "start the script with torchrun or mpirun"
_Level = Literal["passive", "debug", "info", "warning", "error", "critical"]
# optimum-habana's class lacks these, or once did, so its scripts may declare them.
_YIELDING = """save_last_ckpt device world_size master_port max_shapes cuda_graphs skip_memory_check skip_step_check
attn_implementation use_flash_attention project activation_checkpointing train_sampling_strategy"""


@dataclass(kw_only=True, init=False)
class GaudiTrainingArguments(StockMembers, IdleArguments, TrainingArguments):
    """The commands' training flags, as keywords. Building it changes nothing in the process."""

    remove_unused_columns: bool = flag(True, "drop the columns that the model's forward() does not take")
    label_names: list[str] | None = flag(None, "the inputs that are labels (default: found from the model)")
    label_smoothing_factor: float = flag(0.0, "the share of each label spread over all classes", minimum=0, maximum=1)
    use_packed_path: bool = flag(True, "leave padding out of training where that gives the same results")
    do_predict: bool = flag(False, "a switch for the script to read; the trainer does not act on it")
    prediction_loss_only: bool = flag(False, "evaluation keeps the loss, and no predictions")
    eval_do_concat_batches: bool = flag(True, "join the batches' predictions; if false, they come as lists")
    include_for_metrics: list[str] | None = flag(None, "inputs, loss or both: what else compute_metrics gets")
    include_inputs_for_metrics: bool = flag(False, "means --include_for_metrics inputs")
    restore_callback_states_from_checkpoint: bool = flag(False, "a resume also restores the callbacks' states")
    activation_checkpointing: bool | None = flag(None, "means --gradient_checkpointing")
    train_sampling_strategy: Literal["random", "group_by_length"] = flag(
        "random", "the order of the training rows; group_by_length means --group_by_length"
    )
    deepspeed: dict[str, Any] | str | None = flag(  # type: ignore[assignment]
        None, "shard with DeepSpeed: its JSON file, or zero1, zero2 or zero3"
    )
    fsdp_config: dict[str, Any] | str | None = flag(  # type: ignore[assignment]
        None, "FSDP's settings, as a JSON file or as JSON"
    )
    local_rank: int = flag(
        -1, "the process's number, which some launchers add; the run reads it from the environment instead"
    )
    log_level: _Level = flag("passive", "the level that get_process_log_level returns in the first process")
    log_level_replica: _Level = flag(
        "warning", "the level that get_process_log_level returns in all processes but the first"
    )
    project: str = flag("huggingface", "Trackio's project")
    trackio_space_id: str | None = flag(None, "the Space that Trackio logs to")
    trackio_bucket_id: str | None = flag(None, "the bucket that Trackio logs to")
    trackio_static_space_id: object | str | None = flag(  # type: ignore[assignment]
        None, "the Space that shows Trackio's finished runs, or False for none"
    )
    use_deepspeed: bool = refused(False, _START_RANKS)
    use_mpi: bool = refused(False, _START_RANKS)
    hostfile: str | None = refused(None, _START_RANKS)

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        names = {name: entry.name for entry in self.flags() for name in (entry.name, *entry.info.aliases)}
        for entry in fields(self):
            setattr(self, entry.name, entry.default if entry.default_factory is MISSING else entry.default_factory())
        for name, value in ({"output_dir": output_dir} | keywords).items():
            if name not in names:
                raise UserError(f"{type(self).__name__} does not support {name}.{suggestion(name, names)}")
            if isinstance(value, Enum | os.PathLike):
                value = value.value if isinstance(value, Enum) else os.fspath(value)
            if value is None and name == "max_grad_norm":  # as in transformers, where it turns clipping off
                value = 0.0
            if value is not None:
                setattr(self, names[name], value)
        self.__post_init__()

    def __post_init__(self) -> None:
        self._take_other_forms()
        super().__post_init__()
        world = World.from_environment()
        if self.world_size not in (1, world.size):
            raise UserError(f"--world_size is not supported: {_START_RANKS}. Remove the flag.")
        self.world_size = world.size
        self.local_rank = world.local_rank if world.size > 1 else -1
        if unknown := set(self.include_for_metrics or ()) - {"inputs", "loss"}:
            raise UserError(f"--include_for_metrics takes inputs and loss, got {', '.join(sorted(unknown))}.")

    def _take_other_forms(self) -> None:
        """transformers has several ways to say these, and scripts read them back in one."""
        if isinstance(self.report_to, str):
            self.report_to = [self.report_to]
        if isinstance(self.fsdp, bool):
            self.fsdp = ["full_shard"] * self.fsdp
        if self.fsdp is not None:
            items = [self.fsdp] if isinstance(self.fsdp, str) else self.fsdp
            words = [word for item in items for word in str(getattr(item, "value", item)).split()]
            self.fsdp = [word for word in words if word.lower() != "false"]
        if self.fsdp or self.fsdp_config:
            settings = load_settings(self.fsdp_config or {})
            self.fsdp_config = {key.removeprefix("fsdp_"): value for key, value in settings.items()}
            self.fsdp_config.setdefault("auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
        if isinstance(self.include_num_input_tokens_seen, bool):
            self.include_num_input_tokens_seen = "all" if self.include_num_input_tokens_seen else "no"
        self.debug = self.debug or ""
        included = [*(self.include_for_metrics or ()), *["inputs"] * self.include_inputs_for_metrics]
        self.include_for_metrics = list(dict.fromkeys(included))
        self.gradient_checkpointing = self.gradient_checkpointing or bool(self.activation_checkpointing)
        self.group_by_length = self.group_by_length or self.train_sampling_strategy == "group_by_length"

    def _value(self, name: str) -> Any:
        return vars(self)[name] if name == "device" else getattr(self, name)

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The others enter when the first process, of each machine if `local`, has left. All processes must call it."""
        is_first = (self.local_process_index if local else self.process_index) == 0
        if not is_first:
            wait_for_ranks(self)
        yield
        if is_first:  # not after an error: the launcher then ends the others, which would only repeat it
            wait_for_ranks(self)


class Device(str):
    """To torch it is the device that the run uses. It also equals the flag's text, which may be "auto"."""

    text: str

    def __new__(cls, name: str, text: str | None = None) -> "Device":
        self = super().__new__(cls, name)
        self.text = text or name
        return self

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    def __eq__(self, other: object) -> bool:
        is_device = isinstance(other, (str, getattr(sys.modules.get("torch"), "device", str)))
        return is_device and str(other) in (str(self), self.text)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.text)


class _EarlyDevice(Device):
    """Read before torch is imported. That waits for `type`, so that `configure` may still follow."""

    args: GaudiTrainingArguments

    @property
    def type(self) -> str:
        return find_device(self.args).partition(":")[0]


def _get_device(args: GaudiTrainingArguments) -> Device:
    if "torch" in sys.modules:
        return Device(find_device(args), vars(args)["device"])
    device = _EarlyDevice(args.wanted_device, vars(args)["device"])
    vars(device)["args"] = args
    return device


def _set_device(args: GaudiTrainingArguments, value: Any) -> None:
    vars(args)["device"] = value.text if isinstance(value, Device) else getattr(value, "type", value)


GaudiTrainingArguments.device = property(_get_device, _set_device)  # type: ignore[assignment]
fit_to_parser(GaudiTrainingArguments, _YIELDING.split())

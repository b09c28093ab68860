"""`GaudiTrainingArguments`."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from types import MappingProxyType
from typing import Any

from gaudi_core.common.errors import UserError, suggestion
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.config.flags import flag, refused
from gaudi_core.runtime.world import World

_OWN_ATTENTION = "the model's own attention runs; choose it with from_pretrained(attn_implementation=...)"
_NO_SHARDS = "only the commands shard"
_START_RANKS = "start the script with torchrun or mpirun"


@dataclass(kw_only=True, init=False)
class GaudiTrainingArguments(TrainingArguments):
    """The commands' training flags, as keywords. Building it changes nothing in the process."""

    remove_unused_columns: bool = flag(True, "drop the columns that the model's forward() does not take")
    label_names: list[str] | None = flag(None, "the inputs that are labels (default: found from the model)")
    use_packed_path: bool = flag(True, "train a causal language model without its padding, if gaudi-llm is installed")
    do_predict: bool = flag(False, "for the script's own use")
    attn_implementation: str | None = refused(None, _OWN_ATTENTION)  # type: ignore[assignment]
    use_flash_attention: bool = refused(False, _OWN_ATTENTION)
    deepspeed: str | None = refused(None, _NO_SHARDS)
    fsdp: list[str] | None = refused(None, _NO_SHARDS)
    fsdp_config: str | None = refused(None, _NO_SHARDS)
    use_deepspeed: bool = refused(False, _START_RANKS)
    use_mpi: bool = refused(False, _START_RANKS)
    hostfile: str | None = refused(None, _START_RANKS)

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        names = {name: entry.name for entry in self.flags() for name in (entry.name, *entry.info.aliases)}
        for entry in fields(self):
            setattr(self, entry.name, entry.default if entry.default_factory is MISSING else entry.default_factory())
        for name, value in ({"output_dir": output_dir} | keywords).items():
            if name not in names:
                raise UserError(f"GaudiTrainingArguments does not support {name}.{suggestion(name, names)}")
            if isinstance(value, Enum | os.PathLike):
                value = value.value if isinstance(value, Enum) else os.fspath(value)
            if value is None and name == "max_grad_norm":  # as in transformers, where it turns clipping off
                value = 0.0
            if value is not None:
                setattr(self, names[name], value)
        self.__post_init__()

    def __post_init__(self) -> None:
        if isinstance(self.report_to, str):
            self.report_to = [self.report_to]
        super().__post_init__()
        size = World.from_environment().size
        if self.world_size not in (1, size):
            raise UserError(f"--world_size is not supported: {_START_RANKS}. Remove the flag.")
        self.world_size = size

    # What scripts written for transformers' arguments read.
    @property
    def process_index(self) -> int:
        return World.from_environment().rank

    @property
    def local_process_index(self) -> int:
        return World.from_environment().local_rank

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    should_log = should_save

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size

    def get_process_log_level(self) -> int:
        return logging.WARNING

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """Scripts prepare their data inside this. No rank waits, as none has opened its device yet."""
        yield


# transformers' HfArgumentParser would demand a value for a switch whose default is None.
for _field in fields(GaudiTrainingArguments):
    if _field.type == bool | None:
        _field.metadata = MappingProxyType({**_field.metadata, "nargs": "?", "const": True})

"""What transformers' callbacks, and scripts written for its `Trainer`, read from the arguments besides the flags."""

import json
import logging
import math
from typing import Any

from gaudi_core.runtime.start import find_device
from gaudi_core.runtime.world import World


class StockMembers:
    """Mix it into `TrainingArguments`. Only `n_gpu` and `parallel_mode` import torch."""

    project: str = "huggingface"
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: str | None = None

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
    def n_gpu(self: Any) -> int:
        """The accelerators of this process."""
        return int(find_device(self) != "cpu")

    _n_gpu = n_gpu

    @property
    def parallel_mode(self) -> Any:
        from transformers.training_args import ParallelMode

        return ParallelMode.DISTRIBUTED if World.from_environment().size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def train_batch_size(self: Any) -> int:
        return int(self.per_device_train_batch_size)

    @property
    def eval_batch_size(self: Any) -> int:
        return int(self.per_device_eval_batch_size)

    def get_warmup_steps(self: Any, num_training_steps: int) -> int:
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(num_training_steps * float(self.warmup_steps or self.warmup_ratio))

    def get_process_log_level(self: Any) -> int:
        """By default, the level that transformers' logger has."""
        level = self.log_level if self.should_log else getattr(self, "log_level_replica", "warning")
        if level in (None, "passive"):
            return logging.getLogger("transformers").getEffectiveLevel()
        return int(logging.getLevelName(level.upper()))

    def to_json_string(self: Any) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_sanitized_dict(self: Any) -> dict[str, Any]:
        values = self.to_dict() | {"train_batch_size": self.train_batch_size, "eval_batch_size": self.eval_batch_size}
        return {name: each if type(each) in (bool, int, float, str) else str(each) for name, each in values.items()}

"""The settings that both sides of a benchmark share."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    model: str
    data: str
    """A folder with `train/<class>/` and `test/<class>/`."""
    epochs: float
    batch_size: int = 16
    learning_rate: float = 5e-5
    warmup_ratio: float = 0.1
    adam_epsilon: float = 1e-6

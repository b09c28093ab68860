"""How far a run has come."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class TrainerState:
    """The content of `trainer_state.json`, with transformers' keys so that its tools read the file."""

    epoch: float = 0.0
    global_step: int = 0
    max_steps: int = 0
    logging_steps: int = 0
    eval_steps: int = 0
    save_steps: int = 0
    train_batch_size: int = 0
    num_train_epochs: int = 0
    num_input_tokens_seen: int = 0
    total_flos: float = 0.0
    log_history: list[dict[str, float]] = field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False
    trial_name: None = None
    trial_params: None = None
    stateful_callbacks: dict[str, Any] = field(default_factory=dict)


class Counters(NamedTuple):
    """What the device keeps count of between log lines."""

    loss_sum: float = 0.0
    """Of the updates that were not discarded."""
    discarded: int = 0
    """Updates whose gradient or loss was not finite."""
    discarded_in_a_row: int = 0


@dataclass
class Totals:
    """The sums behind the final metrics that `TrainerState` has no key for."""

    positions: int = 0
    shared_tokens: int = 0
    scores: int = 0
    computed_scores: int = 0
    skipped_steps: int = 0
    """Those that a callback has dropped, by ending an epoch early."""
    logged_step: int = 0
    logged_loss: float = 0.0
    """The sum of the losses up to `logged_step`."""
    logged_discarded: int = 0
    unlogged: Counters = Counters()
    """What came since, as last read from the device."""
    stream: dict[str, Any] | None = None
    """Where the last update left a stream."""

    def __post_init__(self) -> None:
        self.unlogged = Counters(*self.unlogged)  # JSON makes a list of it

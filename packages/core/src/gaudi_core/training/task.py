"""What a task package gives the trainer: a model, batches, a summed loss and additive statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gaudi_core.storage.adapters import adapter_of
from gaudi_core.storage.pretrained import cpu_state_dict

__all__ = ["Batch", "Companion", "Examples", "Shape", "StepSeed", "Task"]

NO_LABEL = -100
"""A label that no loss counts, as in PyTorch and transformers."""

UPDATE_TERMS = "update_terms"
"""A batch with this input gets, in its place, the number of terms that its whole update has on all ranks."""

BY_SCRIPT = "by_script"
"""Where this input is true, the batch goes through a script's own Python, which a replay would skip."""
SCRIPT_OBSTACLE = "a replay would skip the script's own code around the model"

Shape = tuple[int, ...]
"""The sizes of a batch's tensors. The first is its tokens; a task defines the others."""


@dataclass(frozen=True)
class StepSeed:
    """One update's place in the run, from which all host randomness follows.

    So crops and masks do not depend on batch size, accumulation, loader threads or a resume.
    """

    seed: int
    epoch: int
    step: int

    def row_rng(self, row: int, purpose: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, 1, self.epoch, row, purpose])

    def step_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 2, self.step])


@dataclass(frozen=True)
class Batch:
    """Some rows, collated on the host."""

    inputs: dict[str, Any]
    """What `Task.module` is called with. Its tensors are copied to the device."""
    rows: Sequence[int]
    count: int
    """How many terms the summed loss has."""
    tokens: int
    positions: int
    """What the token-wise layers get: the tokens that are computed, plus padding."""
    shared_tokens: int = 0
    """Those of `tokens` that are not computed, because another row of the batch begins the same way."""
    scores: tuple[int, int] = (0, 0)
    """For one head of attention: the scores that the rows need, and those that are computed."""

    def as_filler(self) -> "Batch":
        """For a rank that has no rows left but must keep in step. It is computed, and counts for nothing."""
        return replace(self, rows=(), count=0, tokens=0, shared_tokens=0, scores=(0, self.scores[1]))


class Examples(ABC):
    """The rows of one split."""

    lengths: NDArray[np.int64]
    """Each row's tokens."""
    fingerprint: str
    """Changes when the rows do."""
    cheap_sizes: Sequence[int] = ()
    """The indices in a shape where a little more padding costs next to nothing."""
    shape_form = "{0:,} tokens in up to {1:,} rows"
    """How to put a shape in words."""
    keeps_order = False
    """Whether evaluation must batch the rows as they come, because its results depend on that."""
    least_batch_size = 1
    """More, where the rows of a batch act on each other."""

    def __len__(self) -> int:
        return len(self.lengths)

    def loader_threads(self, workers: int) -> int:
        """How many threads call `collate`, given `--dataloader_num_workers`."""
        return max(workers, 1)

    def set_batch_size(self, size: int) -> None:  # noqa: B027 - optional
        """`--auto_find_batch_size` has chosen this one."""

    @abstractmethod
    def needs(self, rows: Sequence[int]) -> Shape:
        """The smallest shape that holds these rows."""

    @abstractmethod
    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        """Build a batch, in a background thread. `visit` is None outside training."""


class Companion:
    """A task's own work in each update, with a state that checkpoints keep. This one has none."""

    def start(self, optimizer: Optimizer, total_steps: int) -> None:
        """Called once the task is placed, and before a checkpoint is read."""

    def before_update(self, step: int) -> None:
        """Steps count from 1. It must not wait for the device, and a replayed step sees only changes in place."""

    def save_state(self, folder: Path) -> None:
        """On the main rank, into a checkpoint that can be resumed."""

    def load_state(self, folder: Path) -> None:
        """On every rank."""


class Task(ABC):
    """A model with its data, its loss and its metrics."""

    model: Any
    """The stock model, which owns the weights and is what gets saved."""
    module: nn.Module
    """Maps `Batch.inputs` to a dict of tensors, whose "loss" is a sum over the batch."""
    blocks: Sequence[nn.Module] = ()
    """The repeated parts of `module`, which may be compiled one by one."""
    train_data: Examples | None = None
    eval_data: Examples | None = None
    test_data: Examples | None = None
    """While it is scored, it is also the `eval_data`."""
    metric_names: Sequence[str] | None = ()
    """None where only an evaluation shows them."""
    flops_per_token: float = 0.0
    """Forward and backward."""
    flops_per_term: float = 0.0
    """The same, of a head that runs only where the loss has a term."""
    flops_per_score: float = 0.0
    """The same for each of `Batch.scores`, in all heads and layers."""
    gains_from_compiling = False
    """On a CPU. If so, its examples must also suit a runtime that begins to plan shapes after they are made."""
    companion: Companion = Companion()
    needs_first_weights = False
    """Whether a resumed run needs the weights that it began with, and not only its checkpoint's."""
    settings_if_unsaid: Mapping[str, Any] = {}
    """Those of `settings` that older checkpoints lack, with the values that they were trained with."""

    def trained_weights(self) -> dict[str, nn.Parameter]:
        """By their stock names."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def own_optimization(self, total_steps: int) -> tuple[Optimizer | None, LRScheduler | None]:
        """What runs in place of the flags' optimizer and scheduler. Called once, when the task is placed."""
        return None, None

    def sharded_blocks(self) -> Sequence[nn.Module]:
        """The parts that ZeRO-3 gathers one at a time. Every forward pass must call each once."""
        return self.blocks

    def preview(self, data: Any) -> Sequence[tuple[str, str]]:
        """For `--dry_run`, under headings: the labels, and the first of these `Examples` as the model gets it."""
        return []

    def note_first_weights(self) -> None:  # noqa: B027 - optional
        """Work that needs the model as it was given, before training or a checkpoint changes it. All ranks call."""

    def take_training_metrics(self) -> dict[str, float]:
        """What a log line shows beside the loss, since the line before. All ranks call, and may wait for the device."""
        return {}

    def prepare(self, epochs: float, evaluations: int) -> None:  # noqa: B027 - optional
        """Work that pays off over a run of this length, such as filling a cache. It counts as training time."""

    def infer(self, batch: Batch, forward: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Launch the evaluation of a batch. `forward` runs `module` once, and a task that decodes calls it often."""
        return forward(batch)

    @abstractmethod
    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """Values that add up over evaluation batches. `outputs` are on the host."""

    @abstractmethod
    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """The metrics of `metric_names`, from the summed statistics."""

    def final_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        """What the final evaluation reports beside its `eval_` scores."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Values, by their flags, that a resumed run must share with its checkpoint."""
        return {}

    def save_evaluation(self, folder: Path, totals: Mapping[str, Any]) -> None:  # noqa: B027 - optional
        """Write the final evaluation's details beside its metrics."""

    def usage(self) -> str:
        """For the model card, in Markdown: how to use what `save` writes."""
        return ""

    def save(self, folder: Path) -> None:
        """Write what the stock libraries need to load the model."""
        if adapter := adapter_of(self.model):
            adapter.save(folder)
        else:
            self.model.save_pretrained(folder, state_dict=cpu_state_dict(self.model))

    def load_weights(self, folder: Path) -> None:
        """Read back what `save` wrote, by copying into the parameters. Under ZeRO they may be stand-ins."""
        if adapter := adapter_of(self.model):
            adapter.read(folder)
        else:  # through from_pretrained, because transformers renames some weights as it saves them
            self.model.load_state_dict(type(self.model).from_pretrained(folder, use_kernels=False).state_dict())

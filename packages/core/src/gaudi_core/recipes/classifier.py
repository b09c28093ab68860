"""A classifier's loss, and the inputs that it takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.config.labels import REGRESSION, SINGLE_LABEL
from gaudi_core.recipes.labelling import problem_type
from gaudi_core.training.task import NO_LABEL


def label_inputs(targets: NDArray[Any], examples: int) -> dict[str, Tensor]:
    """A batch's targets for `Classifier`, padded to `examples` with rows that weigh nothing.

    For one class to a row they may also be `[rows, classes]` of probabilities, as mixup makes them.
    """
    if targets.ndim == 1:
        return {"labels": pad_labels(targets, examples)}
    padded = np.pad(targets.astype(np.float32), ((0, examples - len(targets)), (0, 0)))
    return {"labels": torch.from_numpy(padded), "is_labelled": torch.from_numpy(np.arange(examples) < len(targets))}


def pad_labels(labels: NDArray[np.int64], examples: int) -> Tensor:
    """Up to `examples`, with labels that no loss counts."""
    return torch.from_numpy(np.pad(labels, (0, examples - len(labels)), constant_values=NO_LABEL))


class Classifier(nn.Module):
    """Adds the loss to a module that maps a batch's inputs to `[examples, classes]`.

    It is transformers' loss for the `problem_type` of `config`, summed over the rows. The inputs hold `label_inputs`.
    """

    class_weights: Tensor | None
    """What a row of each class weighs in training. Evaluation does without, so that its loss means one thing."""

    def __init__(self, logits: nn.Module, config: Any = None) -> None:
        super().__init__()
        self.logits = logits
        self._problem = SINGLE_LABEL if config is None else problem_type(config)
        self.register_buffer("class_weights", None, persistent=False)

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        logits, labels = self.logits(inputs).float(), inputs["labels"]
        weights = self.class_weights if self.training else None
        with torch.autocast(logits.device.type, enabled=False):
            if labels.is_floating_point():
                counts = inputs["is_labelled"].unsqueeze(-1)
                targets = labels.float() if weights is None else labels * weights  # mixup's shares of classes
                # The logits too, so that whatever a spare row holds gives no gradient.
                loss = torch.where(counts, self._terms(torch.where(counts, logits, 0.0), targets), 0.0).sum()
            else:
                loss = functional.cross_entropy(logits, labels, weights, ignore_index=NO_LABEL, reduction="sum")
        return {"loss": loss, "logits": logits}

    def _terms(self, logits: Tensor, targets: Tensor) -> Tensor:
        """`[examples, outputs]`, which add up to each row's loss."""
        if self._problem == SINGLE_LABEL:
            return -targets * logits.log_softmax(dim=-1)
        loss = functional.mse_loss if self._problem == REGRESSION else functional.binary_cross_entropy_with_logits
        return loss(logits, targets, reduction="none") / logits.shape[-1]

"""The losses and scores of each kind of label."""

import math

import numpy as np
import pytest
import torch
from transformers import PretrainedConfig
from transformers.loss.loss_utils import ForSequenceClassificationLoss

from gaudi_core.config.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from gaudi_core.recipes.classification import Classifier, label_inputs
from gaudi_core.recipes.scores import multi_label_scores, regression_scores
from tests.support import CLOSE


@pytest.mark.parametrize(("problem", "outputs"), [(MULTI_LABEL, 3), (REGRESSION, 3), (None, 1), (SINGLE_LABEL, 3)])
def test_loss_and_gradient_are_stocks_whatever_spare_rows_hold(problem, outputs):
    torch.manual_seed(0)
    config = PretrainedConfig(num_labels=outputs, problem_type=problem)
    logits, targets = torch.randn(5, outputs, requires_grad=True), torch.rand(5, outputs)
    if problem == SINGLE_LABEL:  # as mixup makes them
        targets = targets.softmax(dim=-1)
        expected = torch.nn.functional.cross_entropy(logits, targets)
    else:
        expected = ForSequenceClassificationLoss(targets, logits, PretrainedConfig(**config.to_dict()))
    spare = torch.full((2, outputs), math.nan, requires_grad=True)
    classifier = Classifier(lambda inputs: torch.cat([logits, spare]), config)
    loss = classifier(label_inputs(targets.numpy(), 7))["loss"] / 5
    gradient, of_spare = torch.autograd.grad(loss, [logits, spare])
    torch.testing.assert_close(
        (loss, gradient), (expected, *torch.autograd.grad(expected, logits)), **CLOSE[loss.dtype]
    )
    assert not of_spare.any()


def test_multi_label_scores_are_those_worked_out_by_hand():
    targets = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]], float)
    logits = np.array([[3, 1, 1, -1], [2, 1, -1, -1], [-1, -1, -1, -1], [-2, -1, -1, -1]], float)
    for order in (slice(None), slice(None, None, -1)):  # the second label has a tie
        overall, outputs = multi_label_scores(targets[order], logits[order])
        assert overall == pytest.approx({"f1": 4 / 8, "macro_f1": (1 / 2 + 2 / 3 + 0) / 3, "map": (5 / 6 + 1 / 2) / 2})
        assert list(outputs[1].values()) == pytest.approx([1, 1 / 2, 1, 2 / 3, 1 / 2, 2])


def test_regression_scores_are_those_worked_out_by_hand():
    overall, outputs = regression_scores(np.array([[1.0, 5], [2, 5], [3, 5]]), np.array([[1.0, 5], [1, 6], [7, 5]]))
    assert overall == pytest.approx({"mse": 3, "pearson": 6 / math.sqrt(2 * 24), "spearman": 1.5 / math.sqrt(2 * 1.5)})
    assert math.isnan(outputs[1]["pearson"])
    squares = regression_scores(np.array([[1.0], [2], [3]]), np.array([[1.0], [4], [90]])).overall
    assert squares["pearson"] < 0.9 < squares["spearman"] == pytest.approx(1)

"""A shape's grids hold every batch that fits the shape, and waste little on a long tail."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_core.kernels.grids import GridLayout, Grids, cut_grids, narrower_widths
from gaudi_core.training.shapes import plan_shapes


def needs(lengths):
    return sum(lengths), len(lengths), max(lengths), *narrower_widths(lengths)


def lay_out(lengths, plan):
    tokens, examples, width, *narrower = plan.fit(needs(lengths))
    return tokens, GridLayout(lengths, cut_grids(examples, width, tuple(narrower)))


@given(st.lists(st.lists(st.sampled_from([1, 5, 30, 200, 500]), min_size=1, max_size=70), min_size=1, max_size=4))
def test_each_row_of_each_batch_sees_itself_alone(batches):
    plan = plan_shapes(map(needs, batches), 2)
    for lengths in batches:
        tokens, layout = lay_out(lengths, plan)
        packed = torch.arange(tokens)[:, None] % 7 + 1
        grids = Grids.of(layout.inputs(np.arange(sum(lengths)), tokens))
        sums = grids.map(lambda grid: grid.cumsum(dim=1), [packed])[: sum(lengths)]
        assert torch.equal(sums, torch.cat([each.cumsum(dim=0) for each in packed[: sum(lengths)].split(lengths)]))
        assert len(layout.sizes) <= 3


def test_a_long_tail_gets_a_grid_of_its_own_and_like_rows_share_one():
    assert cut_grids(16, 1000, narrower_widths([1000] * 2 + [30] * 14)) == ((2, 1000), (14, 30))
    assert cut_grids(16, 40, narrower_widths([40] + [38] * 15)) == ((16, 40),)
    assert cut_grids(16, 57, narrower_widths([57] + [25] * 15)) == ((1, 57), (15, 25))  # for the cells' sake alone


@pytest.mark.parametrize("seed", range(5))
def test_with_one_long_row_in_twenty_three_shapes_pad_few_scores(seed):
    batches = np.random.default_rng(seed).permutation([1000] * 48 + [30] * 912).reshape(60, 16).tolist()
    plan = plan_shapes(map(needs, batches), 3)
    needed, computed = np.sum([lay_out(lengths, plan)[1].scores for lengths in batches], axis=0)
    assert 1 - needed / computed <= 0.35

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaudi_core.common.prefetch import prefetch
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.storage.state import TrainerState
from gaudi_core.training.batching import TrainingOrder, evaluation_batches
from gaudi_core.training.hooks.best import BestModel
from gaudi_core.training.shapes import plan_shapes

LENGTHS = st.lists(st.integers(1, 500), min_size=1, max_size=80).map(np.array)


def order_of(lengths, batch, accumulation, **flags):
    flags |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    return TrainingOrder(lengths, TrainingArguments(**flags))


def rows_of(update):
    return [row for batch in update.batches for row in batch]


@given(LENGTHS, st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_each_row_once_an_epoch_in_updates_that_ignore_accumulation(lengths, batch, accumulation, grouped):
    updates = list(order_of(lengths, batch, accumulation, num_train_epochs=2, group_by_length=grouped).updates())
    for epoch in (0, 1):
        seen = [row for update in updates if update.seed.epoch == epoch for row in rows_of(update)]
        assert sorted(seen) == list(range(len(lengths)))
    assert all(1 <= len(rows) <= batch for update in updates for rows in update.batches)
    unsplit = order_of(lengths, batch * accumulation, 1, num_train_epochs=2, group_by_length=grouped).updates()
    assert list(map(rows_of, updates)) == list(map(rows_of, unsplit))


def test_step_counts():
    lengths = np.ones(21, int)
    assert order_of(lengths, 2, 4, num_train_epochs=1.5).total_steps == 5
    assert order_of(lengths, 2, 5, num_train_epochs=1, dataloader_drop_last=True).total_steps == 2
    assert order_of(lengths, 2, 4, max_steps=50).total_steps == 50


def test_epochs_differ_and_a_resume_continues_the_order():
    order = order_of(np.ones(20, int), 4, 1, num_train_epochs=2)
    updates = list(order.updates())
    assert updates[0].batches != updates[5].batches
    assert list(order.updates(3)) == updates[3:]


@given(LENGTHS, st.integers(1, 9), st.booleans())
def test_evaluation_takes_each_row_once(lengths, batch, one_shape):
    batches = evaluation_batches(lengths, batch, one_shape)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(1 <= len(rows) <= batch for rows in batches)


@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 16), st.integers(0, 99)), min_size=1), st.integers(1, 5))
def test_every_need_fits_one_of_a_few_shapes(needs, most):
    plan = plan_shapes(needs, most)
    assert 1 <= len(plan.shapes) <= most
    assert all(np.all(np.array(plan.fit(need)) >= need) for need in needs)


@given(st.lists(st.integers(1, 12).map(lambda size: 8 * size), min_size=1, max_size=30), st.integers(1, 4))
def test_the_plan_pads_as_little_as_any(tokens, most):
    choices = [(*sizes, max(tokens)) for count in range(most) for sizes in combinations(sorted(set(tokens)), count)]
    least = min(sum(min(size for size in sizes if size >= need) for need in tokens) for sizes in choices)
    plan = plan_shapes([(need,) for need in tokens], most)
    assert sum(plan.fit((need,))[0] for need in tokens) == least


def test_cheap_sizes_that_are_close_become_one():
    plan = plan_shapes([(8, 10, 10), (16, 29, 29), (24, 32, 32)], 3, cheap=[1])
    assert plan.shapes == ((8, 10, 10), (16, 32, 29), (24, 32, 32))


def test_many_distinct_needs_still_get_few_shapes():
    plan = plan_shapes([(tokens,) for tokens in range(1, 40_001)], 4)
    assert [shape[0] for shape in plan.shapes] == pytest.approx([10_000, 20_000, 30_000, 40_000], rel=0.02)


def test_when_steps_log_evaluate_and_save(classify):
    flags = ["--logging_steps=0.25", "--eval_strategy=epoch", "--eval_delay=2", "--save_steps=0"]
    output = classify("--do_train", "--max_steps=14", "--per_device_train_batch_size=6", *flags)
    history = output.json("trainer_state.json")["log_history"]
    assert [entry["step"] for entry in history if "loss" in entry] == [4, 8, 12]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [8, 12, 14]
    assert output.checkpoints == [14]


@pytest.mark.parametrize(
    ("metric", "greater", "best"),
    [("wer", None, 1), ("eval_cer", None, 1), ("loss", None, 1), ("accuracy", None, 3), ("wer", True, 3)],
)
def test_which_evaluation_is_best(metric, greater, best):
    args = TrainingArguments(metric_for_best_model=metric, greater_is_better=greater)
    tracker, state = BestModel(args, ["wer", "cer", "accuracy"]), TrainerState()
    for value in (2, 3, 1, float("nan"), 2):
        tracker.record(state, {tracker.metric: value})
    assert state.best_metric == best


def test_prefetch_keeps_order_runs_ahead_and_passes_errors_on():
    requested = []

    def items():
        for item in range(9, -1, -1):
            requested.append(item)
            yield item

    results = prefetch(lambda item: 90 // item, items(), threads=2)
    assert [next(results), next(results)] == [10, 11]
    assert 2 < len(requested) < 10
    with pytest.raises(ZeroDivisionError):
        list(results)


@given(
    st.lists(st.integers(1, 99), min_size=1, max_size=60),
    st.integers(1, 5),
    st.integers(1, 6),
    st.integers(1, 3),
    st.integers(1, 4),
    st.booleans(),
)
def test_any_ranks_see_each_row_once_an_epoch_in_the_planned_shapes(sizes, ranks, batch, accumulation, most, sharded):
    flags = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "num_train_epochs": 2}
    lengths, epochs, needs = np.array(sizes), [[], []], []
    for update in TrainingOrder(lengths, TrainingArguments(**flags, deepspeed="zero1" * sharded), ranks).updates():
        assert len(update.batches) % ranks == 0
        assert len(update.batches) == ranks * accumulation if sharded else len(update.batches) <= ranks * accumulation
        assert update.batches[0]  # which a rank without rows takes as its filler
        assert max(map(len, update.batches)) <= batch
        tokens = [int(lengths[rows].sum()) for rows in update.batches]
        assert ranks == 1 or max(tokens) - min(tokens) <= max(sizes)
        epochs[update.seed.epoch] += [row for rows in update.batches for row in rows]
        needs += [(count, len(rows)) for count, rows in zip(tokens, update.batches, strict=True) if rows]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(len(sizes)))
    assert len(set(map(plan_shapes(needs, most).fit, needs))) <= most
    evaluated = evaluation_batches(lengths, batch, sharded, ranks)
    assert sorted(row for rows in evaluated for row in rows) == list(range(len(sizes)))
    assert 0 < min(map(len, evaluated)) <= max(map(len, evaluated)) <= batch


@pytest.mark.parametrize("most", [None, 2])
def test_shapes_hold_python_ints_whatever_the_needs_hold(most):
    needs = [tuple(np.array(need)) for need in [(5, 2), (30, 4), (17, 3)]]
    plan = plan_shapes(needs, most)
    assert {type(size) for need in needs for size in plan.fit(need)} == {int}

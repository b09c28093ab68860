"""No recipe costs more than tests/budgets.json allows."""

import json

import pytest

from tests import budgets
from tests.simulation import simulated
from tests.support import thorough

pytestmark = simulated

BUDGETS = json.loads(budgets.FILE.read_text())
PLANTS = {
    "an item": """
def after_start():
    from gaudi_core.training.step import Step
    update = Step.update
    Step.update = lambda self, *arguments: (update(self, *arguments), self.grad_norm.item())
""",
    "a copy in each block": """
def after_start():
    from gaudi_llm.models.attending import Rows
    attend = Rows.attend
    Rows.attend = lambda *arguments: attend(*arguments).clone()
""",
    "a doubled width": """
def after_start():
    from gaudi_core.training.shapes import ShapePlan
    fit = ShapePlan.fit
    ShapePlan.fit = lambda *arguments: tuple(size * (1 + (index == 2)) for index, size in enumerate(fit(*arguments)))
""",
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return budgets.write_jobs(tmp_path_factory.mktemp("budgets"))


# A compiled model of real depth takes long to trace.
USUAL = {"classify, real depth, compile", "lora, real depth, compile"}


def test_the_budgets_meet_the_targets(jobs):
    """In lazy mode, they are 1.1 times optimum-habana's ops."""
    assert [*jobs, *budgets.DEEP] == list(BUDGETS)
    targets = {"vit": (11, 1178), "swin": (11, 1621), "classify": (11, 1289), "asr": (11, 1289), "lora": (75, 4310)}
    for name, (launches, ops) in targets.items():
        assert BUDGETS[f"{name}, real depth, compile"]["launches_per_step"] <= launches
        assert BUDGETS[f"{name}, real depth, lazy"]["ops_per_step"] <= ops
    assert {budget["blocking_copies_per_step"] for budget in BUDGETS.values()} == {0}


@pytest.mark.parametrize("name", [thorough(each) if each in {*budgets.DEEP} - USUAL else each for each in BUDGETS])
def test_each_recipe_keeps_its_budget(jobs, tmp_path, name):
    counts = budgets.measure(jobs[name], tmp_path) if name in jobs else budgets.measure_deep(name, tmp_path)
    assert budgets.exceeded(name, counts) == [], f"{counts}. If that is meant, run `make budgets`."
    assert counts == pytest.approx(BUDGETS[name], rel=0.05), "It costs less now. Run `make budgets` to keep the gain."


@pytest.mark.parametrize(
    ("plant", "caught_by"),
    [
        ("an item", {"host_syncs"}),
        ("a copy in each block", {"ops_per_step", "bytes_copied_on_device_per_step"}),
        ("a doubled width", {"matrix_flops_per_step", "bytes_to_device_per_step"}),
    ],
)
def test_planted_waste_breaks_the_budget(jobs, tmp_path, plant, caught_by):
    assert caught_by <= set(budgets.exceeded("lora", budgets.measure(jobs["lora"], tmp_path, PLANTS[plant])))

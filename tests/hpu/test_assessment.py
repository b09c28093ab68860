"""`--do_predict` on the simulated Gaudi."""

import pytest

from tests.core.recipes.test_assessment import TRAIN, scores
from tests.simulation import MODES, simulated

pytestmark = [*simulated, pytest.mark.thorough]


@pytest.mark.parametrize(("name", "mode"), [("classify", "graphs"), ("classify", "compile"), ("dpo", "lazy")])
def test_the_test_scores_are_the_cpus(request, on_hpu, lora_on_hpu, sounds, pairs, name, mode):
    start, data = (on_hpu, sounds) if name == "classify" else (lora_on_hpu, pairs)
    test = ["--do_predict", f"--test_dir={data / 'train'}" if data is sounds else f"--test_file={data / 'train.json'}"]
    simulation, output = start("card", *TRAIN, *test, *MODES[mode], command=name, data=data)()
    assert not simulation.report["cpu_fallbacks"]
    on_cpu = request.getfixturevalue(name)(*test, "--model_name_or_path", output.path, data=False)
    assert scores(output, "test") == pytest.approx(scores(on_cpu, "test"), abs=1e-4)

"""Each audio family on the simulated Gaudi."""

import pytest

from tests.audio_families import STATIC, STOCK, commands, write_family
from tests.simulation import SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import thorough

pytestmark = simulated

REGULARISED = ["--layerdrop=0.1", "--mask_time_prob=0.1", "--mask_feature_prob=0.1", "--hidden_dropout=0.1"]
# The backward pass of SEW-D's gather repeats an index, which the simulator doubts.
FAMILIES = [each for each in STATIC | STOCK if each != "sew-d"]


@pytest.fixture
def start(on_hpu, sounds, speech, tmp_path):
    def run(family, command, *flags, data=None, name="run"):
        model = write_family(tmp_path / family, family)
        data = data or (speech if command == "asr" else sounds)
        flags = [f"--model_name_or_path={model}", *REGULARISED, *flags]
        flags += ["--ctc_zero_infinity"] * family.endswith("adapter")
        return on_hpu(name, *flags, command=command, data=data)()

    return run


@pytest.mark.parametrize(
    ("family", "command"),
    [
        (family, command) if (family, command) == ("w2v-bert", "asr") else thorough(family, command)
        for family in FAMILIES
        for command in commands(family)
    ],
)
def test_it_is_static_and_one_graph(start, family, command):
    simulation, output = start(family, command, *SIXTY_STEPS, "--bf16", "--max_shapes=1")
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {WHOLE}
    assert output.run["kernels"]["forward"].startswith("static" if family in STATIC else "stock")

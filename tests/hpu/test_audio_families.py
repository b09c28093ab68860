"""Each audio family on the simulated Gaudi."""

import pytest

from tests.audio_families import STATIC, STOCK, commands, write_family
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import thorough, write_speech

pytestmark = simulated

REGULARISED = ["--layerdrop=0.1", "--mask_time_prob=0.1", "--mask_feature_prob=0.1", "--hidden_dropout=0.1"]
# The backward pass of SEW-D's gather repeats an index, which the simulator doubts.
FAMILIES = [each for each in STATIC | STOCK if each != "sew-d"]


@pytest.fixture
def start(on_hpu, sounds, speech, tmp_path):
    def run(family, command, *flags, data=None, name="run", **variables):
        model = write_family(tmp_path / family, family, conformer_conv_dropout=0.0)
        data = data or (speech if command == "asr" else sounds)
        flags = [f"--model_name_or_path={model}", *REGULARISED, *flags]
        flags += ["--ctc_zero_infinity"] * family.endswith("adapter")
        return on_hpu(name, *flags, command=command, data=data, **variables)()

    return run


@pytest.mark.parametrize(
    ("family", "command"),
    [
        (family, command) if (family, command) == ("w2v-bert", "asr") else thorough(family, command)
        for family in FAMILIES
        for command in commands(family)
    ],
)
@pytest.mark.thorough
def test_it_is_static_and_one_graph(start, family, command):
    simulation, output = start(family, command, *SIXTY_STEPS, "--bf16", "--max_shapes=1")
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {WHOLE}
    assert output.run["kernels"]["forward"].startswith("static" if family in STATIC else "stock")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "command", "flags"),
    [
        ("conformer", "classify", ["--use_regional_compilation", "--gradient_checkpointing"]),
        ("conformer-rotary", "asr", ["--gradient_checkpointing", "--no_freeze_feature_encoder"]),
        ("w2v-bert-adapter", "asr", ["--use_regional_compilation"]),
        ("wavlm", "asr", ["--use_regional_compilation", "--gradient_checkpointing"]),
        ("conformer", "asr", MODES["lazy"]),
        ("sew", "classify", MODES["graphs"]),
    ],
)
def test_it_is_static_in_other_modes(start, family, command, flags):
    simulation, output = start(family, command, *SIXTY_STEPS, "--bf16", "--max_shapes=2", *flags)
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert len(simulation.compiled_calls) == 1 or family in STATIC  # which leaves a dropped block out


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["w2v-bert", "wavlm"])
def test_more_lengths_give_no_more_graphs(start, tmp_path, family):
    graphs = []
    for name, pauses in (("few", [0.1]), ("many", None)):
        write_speech(tmp_path / name / "train", 99, 0, pauses=pauses)
        write_speech(tmp_path / name / "test", 20, 1, pauses=pauses)
        simulation, _ = start(family, "asr", *SIXTY_STEPS, *MODES["lazy"], data=tmp_path / name, name=f"{name}-run")
        assert static_faults(simulation) == []
        graphs.append(simulation.report["graphs"])
    assert graphs[1] <= graphs[0]


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["wavlm", "data2vec", "conformer"])
def test_the_step_check_passes_and_losses_are_the_cpus(start, asr, tmp_path, family):
    flags = ["--do_train", "--max_steps=6", "--logging_steps=1", "--adam_epsilon=1e-12", "--learning_rate=1e-4"]
    flags += ["--hidden_dropout=0", "--per_device_train_batch_size=5"]
    _, output = start(family, "asr", *flags, "--max_shapes=1", GAUDI_SKIP_STEP_CHECK="0")
    on_cpu = asr(*REGULARISED, *flags, "--model_name_or_path", tmp_path / family)
    assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)

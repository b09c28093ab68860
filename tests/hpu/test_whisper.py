"""Whisper on the simulated Gaudi."""

import pytest

from gaudi_audio.models.whisper_decoding import TOKENS_PER_LOOK
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import thorough, write_speech

pytestmark = simulated

RANDOM = ["--apply_spec_augment", "--mask_feature_prob=0.1", "--layerdrop=0.1", "--hidden_dropout=0.1"]


@pytest.fixture
def start(on_hpu, tiny_whisper, speech):
    def run(name, *flags, data=speech, **variables):
        flags = ["--model_name_or_path", tiny_whisper, "--language=ru", *flags]
        return on_hpu(name, *flags, command="asr", data=data, **variables)

    return run


@pytest.mark.parametrize(
    ("mode", "more"),
    [
        ("graphs", RANDOM),
        thorough("lazy", ["--freeze_encoder", "--lora_rank=2"]),
        thorough("compile", RANDOM),
        thorough("compile", ["--freeze_encoder"]),
    ],
)
def test_it_is_static_with_its_evaluation(start, tmp_path, mode, more):
    """The second run has many more distinct lengths, and decodes more batches and twice the tokens."""
    runs = []
    for name, pauses, rows, tokens in (("few", [0.1], 16, 12), ("many", None, 24, 24)):
        data = tmp_path / f"{name}-data"
        write_speech(data / "train", 99, 0, pauses=pauses)
        write_speech(data / "test", rows, 1, pauses=pauses)
        flags = [*SIXTY_STEPS, *MODES[mode], *more, "--bf16", "--learning_rate=1e-5"]  # too low to learn to stop
        runs.append(start(name, *flags, f"--generation_max_length={tokens}", data=data))
    (few, _), (many, output) = (run() for run in runs)
    assert static_faults(few) == static_faults(many) == output.run["fallbacks"] == []
    assert many.report["graphs"] <= few.report["graphs"]
    assert many.compiled_calls == {WHOLE if mode == "compile" else 0}
    looks = sum(site["count"] for site in many.report["sync_sites"] if "whisper_decoding" in site["where"])
    assert 0 < looks <= 3 * -(-(4 + 24) // TOKENS_PER_LOOK)


@pytest.mark.parametrize(
    "flags",
    [
        MODES["graphs"],
        thorough([]),
        thorough(["--use_regional_compilation", "--gradient_checkpointing", "--freeze_encoder"]),
    ],
)
def test_losses_and_transcripts_are_the_cpus_and_the_step_check_passes(start, whisper, flags):
    shared = ["--do_train", "--do_eval", "--max_steps=6", "--logging_steps=1", "--adam_epsilon=1e-12", "--language=ru"]
    shared += [*RANDOM[:3], "--per_device_eval_batch_size=5", "--generation_max_length=14"]
    running = start("hpu", *shared, *flags, GAUDI_SKIP_STEP_CHECK="0")
    on_cpu = whisper(*shared, *(each for each in flags if each == "--freeze_encoder"))
    simulation, output = running()
    assert "Checking the step" in simulation.stderr
    assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert output.table("eval_predictions.csv") == on_cpu.table("eval_predictions.csv")

"""`--streaming` on the simulated Gaudi."""

import pytest

from tests.llamas import make_pairs, make_rows, write_rows
from tests.simulation import MODES, SIXTY_STEPS, simulated, static_faults
from tests.support import assert_identical, write_sounds, write_speech

pytestmark = [*simulated, pytest.mark.thorough]

STREAM = [*SIXTY_STEPS, "--streaming", "--shuffle_buffer=100", "--bf16", "--per_device_train_batch_size=4"]


def assert_static(simulation, output):
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.results["train_samples"] == 240
    assert output.results["train_padding_fraction"] <= 0.25


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("lora", MODES["lazy"]),
        ("lora", MODES["graphs"]),
        ("lora", MODES["compile"]),
        ("sft", [*MODES["lazy"], "--packing", "--max_seq_length=128"]),
        ("dpo", MODES["lazy"]),
    ],
)
def test_text_is_static(lora_on_hpu, tmp_path, command, flags):
    for name, count in {"train": 300, "test": 9}.items():
        rows = make_pairs(count, 0) if command == "dpo" else make_rows(count, 0, range(1, 41))
        write_rows(tmp_path / "data" / f"{name}.json", rows)
    assert_static(*lora_on_hpu("run", *STREAM, *flags, command=command, data=tmp_path / "data")())


@pytest.mark.parametrize("recipe", ["classify", "ctc", "whisper"])
def test_audio_is_static(on_hpu, tiny_whisper, tmp_path, recipe):
    write, count = (write_sounds, 100) if recipe == "classify" else (write_speech, 300)
    write(tmp_path / "data" / "train", count, 0)
    write(tmp_path / "data" / "test", 3, 1)
    flags = ["--model_name_or_path", tiny_whisper, "--language=en"] * (recipe == "whisper")
    command = "classify" if recipe == "classify" else "asr"
    assert_static(*on_hpu("run", *STREAM, *MODES["lazy"], *flags, command=command, data=tmp_path / "data")())


def test_images_are_static(vision_on_hpu, tiny_vit):
    assert_static(*vision_on_hpu("run", *STREAM, *MODES["lazy"], "--model_name", tiny_vit, "--shuffle_buffer=10")())


@pytest.mark.parametrize("mode", ["lazy", "graphs"])
def test_rows_past_the_plan_compile_once_train_as_on_the_cpu_and_resume(lora_on_hpu, lora, tmp_path, mode):
    rows = make_rows(250, 0)
    for each in rows[110::20]:
        each["output"] = " cat" * 90
    write_rows(tmp_path / "data" / "test.json", rows[:9])
    flags = [*STREAM, "--bf16=False", "--save_steps=40", "--adam_epsilon=1e-12"]
    flags += ["--train_file", write_rows(tmp_path / "data" / "train.json", rows), "--learning_rate=1e-3"]
    simulation, output = lora_on_hpu("run", *flags, *MODES[mode], "--lora_dropout=0", data=tmp_path / "data")()
    assert sum(map(bool, simulation.each_step("new_graphs"))) <= 6
    assert output.results["train_unplanned_batches"] > len(output.run["planned_shapes"]["unplanned"]) > 0
    assert output.logged("loss") == pytest.approx(lora(*flags, "--lora_dropout=0").logged("loss"), abs=1e-4)
    _, unbroken = lora_on_hpu("unbroken", *flags, *MODES[mode], data=tmp_path / "data")()
    flags += ["--resume_from_checkpoint", unbroken.path / "checkpoint-40"]
    assert_identical(lora_on_hpu("resumed", *flags, *MODES[mode], data=tmp_path / "data")()[1], unbroken)

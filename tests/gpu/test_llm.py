"""`gaudi-llm` on a CUDA device."""

import pytest

from gaudi_llm.cli import main

TWENTY_STEPS = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--lora_dropout=0"]


@pytest.mark.parametrize("flags", [[], ["--fp8"], ["--dataset_concatenation", "--max_seq_length=64"]])
def test_losses_are_the_cpus_without_waiting_for_the_device(lora, flags, no_waiting):
    flags = [*TWENTY_STEPS, *flags, "--learning_rate=1e-3"]
    on_cpu, wide = lora(*flags), lora(*flags, "--device=cuda", out="fp32")
    narrow = lora(*flags, "--device=cuda", "--bf16", "--gradient_checkpointing", out="bf16")
    assert (narrow.run["precision"], narrow.run["fallbacks"]) == ("bf16", [])
    assert wide.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert narrow.logged("loss") == pytest.approx(on_cpu.logged("loss"), rel=0.01)


def test_answers_are_the_cpus(lora, capsys):
    adapter = lora(*TWENTY_STEPS).path

    def answers(device):
        capsys.readouterr()
        assert main(["generate", f"--model_name_or_path={adapter}", f"--device={device}", "--max_new=20", "red"]) == 0
        return capsys.readouterr().out

    assert answers("cuda") == answers("cpu") != "\n"

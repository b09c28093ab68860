"""Every recipe resumes exactly on the simulated Gaudi."""

import sys

from tests.launching import listed
from tests.simulation import Running, simulated
from tests.support import Output, assert_identical

pytestmark = simulated


def test_each_recipe_ends_bit_identical(
    tiny_model, tiny_swin, tiny_llama, sounds, speech, images, instructions, tmp_path
):
    audio = ["--model_name", tiny_model, "--hidden_dropout=0.1", "--layerdrop=0.3"]
    recipes = {
        "classify": ["gaudi-audio", "classify", *audio, "--train_dir", sounds / "train", "--max_length_seconds=0.3"],
        "asr": ["gaudi-audio", "asr", *audio, "--train_dir", speech / "train"],
        "swin": ["gaudi-vision", "classify", "--model_name", tiny_swin, "--train_dir", images / "train"],
        "lora": ["gaudi-llm", "lora", "--model_name", tiny_llama, "--train_file", instructions / "train.json"],
    }
    flags = [
        "--use_habana",
        "--use_lazy_mode",
        "--bf16",
        "--do_train",
        "--max_steps=4",
        "--save_steps=2",
        "--report_to=none",
    ]
    commands = {}
    for name, words in recipes.items():
        commands[name] = [*words, *flags]
        for workers in (0, 2):
            resuming = [
                "--resume_from_checkpoint",
                tmp_path / name / "checkpoint-2",
                f"--dataloader_num_workers={workers}",
            ]
            commands[f"{name}-{workers}"] = [*words, *flags, *resuming]
    Running(tmp_path, [sys.executable, "-m", *listed(tmp_path, commands)]).result()
    for key in commands.keys() - recipes.keys():
        assert_identical(Output(tmp_path / key), Output(tmp_path / key.partition("-")[0]))

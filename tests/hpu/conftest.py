import sys

import pytest

from tests.simulation import DRIVER, Running
from tests.support import Output


def _start(package, words, folder, patch, **variables):
    """Starts a run, and returns the function that waits for its simulation and output."""
    driver = [sys.executable, "-c", DRIVER.format(package=package, patch=patch)]
    command, *flags = words
    flags = ["--logging_steps=500", *flags]  # as in a long run: a short one would log, and so wait, after each step
    words = [command, "--use_habana", "--output_dir=out", "--report_to=none", "--learning_rate=1e-3", *flags]
    running = Running(folder, [*(driver if patch else [f"gaudi-{package}"]), *words], **variables)
    return lambda code=0: (running.result(code), Output(folder / "out"))


@pytest.fixture
def on_hpu(tiny_model, sounds, tmp_path):
    def start(name, *flags, command="classify", data=sounds, patch=None, **variables):
        words = [command, "--model_name_or_path", tiny_model]
        words += ["--train_dir", data / "train", "--validation_dir", data / "test", *flags]
        return _start("audio", words, tmp_path / name, patch, **variables)

    return start


@pytest.fixture
def lora_on_hpu(tiny_llama, instructions, tmp_path):
    def start(name, *flags, command="lora", data=instructions, patch=None, **variables):
        words = [command, "--model_name_or_path", tiny_llama]
        words += ["--train_file", data / "train.json", "--validation_file", data / "test.json", *flags]
        return _start("llm", words, tmp_path / name, patch, **variables)

    return start


@pytest.fixture
def vision_on_hpu(images, tmp_path):
    def start(name, *flags):
        words = ["classify", "--train_dir", images / "train", "--validation_dir", images / "test", *flags]
        return _start("vision", words, tmp_path / name, None)

    return start

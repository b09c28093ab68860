import os

# The tests make their own models and data.
os.environ["HF_HUB_OFFLINE"] = "1"

import hypothesis
import pytest

from tests import support

# These need the simulated card. tests/sim/test_bridge.py runs them under gaudi-sim, once for each mode.
collect_ignore = [] if "GAUDI_SIM_CARD" in os.environ else ["on_card"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_datasets_cache(tmp_path_factory):
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets-cache"))


@pytest.fixture(scope="session")
def sounds(tmp_path_factory):
    """`train/<class>/` with 24 clips and `test/<class>/` with 9. Read-only: copy it to change it."""
    folder = tmp_path_factory.mktemp("sounds")
    support.write_sounds(folder / "train", per_class=8, seed=0)
    support.write_sounds(folder / "test", per_class=3, seed=1)
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A group-norm Wav2Vec2 without a head, with dropout, LayerDrop and SpecAugment on."""
    return support.write_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """`train/` with 32 clips in a three-letter Cyrillic alphabet, and `test/` with 9."""
    folder = tmp_path_factory.mktemp("speech")
    support.write_speech(folder / "train", rows=32, seed=0)
    support.write_speech(folder / "test", rows=9, seed=1)
    return folder


def _runner(command, model, folder, tmp_path):
    """Runs a recipe in this process. Later flags win over the defaults here."""
    from gaudi_audio.cli import main

    def run(*flags, out="out", code=0, data=True):
        folders = ["--train_dir", folder / "train", "--validation_dir", folder / "test"] if data else []
        words = [command, "--model_name_or_path", model, *folders, "--output_dir", tmp_path / out]
        words += ["--device", "cpu", "--report_to", "none", "--learning_rate", "1e-3", *flags]
        assert main([str(word) for word in words]) == code
        return support.Output(tmp_path / out)

    return run


@pytest.fixture
def classify(tiny_model, sounds, tmp_path):
    return _runner("classify", tiny_model, sounds, tmp_path)


@pytest.fixture
def asr(tiny_model, speech, tmp_path):
    return _runner("asr", tiny_model, speech, tmp_path)

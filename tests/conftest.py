import atexit
import gc
import importlib
import importlib.util
import os
import shutil
import signal
import tempfile

# The tests make their own models and data.
os.environ["HF_HUB_OFFLINE"] = "1"
# `datasets` reads this as it is imported, before any fixture runs.
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="datasets-cache-")
# It would be most of a tiny run, and has tests of its own.
os.environ["GAUDI_SKIP_STEP_CHECK"] = "1"

import hypothesis
import pytest

from tests import llamas, pictures, support

# These run with the bridge in their own process, where PT_HPU_LAZY_MODE is set: see tests/sim/test_bridge.py.
_HAS_BRIDGE = "PT_HPU_LAZY_MODE" in os.environ and importlib.util.find_spec("habana_frameworks")
collect_ignore = ["on_card"] * (not _HAS_BRIDGE) + ["sim/inside"] * ("GAUDI_SIM_CARD" not in os.environ)

atexit.register(shutil.rmtree, os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
# `nohup make test &` ignores these, and so would every run that a test stops with one.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
gc.set_threshold(20_000)  # as the console scripts do
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"classify", "asr", "lora", "classify_images", "whisper"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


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


def _runner(package, start, sources, tmp_path):
    """Runs a recipe in this process. Later flags win over the defaults here."""
    main = importlib.import_module(f"gaudi_{package}.cli").main

    def run(*flags, out="out", code=0, data=True):
        words = [*start, *(sources if data else []), "--output_dir", tmp_path / out]
        words += ["--device", "cpu", "--report_to", "none", *flags]
        assert main([str(word) for word in words]) == code
        return support.Output(tmp_path / out)

    return run


def _folder_runner(package, command, model, folder, tmp_path):
    sources = ["--train_dir", folder / "train", "--validation_dir", folder / "test"]
    return _runner(package, [command, "--model_name_or_path", model, "--learning_rate=1e-3"], sources, tmp_path)


@pytest.fixture
def classify(tiny_model, sounds, tmp_path):
    return _folder_runner("audio", "classify", tiny_model, sounds, tmp_path)


@pytest.fixture
def asr(tiny_model, speech, tmp_path):
    return _folder_runner("audio", "asr", tiny_model, speech, tmp_path)


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    from tests import whispers

    return whispers.write_whisper(tmp_path_factory.mktemp("tiny-whisper"))


@pytest.fixture
def whisper(tiny_whisper, speech, tmp_path):
    return _folder_runner("audio", "asr", tiny_whisper, speech, tmp_path)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Its tokenizer adds no BOS, has a chat template, and pads with EOS."""
    return llamas.write_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def instructions(tmp_path_factory):
    """`train.json` with 32 Alpaca rows, and `test.json` with 9."""
    folder = tmp_path_factory.mktemp("instructions")
    llamas.write_rows(folder / "train.json", llamas.make_rows(32, seed=0))
    llamas.write_rows(folder / "test.json", llamas.make_rows(9, seed=1))
    return folder


@pytest.fixture
def lora(tiny_llama, instructions, tmp_path):
    sources = ["--train_file", instructions / "train.json", "--validation_file", instructions / "test.json"]
    return _runner("llm", ["lora", "--model_name_or_path", tiny_llama, "--learning_rate=1e-2"], sources, tmp_path)


@pytest.fixture
def sft(tiny_llama, instructions, tmp_path):
    sources = ["--train_file", instructions / "train.json", "--validation_file", instructions / "test.json"]
    return _runner("llm", ["sft", "--model_name_or_path", tiny_llama, "--learning_rate=1e-3"], sources, tmp_path)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """`train.json` with 32 preference pairs, and `test.json` with 9."""
    folder = tmp_path_factory.mktemp("pairs")
    llamas.write_rows(folder / "train.json", llamas.make_pairs(32, seed=0))
    llamas.write_rows(folder / "test.json", llamas.make_pairs(9, seed=1))
    return folder


@pytest.fixture
def dpo(tiny_llama, pairs, tmp_path):
    sources = ["--train_file", pairs / "train.json", "--validation_file", pairs / "test.json"]
    return _runner("llm", ["dpo", "--model_name_or_path", tiny_llama, "--learning_rate=1e-3"], sources, tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """`train/<class>/` with 24 JPEGs of many sizes, and `test/<class>/` with 9."""
    folder = tmp_path_factory.mktemp("images")
    pictures.write_images(folder / "train", per_class=8, seed=0)
    pictures.write_images(folder / "test", per_class=3, seed=1)
    return folder


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    return pictures.write_classifier(tmp_path_factory.mktemp("tiny-vit"), pictures.make_classifier("vit"))


@pytest.fixture(scope="session")
def tiny_swin(tmp_path_factory):
    """With stochastic depth."""
    return pictures.write_classifier(tmp_path_factory.mktemp("tiny-swin"), pictures.make_classifier("swin"))


@pytest.fixture
def classify_images(tiny_vit, images, tmp_path):
    return _folder_runner("vision", "classify", tiny_vit, images, tmp_path)


@pytest.fixture
def small_grids(monkeypatch):
    """Makes several attention grids pay for rows as short as the tests'."""
    from gaudi_core.kernels import grids

    monkeypatch.setattr(grids, "_SCORES_PER_CALL", 200)
    monkeypatch.setattr(grids, "_SCORES_PER_CELL", 0)
    monkeypatch.setattr(grids, "cut_grids", grids.cut_grids.__wrapped__)
    for package in ("audio", "llm"):
        monkeypatch.setattr(f"gaudi_{package}.data.batches.cut_grids", grids.cut_grids)


@pytest.fixture
def varlen_on_a_cpu(monkeypatch):
    """The plain twin stands in for the GPU's kernel, and holds the inputs to that kernel's terms."""
    from gaudi_core.kernels.varlen import Runs, plain_varlen

    def attend(runs, q, k, v, rate, causal):
        assert (runs.bounds[0], runs.bounds[-1]) == (0, len(q))
        assert runs.bounds.diff().max() <= runs.longest
        return plain_varlen(q, k, v, runs.bounds.diff().tolist(), causal)

    monkeypatch.setattr(Runs, "attend", attend)

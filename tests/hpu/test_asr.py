"""`gaudi-audio asr` on the simulated Gaudi."""

import json
import re

import numpy as np
import pytest
import soundfile

from gaudi_audio.cli import main
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, Running, simulated, static_faults
from tests.support import thorough, write_recognizer, write_speech

pytestmark = simulated

SELF_CHECKS = r"selfcheck\.py|/kernels"
MASKING = ["--layerdrop=0.1", "--mask_time_prob=0.1", "--mask_feature_prob=0.1"]


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Two sets of as many clips, with 5 and with over 50 distinct lengths."""
    folders = [tmp_path_factory.mktemp("varied") for _ in range(2)]
    for folder, pauses in zip(folders, ([0.1], None), strict=True):
        write_speech(folder / "train", 99, 0, pauses=pauses)
        write_speech(folder / "test", 20, 1, pauses=pauses)
    return folders


@pytest.mark.parametrize("mode", ["lazy", thorough("graphs"), thorough("compile")])
def test_it_is_static(on_hpu, varied, mode):
    flags = [*SIXTY_STEPS, *MODES[mode], *MASKING, "--bf16", "--hidden_dropout=0.1", "--final_dropout=0.1"]
    runs = [on_hpu(data.name, *flags, command="asr", data=data) for data in varied]
    (few, _), (many, output) = (run() for run in runs)
    assert static_faults(few) == static_faults(many) == output.run["fallbacks"] == []
    assert many.report["graphs"] <= few.report["graphs"]
    assert many.compiled_calls == {WHOLE if mode == "compile" else 0}
    assert output.run["kernels"]["loss"] == "CTCLoss"
    assert output.results["train_padding_fraction"] <= 0.2


def test_losses_are_the_cpus_and_a_wrong_kernel_falls_back(on_hpu, asr, speech):
    wrong = """
def after_start():
    from habana_frameworks.torch.hpex.kernels import CTCLoss
    forward = CTCLoss.forward
    CTCLoss.forward = staticmethod(lambda ctx, *args: forward(ctx, *args[:4], 0, *args[5:]))  # always blank 0
"""
    flags = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--adam_epsilon=1e-12", *MASKING]
    flags += ["--per_device_train_batch_size=5", "--no_freeze_feature_encoder", "--learning_rate=1e-4"]
    fused = on_hpu("fused", *flags, *MODES["graphs"], command="asr", data=speech)
    plain = on_hpu("plain", *flags, *MODES["lazy"], command="asr", data=speech, patch=wrong)
    on_cpu = asr(*flags)
    for output, fallbacks in ((fused()[1], []), (plain()[1], ["CTCLoss"])):
        assert [each["wanted"] for each in output.run["fallbacks"]] == fallbacks
        assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
        assert output.results["eval_cer"] == on_cpu.results["eval_cer"]


def test_long_recordings_are_transcribed_as_on_the_cpu_in_few_graphs(tmp_path, capsys):
    rng = np.random.default_rng(0)
    files = [tmp_path / f"{number}.wav" for number in range(12)]
    for file in files:
        soundfile.write(file, rng.normal(0, 0.2, rng.integers(4_000, 90_000)), 16_000)
    words = ["predict", "--model_name_or_path", write_recognizer(tmp_path / "model"), "--max_length_seconds=1", *files]
    running = Running(tmp_path / "hpu", ["gaudi-audio", *words, "--use_lazy_mode", "--per_device_eval_batch_size=2"])
    main([*map(str, words), "--device=cpu"])
    simulation = running.result()
    assert simulation.stdout == capsys.readouterr().out
    assert all(json.loads(line)["text"] for line in simulation.stdout.splitlines())
    sites = [site for site in simulation.report["graph_sites"] if not re.search(SELF_CHECKS, site["where"])]
    assert sum(site["count"] for site in sites) <= 4

"""`--do_predict` on two ranks."""

import pytest

from tests.core.recipes.test_assessment import TRAIN, scores
from tests.launching import run_here, run_ranks
from tests.support import Output, assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_two_ranks_test_as_one_does(tiny_vit, tiny_model, tiny_llama, images, speech, pairs, tmp_path):
    recipes = {
        "images": (["gaudi-vision", "classify"], tiny_vit, "dir", images / "train", images / "test"),
        "asr": (["gaudi-audio", "asr"], tiny_model, "dir", speech / "train", speech / "test"),
        "dpo": (["gaudi-llm", "dpo"], tiny_llama, "file", pairs / "train.json", pairs / "test.json"),
    }
    commands, alone = {}, {}
    for name, (command, model, kind, train, test) in recipes.items():
        start = [*command, "--device=cpu", "--report_to=none", "--learning_rate=1e-3", "--per_device_eval_batch_size=2"]
        training = [*start, *TRAIN, "--model_name_or_path", model, f"--train_{kind}", train]
        training += [f"--validation_{kind}", train, "--max_eval_samples=3"]
        testing = ["--do_predict", f"--test_{kind}", test]
        alone[name] = [*start, *testing, "--model_name_or_path", tmp_path / name]
        commands |= {f"{name}-plain": training, name: [*training, *testing], f"{name}-alone": alone[name]}
    run_ranks(tmp_path, commands)
    for name, command in alone.items():
        run_here(command, tmp_path / f"{name}-one")
        plain, together, later, one = (Output(tmp_path / f"{name}{end}") for end in ("-plain", "", "-alone", "-one"))
        assert_identical(together, plain)
        for output in (together, later):
            assert scores(output, "test") == pytest.approx(scores(one, "test"), abs=1e-5)
            assert output.json("test_data.json") == one.json("test_data.json")
            assert name == "dpo" or len(output.table("test_predictions.csv")) == 9

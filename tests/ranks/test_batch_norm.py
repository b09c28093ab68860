"""A batch norm on two ranks, whose last batches differ in size."""

import pytest

from tests.launching import run_ranks, write_json
from tests.pictures import make_classifier, stock_loss, write_classifier
from tests.support import Output

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_every_rank_evaluates_with_the_statistics_that_are_saved(images, tmp_path):
    model = write_classifier(tmp_path / "start", make_classifier("resnet"))
    command = ["gaudi-vision", "classify", "--model_name_or_path", model, "--device=cpu", "--report_to=none"]
    command += ["--train_dir", images / "train", "--validation_dir", images / "test", "--do_train", "--do_eval"]
    command += ["--max_steps=4", "--per_device_train_batch_size=4", "--max_train_samples=21", "--max_shapes=4"]
    zero = write_json(tmp_path / "zero.json", {"zero_optimization": {"stage": 2}})
    commands = {"replicated": command, "zero": [*command, "--deepspeed", zero]}
    run_ranks(tmp_path / "ranks", commands)
    for name in commands:
        output = Output(tmp_path / "ranks" / name)
        assert output.results["eval_loss"] == pytest.approx(stock_loss(output.path, images / "test"), rel=1e-5)

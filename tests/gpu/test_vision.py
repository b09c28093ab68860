"""`gaudi-vision` on a CUDA device."""

import pytest

from tests.pictures import make_classifier, write_classifier


@pytest.mark.parametrize("family", ["vit", "swin", "dinov2", "convnext"])
def test_losses_are_the_cpus_without_waiting_for_the_device(classify_images, tmp_path, family, no_waiting):
    model = write_classifier(tmp_path / "model", make_classifier(family, drop_path_rate=0.0))
    flags = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--model_name_or_path", model]
    on_cpu, wide = classify_images(*flags), classify_images(*flags, "--device=cuda", out="fp32")
    narrow = classify_images(*flags, "--device=cuda", "--bf16", out="bf16")
    assert (narrow.run["precision"], narrow.run["fallbacks"]) == ("bf16", [])
    assert wide.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert narrow.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=0.05)

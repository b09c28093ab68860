import sys

import pytest

from gaudi_core.recipes.doctor import find_conflicts
from tests.simulation import Running, simulated

pytestmark = simulated

STEPS = [
    "gaudi-core: the step of a model's own forward pass",
    "gaudi-audio: the step of classify (Wav2Vec2, group norm)",
    "gaudi-audio: the step of asr (Wav2Vec2, layer norm)",
    "gaudi-llm: the step of lora (Llama)",
    "gaudi-llm: the step of lora (Mixtral)",
    "gaudi-llm: the step of lora (Falcon)",
    "gaudi-llm: the step of sft (Llama)",
    "gaudi-llm: the step of lora (Llama, fp8)",
    "gaudi-vision: the step of classify (ViT)",
    "gaudi-vision: the step of classify (Swin)",
]
WRONG_CLIPPER = """
import sys, torch
from habana_frameworks.torch.hpex.normalization import FusedClipNorm
from gaudi_core.__main__ import main
from gaudi_core.training import stepcheck

stepcheck._find_fault = lambda *_, **__: None  # which has tests of its own
FusedClipNorm.clip_norm = lambda self, weights: weights[0].grad.norm()
sys.exit(main(["doctor", "--use_lazy_mode=False"]))
"""


@pytest.mark.thorough
def test_the_report_of_a_healthy_and_of_a_faulty_machine(tmp_path):
    healthy = Running(
        tmp_path / "a", ["gaudi-core", "doctor", "--bf16"], "gaudi3", cold=True, PT_HPU_LAZY_MODE="1", HABANA_TOKEN="s3"
    )
    faulty = Running(tmp_path / "b", [sys.executable, "-c", WRONG_CLIPPER], LOWER_LIST="old.txt")
    report = healthy.result().stdout
    for line in (
        "GAUDI3",
        "lazy mode, bf16",
        "PT_HPU_LAZY_MODE=1",
        "ok      gaudi-audio: FusedSDPA",
        "habana-torch-plugin",
        *(f"ok      {name}" for name in STEPS),
    ):
        assert f"\n  {line}" in report
    assert report.endswith("Problems\n  none\n")
    assert "s3" not in report
    report = faulty.result(code=1).stdout
    assert "FAILED  gaudi-core: FusedClipNorm" in report
    assert "LOWER_LIST is no longer read" in report


def test_conflicting_variables(tmp_path):
    (tmp_path / "ops.txt").write_bytes(b"mm\r\n")
    variables = {
        "PT_HPU_LAZY_MODE": "1",
        "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST": str(tmp_path / "ops.txt"),
        "PT_HPU_AUTOCAST_FP32_OPS_LIST": str(tmp_path / "gone.txt"),
        "PT_HPU_MAX_COMPOUND_OP_SIZE": "10",
        "HLS_MODULE_ID": "3",
        "HABANA_VISIBLE_MODULES": "0,1",
    }
    named = [problem.split()[0].partition("=")[0] for problem in find_conflicts(variables, wants_lazy=False)]
    assert named == list(variables)[:-1]

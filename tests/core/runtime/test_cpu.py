import pytest
import torch

from gaudi_core.runtime.cpu import CpuRuntime


@pytest.mark.parametrize(
    ("avx512", "avx512_bf16", "onednn_offers_it", "is_fast"),
    [
        pytest.param(False, False, False, False, id="avx2"),
        pytest.param(True, False, True, False, id="emulated_on_avx512"),
        pytest.param(True, True, True, True, id="avx512_bf16"),
        pytest.param(False, False, True, True, id="arm_with_bf16"),
    ],
)
def test_bf16_needs_instructions_of_its_own(monkeypatch, avx512, avx512_bf16, onednn_offers_it, is_fast):
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn_offers_it, raising=False)
    assert object.__new__(CpuRuntime).has_bf16() is is_fast

"""PEFT's other methods and 4-bit weights on the simulated Gaudi."""

import shutil

import pytest
import torch

from tests.decoders import make_decoder
from tests.llamas import make_llama, write_llama
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults
from tests.support import assert_identical, thorough

pytestmark = simulated

ADALORA = ["--peft_type=adalora", "--adalora_tinit=5", "--adalora_tfinal=10", "--adalora_delta_t=4"]
KINDS = {
    "adalora": [*ADALORA, "--load_in_4bit"],
    "dora": ["--use_dora", "--modules_to_save", "lm_head", "input_layernorm"],
    "ia3": ["--peft_type=ia3", "--fp8"],
    "vera": ["--peft_type=vera", "--load_in_4bit"],
    "ln_tuning": ["--peft_type=ln_tuning"],
}
# The simulator has bridge 1.19's ops. This stands for the later one, with a byte's halves in the order `shifts`.
WITH_THE_OP = """
def after_start():
    import torch
    from gaudi_llm.kernels import nf4
    from gaudi_sim.kernels.define import check, define
    def widen(codes, scale, group, shape, dtype):
        check(codes.dim() == scale.dim() == 1 and scale.dtype == dtype, "flat inputs, and scales of the result's dtype")
        values = nf4._levels()[torch.stack([codes >> shift & 15 for shift in {shifts}], dim=-1).long()]
        return (values.view(-1, group) * scale[:, None]).view(shape).to(dtype)
    schema = "dequantize_nf4(Tensor input, Tensor absmax, SymInt blocksize, int[] out_shape, ScalarType out_dtype)"
    define(schema + " -> Tensor", widen, lambda codes, scale, group, shape, dtype: codes.new_empty(shape, dtype=dtype))
"""


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("adalora", "lazy"),
        thorough("adalora", "graphs"),
        *(thorough(kind, "compile") for kind in KINDS),
        *(thorough(kind, "lazy") for kind in list(KINDS)[1:]),
    ],
)
@pytest.mark.thorough
def test_it_is_static(lora_on_hpu, kind, mode):
    simulation, output = lora_on_hpu(kind, *SIXTY_STEPS, "--bf16", *KINDS[kind], *MODES[mode])()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {WHOLE + (kind == "adalora") if mode == "compile" else 0}
    assert output.logged("loss")[-1] < output.logged("loss")[0]
    if kind == "adalora":
        assert sum(int(each.count_nonzero()) for name, each in output.weights.items() if "lora_E" in name) == 4 * 4


@pytest.mark.thorough
def test_adalora_in_4_bits_has_the_cpus_losses_and_resumes(lora_on_hpu, lora, tmp_path):
    flags = ["--do_train", "--max_steps=20", "--logging_steps=1", "--adam_epsilon=1e-12", "--save_steps=7"]
    flags += ["--lora_dropout=0", "--learning_rate=1e-3", *KINDS["adalora"]]
    whole, on_cpu = lora_on_hpu("whole", *flags, *MODES["lazy"])()[1], lora(*flags)
    assert whole.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert all(torch.equal(each == 0, on_cpu.weights[name] == 0) for name, each in whole.weights.items())
    shutil.copytree(whole.path / "checkpoint-7", tmp_path / "resumed" / "out" / "checkpoint-7")
    assert_identical(lora_on_hpu("resumed", *flags, *MODES["lazy"])()[1], whole)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["lazy", "compile"])
def test_the_bridges_op_widens_where_it_agrees_with_its_twin(lora_on_hpu, lora, tmp_path, mode):
    base = write_llama(tmp_path / "base", make_llama(hidden_size=64))
    flags = ["--do_train", "--max_steps=4", "--logging_steps=1", "--lora_dropout=0", "--adam_epsilon=1e-12"]
    flags += ["--load_in_4bit", "--model_name_or_path", base, "--learning_rate=1e-3"]
    new, old = (
        lora_on_hpu(str(shifts[0]), *flags, *MODES[mode], patch=WITH_THE_OP.format(shifts=shifts))()[1]
        for shifts in ((4, 0), (0, 4))
    )
    assert (new.run["kernels"]["linear"], new.run["fallbacks"]) == ("dequantize_nf4", [])
    assert [each["wanted"] for each in old.run["fallbacks"]] == ["dequantize_nf4"]
    expected = pytest.approx(lora(*flags).logged("loss"), abs=1e-4)
    assert (new.logged("loss"), old.logged("loss")) == (expected, expected)


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "flag"), [("gemma3", "--load_in_4bit"), ("gpt2", "--fp8")])
def test_other_families_are_static_over_narrow_weights(lora_on_hpu, tmp_path, family, flag):
    base = write_llama(tmp_path / "base", make_decoder(family))
    simulation, output = lora_on_hpu(family, *SIXTY_STEPS, "--bf16", flag, "--model_name", base, *MODES["lazy"])()
    assert static_faults(simulation) == []
    assert output.logged("loss")[-1] < output.logged("loss")[0]

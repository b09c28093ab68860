"""Decoders of every family on the simulated Gaudi."""

import pytest

from tests.decoders import FAMILIES, make_decoder
from tests.llamas import write_llama
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, simulated, static_faults

pytestmark = simulated

USUAL = {("gemma3", "lazy"), ("qwen3_moe", "compile")}
CASES = [
    pytest.param(family, mode, marks=[] if (family, mode) in USUAL else pytest.mark.thorough)
    for family in FAMILIES
    for mode in ("lazy", "compile")
]


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_it_is_static_with_default_flags(lora_on_hpu, tiny_llama, tmp_path, family, mode):
    base = write_llama(tmp_path / "base", make_decoder(family))
    flags = ["--model_name_or_path", base, "--tokenizer_name", tiny_llama, "--bf16", "--use_flash_attention"]
    simulation, output = lora_on_hpu("run", *SIXTY_STEPS, *flags, *MODES[mode])()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.run["kernels"]["forward"] == "packed"
    assert simulation.compiled_calls == {WHOLE if mode == "compile" else 0}
    assert output.logged("loss")[-1] < output.logged("loss")[0]


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [MODES["graphs"], ["--use_regional_compilation", "--gradient_checkpointing"]])
def test_a_mixture_with_its_routers_loss_follows_the_cpu(lora_on_hpu, lora, tiny_llama, tmp_path, flags):
    base = write_llama(tmp_path / "base", make_decoder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5))
    words = [*SIXTY_STEPS, "--model_name_or_path", base, "--tokenizer_name", tiny_llama, "--lora_dropout=0"]
    words += ["--adam_epsilon=1e-12", "--learning_rate=1e-4"]
    simulation, output = lora_on_hpu("run", *words, *flags)()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.logged("loss") == pytest.approx(lora(*words).logged("loss"), abs=1e-3)

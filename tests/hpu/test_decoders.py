"""Decoders of every family on the simulated Gaudi."""

import pytest

from tests.decoders import FAMILIES, make_decoder
from tests.llamas import write_llama
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, Running, simulated, static_faults
from tests.support import thorough

pytestmark = simulated

USUAL = {("gemma3", "lazy"), ("qwen3_moe", "lazy")}
CASES = [
    pytest.param(family, mode, marks=[] if (family, mode) in USUAL else pytest.mark.thorough)
    for family in [*FAMILIES, "lfm2"]
    for mode in ("lazy", "compile")
]


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_it_is_static_with_default_flags(lora_on_hpu, tiny_llama, tmp_path, family, mode):
    base = write_llama(tmp_path / "base", make_decoder(family))
    flags = ["--model_name_or_path", base, "--tokenizer_name", tiny_llama, "--bf16", "--use_flash_attention"]
    simulation, output = lora_on_hpu("run", *SIXTY_STEPS, *flags, *MODES[mode])()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.run["kernels"]["forward"] == ("padded rows" if family == "lfm2" else "packed")
    apart = 3 * (family == "lfm2")  # its two blocks, of which the first needs no backward pass
    assert simulation.compiled_calls == {WHOLE + apart if mode == "compile" else 0}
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


@pytest.mark.parametrize(
    ("command", "mode"),
    [thorough("dpo", "compile"), thorough("dpo", "graphs"), ("sft", "lazy"), thorough("sft", "compile")],
)
def test_sft_and_dpo_are_static_and_follow_the_cpu(request, lora_on_hpu, instructions, pairs, command, mode):
    flags = [*SIXTY_STEPS, "--adam_epsilon=1e-12", "--learning_rate=1e-4", "--max_shapes=2"]
    data = pairs if command == "dpo" else instructions
    run = lora_on_hpu("run", *flags, *MODES[mode], command=command, data=data)
    on_cpu, (simulation, output) = request.getfixturevalue(command)(*flags), run()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert simulation.compiled_calls == {WHOLE if mode == "compile" else 0}
    for name in ("loss", "rewards/margins"):
        assert output.logged(name) == pytest.approx(on_cpu.logged(name), abs=1e-3)
    assert output.results["eval_loss"] == pytest.approx(on_cpu.results["eval_loss"], abs=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(("flag", "mode"), [("--fp8", "compile"), ("--load_in_4bit", "lazy")])
def test_narrow_experts_are_static_and_answer(lora_on_hpu, tiny_llama, tmp_path, flag, mode):
    base = write_llama(tmp_path / "base", make_decoder("gpt_oss"))
    flags = ["--model_name_or_path", base, "--tokenizer_name", tiny_llama, "--bf16", flag, *MODES[mode]]
    simulation, output = lora_on_hpu("run", *SIXTY_STEPS, *flags)()
    assert static_faults(simulation) == output.run["fallbacks"] == []
    assert output.logged("loss")[-1] < output.logged("loss")[0]
    words = ["gaudi-llm", "generate", "red", "--max_new_tokens=9", *flags, "--model_name_or_path", output.path]
    report = Running(tmp_path / "answer", words).result().report
    assert (report["cpu_fallbacks"], report["doubts"]) == (0, [])

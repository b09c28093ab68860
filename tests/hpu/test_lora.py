"""`gaudi-llm` on the simulated Gaudi."""

import json

import pytest

from gaudi_llm.cli import main
from tests.llamas import make_rows, write_rows
from tests.simulation import MODES, SIXTY_STEPS, WHOLE, Running, simulated, static_faults
from tests.support import thorough

pytestmark = simulated

FP8 = [*SIXTY_STEPS, "--bf16", "--fp8", "--use_flash_attention", "--train_on_inputs=False"]
FUSED = {"attention": "FusedSDPA", "norm": "FusedRMSNorm", "rope": "RotaryPosEmbeddingHelperV2"}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Two sets of as many rows, with 4 and with over 40 distinct lengths."""
    folders = [tmp_path_factory.mktemp("varied") for _ in range(2)]
    for folder, sizes in zip(folders, ([4, 36], range(1, 41)), strict=True):
        write_rows(folder / "train.json", make_rows(99, 0, sizes))
        write_rows(folder / "test.json", make_rows(20, 1, sizes))
    return folders


@pytest.mark.parametrize(("mode", "cards"), [("lazy", ["gaudi2", "gaudi3"]), thorough("compile", ["gaudi3", "gaudi2"])])
def test_it_is_static_in_fp8_on_both_cards(lora_on_hpu, varied, mode, cards):
    runs = [
        lora_on_hpu(card, *FP8, *MODES[mode], data=data, card=card) for data, card in zip(varied, cards, strict=True)
    ]
    (few, _), (many, _) = results = [run() for run in runs]
    assert many.report["graphs"] <= few.report["graphs"]
    for simulation, output in results:
        assert static_faults(simulation) == output.run["fallbacks"] == []
        assert simulation.compiled_calls == {WHOLE if mode == "compile" else 0}
        assert output.run["kernels"].items() >= (FUSED | {"linear": "fp8_gemm_v2"}).items()
        assert output.results["train_padding_fraction"] <= 0.2
        assert output.logged("loss")[-1] < output.logged("loss")[0]


@pytest.mark.thorough
def test_it_is_static_with_blocks_recompute_and_the_fast_softmax(lora_on_hpu):
    flags = [*FP8, "--dataset_concatenation", "--max_seq_length=100", "--gradient_checkpointing"]
    flags += ["--flash_attention_fast_softmax", "--attn_softmax_bf16", "--flash_attention_causal_mask", "True"]
    for run in [lora_on_hpu(mode, *flags, *MODES[mode]) for mode in ("lazy", "compile")]:
        simulation, output = run()
        assert static_faults(simulation) == output.run["fallbacks"] == []
        assert output.run["kernels"]["attention"] == "FusedSDPA (fast softmax)"
        assert output.results["train_padding_fraction"] <= 0.2


def test_losses_are_the_cpus_and_fp8_products_stay_near_widened_ones(lora_on_hpu, lora):
    flags = ["--do_train", "--do_eval", "--max_steps=20", "--logging_steps=1", "--adam_epsilon=1e-12"]
    flags += ["--lora_dropout=0", "--learning_rate=1e-3", "--per_device_train_batch_size=5"]
    flags += ["--lora_target_modules", "q_proj", "k_proj", "down_proj", "lm_head"]
    wide, narrow = lora_on_hpu("wide", *flags, *MODES["graphs"]), lora_on_hpu("fp8", *flags, *MODES["eager"], "--fp8")
    on_cpu, widened = lora(*flags), lora(*flags, "--fp8", out="widened")
    output = wide()[1]
    assert (output.run["kernels"]["training"], output.run["fallbacks"]) == ("HPU graphs", [])
    assert output.logged("loss") == pytest.approx(on_cpu.logged("loss"), abs=1e-4)
    assert output.results["eval_accuracy"] == on_cpu.results["eval_accuracy"]
    assert narrow()[1].logged("loss") == pytest.approx(widened.logged("loss"), rel=0.01)


def test_wrong_kernels_fall_back_unless_they_were_asked_for(lora_on_hpu):
    wrong = """
def after_start():
    from habana_frameworks.torch.hpex import kernels, normalization
    for kernel in (kernels.FusedSDPA, kernels.RotaryPosEmbeddingHelperV2, normalization.FusedRMSNorm):
        kernel.backward = staticmethod(lambda ctx, upstream, right=kernel.backward: right(ctx, upstream * 1.2))
"""
    flags = ["--do_train", "--max_steps=2", "--use_lazy_mode", "--bf16"]
    quiet, asked = (lora_on_hpu(str(each), *flags, f"--use_flash_attention={each}", patch=wrong) for each in (0, 1))
    assert [each["wanted"] for each in quiet()[1].run["fallbacks"]] == list(FUSED.values())
    assert "--use_flash_attention asks for FusedSDPA, but" in asked(code=2)[0].stderr


def test_fp8_is_refused_on_a_first_gaudi_and_with_a_wrong_product(lora_on_hpu):
    old = "def after_start():\n    import torch\n    torch.hpu.get_device_name = lambda: 'GAUDI'"
    unscaled = "def after_start():\n    from gaudi_sim.kernels import fp8\n    fp8._scaled = lambda values, *_: values"
    runs = [lora_on_hpu(str(len(patch)), "--do_train", "--fp8", patch=patch) for patch in (old, unscaled)]
    assert "--fp8 needs a Gaudi 2 or newer, and this card is a GAUDI." in runs[0](code=2)[0].stderr
    assert "--fp8 asks for fp8_gemm_v2, but" in runs[1](code=2)[0].stderr


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [["--use_hpu_graphs_for_inference"], [], ["--use_regional_compilation"]])
def test_batched_answers_beside_the_base_models_are_static_and_the_cpus(lora, tmp_path, capsys, flags):
    adapter = lora("--do_train", "--max_steps=4", "--learning_rate=0.1", "--lora_target_modules=all-linear").path
    (tmp_path / "prompts.txt").write_text("".join(f"Say{' cat' * count}\n" for count in (1, 150, 7, 30, 2, 90, 11)))
    words = ["generate", "--model_name_or_path", adapter, "--json", "--max_new_tokens=20", "--compare_base"]
    words += ["--prompt_file", tmp_path / "prompts.txt"]
    running = Running(tmp_path / "run", ["gaudi-llm", *words, "--batch_size=3", *flags])
    capsys.readouterr()
    main([*map(str, words), "--device=cpu", "--batch_size=1"])
    expected, simulation = capsys.readouterr().out, running.result()
    assert all(line["text"] != line["base_text"] for line in map(json.loads, expected.splitlines()))
    assert simulation.stdout == expected
    assert "in place of" not in simulation.stderr
    assert (simulation.report["cpu_fallbacks"], simulation.report["doubts"]) == (0, [])
    sites = [site for site in simulation.report["graph_sites"] if "selfcheck.py" not in site["where"]]
    assert max(site["count"] for site in sites) <= 2 * 8  # for each model, as many as without batches


@pytest.mark.thorough
def test_answers_are_the_cpus_and_their_length_makes_no_graph(lora, tmp_path, capsys):
    adapter = lora("--do_train", "--max_steps=2").path
    words = ["generate", "--model_name_or_path", adapter, "--json", "--max_new_tokens=40", "red", " cat" * 150, "dog"]
    modes = {"graphs": ["--use_hpu_graphs_for_inference"], "compile": []}
    runs = {mode: Running(tmp_path / mode, ["gaudi-llm", *words, *flags]) for mode, flags in modes.items()}
    capsys.readouterr()
    main([*map(str, words), "--device=cpu"])
    expected = capsys.readouterr().out
    assert not any(json.loads(line)["finished"] for line in expected.splitlines())
    for mode, running in runs.items():
        simulation = running.result()
        assert simulation.stdout == expected
        assert "in place of" not in simulation.stderr
        sites = [site for site in simulation.report["graph_sites"] if "selfcheck.py" not in site["where"]]
        assert max(site["count"] for site in sites) <= 8, mode  # of 120 tokens

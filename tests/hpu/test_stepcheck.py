"""The check of the whole step, with the bridge's traps planted back, and what a run says of the card's counts."""

import re
import sys

import pytest

from tests.simulation import MODES, Running, simulated
from tests.support import assert_identical, thorough

pytestmark = simulated

DOCTOR = """
import sys
from gaudi_core.recipes import doctor
from gaudi_core.__main__ import main

def start_runtime(args, start=doctor.start_runtime):
    runtime = start(args)
    import torch
    from gaudi_core.training import stepcheck
    find = stepcheck._find_fault
    stepcheck._find_fault = lambda trial, *a, **k: find(trial, *a, **k) if sys.argv[1] in trial.name else None
{plant}
    return runtime

doctor.start_runtime = start_runtime
sys.exit(main(["doctor", *sys.argv[2:]]))
"""
RECOMPUTE_OUTSIDE = """
    from gaudi_core.training import placement
    def compile_inside(block, **options):
        if hasattr(block, "_plain_forward"):  # a decoder's, which recomputes itself
            block._plain_forward = torch.compile(block._plain_forward, **options)
        else:
            block.compile(**options)
    placement.compile_block = compile_inside
"""
ATTENTION_RECOMPUTED = """
    from gaudi_core.kernels import recompute
    recompute._AROUND_FUSED_ATTENTION = recompute._CHECKPOINT
"""
ROUNDED_ANGLES = """
    type(runtime).spare_fp32_from_autocast = lambda self: None
"""
VIEWED_AS_FP8 = """
    from gaudi_llm.models import loading
    loading.choose_storage = lambda *arguments, choose=loading.choose_storage: choose(*arguments[:3], True)
"""
INDEX_SELECT = """
    from types import SimpleNamespace
    from gaudi_core.kernels import rows
    rows.functional = SimpleNamespace(embedding=lambda index, table: table.index_select(0, index))
"""
INDEX_ADD = """
    from gaudi_audio.models import encoder
    encoder.sum_rows = lambda rows, index, count: rows.new_zeros(count, rows.shape[1]).index_add(0, index, rows)
"""
SLICED_GATES = """
    from gaudi_audio.models.wav2vec2 import Block, StaticWav2Vec2
    run = StaticWav2Vec2._run
    def slicing(self, module, *arguments):
        if isinstance(module, Block) and arguments[-1] is not None:
            module.index, place = module.index * 0, list(self.blocks).index(module)
            arguments = *arguments[:-1], arguments[-1][place : place + 1]
        return run(self, module, *arguments)
    StaticWav2Vec2._run = slicing
"""
LAZY = ["--use_lazy_mode", "--bf16"]
MASKS, GRADIENT = "did not see the forward pass's masks", "the gradient.* the CPU's"
SLOW = pytest.mark.thorough


@pytest.mark.parametrize(
    ("plant", "recipe", "flags", "cause"),
    [
        pytest.param(RECOMPUTE_OUTSIDE, "lora (Llama)", [], MASKS, id="recompute-lora", marks=SLOW),
        pytest.param(RECOMPUTE_OUTSIDE, "asr", [], MASKS, id="recompute-asr", marks=SLOW),
        pytest.param(RECOMPUTE_OUTSIDE, "classify (Swin)", [], MASKS, id="recompute-swin", marks=SLOW),
        pytest.param(ATTENTION_RECOMPUTED, "lora (Llama)", [], MASKS, id="attention", marks=SLOW),
        pytest.param(ROUNDED_ANGLES, "lora (Falcon)", LAZY, GRADIENT, id="rope-lora"),
        pytest.param(ROUNDED_ANGLES, "a model's own", LAZY, GRADIENT, id="rope-trainer", marks=SLOW),
        pytest.param(VIEWED_AS_FP8, "lora (Llama, fp8)", LAZY, "the CPU's", id="fp8"),
        pytest.param(INDEX_SELECT, "lora (Llama)", LAZY, GRADIENT, id="index_select-lora"),
        pytest.param(INDEX_SELECT, "asr", LAZY, "the gradient", id="index_select-asr", marks=SLOW),
        pytest.param(INDEX_ADD, "classify (Wav2Vec2", LAZY, "the CPU's", id="index_add", marks=SLOW),
        pytest.param(SLICED_GATES, "classify (Wav2Vec2", [], "compiled apart", id="gates", marks=SLOW),
    ],
)
def test_doctor_names_the_recipe_with_a_planted_trap(tmp_path, plant, recipe, flags, cause):
    report = Running(tmp_path, [sys.executable, "-c", DOCTOR.format(plant=plant), recipe, *flags]).result(code=1).stdout
    assert re.search(rf"FAILED  gaudi-\w+: the step of {re.escape(recipe)}", report)
    assert re.search(rf"the step of {re.escape(recipe)}.*{cause}", report.partition("Problems")[2])


UNTRACEABLE = """
    from gaudi_llm.models import swaps
    normalize = swaps._normalize
    swaps._normalize = lambda *arguments: (torch._dynamo.graph_break(), normalize(*arguments))[1]
"""


@SLOW
def test_a_block_that_cannot_be_traced_still_recomputes_with_its_masks(tmp_path):
    report = Running(tmp_path, [sys.executable, "-c", DOCTOR.format(plant=UNTRACEABLE), "lora (Llama)"]).result().stdout
    assert report.endswith("Problems\n  none\n")


def test_a_recomputed_block_keeps_the_masks_of_its_fused_attention(tmp_path):
    report = Running(tmp_path, [sys.executable, "-c", DOCTOR.format(plant=""), "classify (ViT)"]).result().stdout
    assert report.endswith("Problems\n  none\n")


@SLOW
@pytest.mark.parametrize("flags", [[], ["--use_hpu_graphs_for_training"]], ids=["compile", "graphs"])
def test_doctor_finds_nothing_on_a_healthy_card(tmp_path, flags):
    assert Running(tmp_path, ["gaudi-core", "doctor", *flags]).result().stdout.endswith("Problems\n  none\n")


@pytest.mark.parametrize("mode", ["eager", thorough("compile")])
def test_a_run_checks_its_step_once_for_its_settings_and_is_not_changed_by_it(lora_on_hpu, tmp_path, mode):
    def run(name, *flags, code=0, plant=""):
        variables = {"GAUDI_SKIP_STEP_CHECK": "0", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        patch = plant and f"def after_start():{plant}"
        simulation, output = lora_on_hpu(name, "--do_train", "--max_steps=2", *flags, patch=patch, **variables)(code)
        return "Checking the step" in simulation.stderr, simulation, output

    (checked, simulation, first), (checked_again, _, second) = run("first", *MODES[mode]), run("second", *MODES[mode])
    assert (checked, checked_again, len(simulation.report["steps"])) == (True, False, 2)
    assert_identical(first, second)
    assert [first.run[key] for key in ("kernels", "fallbacks")] == [second.run["kernels"], []]

    _, simulation, output = run("faulty", "--use_lazy_mode", code=2, plant=INDEX_SELECT)
    assert re.search(r"The step of lora \(Llama\) fails its check: in update 1.*--skip_step_check", simulation.stderr)
    assert not output.path.exists()
    assert len(list(tmp_path.glob("cache/*/step-checks/*"))) == 1
    assert not run("skipped", "--use_lazy_mode", "--skip_step_check", plant=INDEX_SELECT)[0]


HEALTHY = """
from gaudi_core import GaudiTrainingArguments
from gaudi_core.runtime import start_runtime

args = GaudiTrainingArguments(bf16=True, use_hpu_graphs_for_training=True, gradient_accumulation_steps=3)
runtime = start_runtime(args)
import torch, transformers
from gaudi_audio.commands.trial import trial as audio
from gaudi_core.api.trial import STOCK_TRIAL
from gaudi_core.training.stepcheck import check_steps
from gaudi_llm.commands.trial import FLAGS, trial as lora

torch.set_default_dtype(torch.bfloat16)
trials = [STOCK_TRIAL, audio("asr", transformers.Wav2Vec2Config()), lora(**{key: "4bit" not in key for key in FLAGS})]
print(list(check_steps(runtime, *trials).values()), torch.get_default_dtype())
with runtime.autocast():
    print(torch.ones(1, dtype=torch.float32, device="hpu").mul(2).dtype)
"""


@pytest.mark.thorough
def test_a_healthy_step_passes_with_accumulation_and_a_recipes_flags_and_leaves_no_trace(tmp_path):
    printed = Running(tmp_path, [sys.executable, "-c", HEALTHY]).result().stdout
    assert printed == "[None, None, None] torch.bfloat16\ntorch.bfloat16\n"


@SLOW
def test_each_rank_checks_its_own_step_without_deepspeed(lora_on_hpu, tmp_path):
    flags = ["--do_train", "--max_steps=1", "--use_lazy_mode", "--bf16", "--fp8", "--dataset_concatenation"]
    flags += ["--max_seq_length=64", "--gradient_accumulation_steps=2", "--world_size=2", "--deepspeed=zero3"]
    variables = {"GAUDI_SKIP_STEP_CHECK": "0", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    simulation, output = lora_on_hpu("run", *flags, **variables)()
    assert "Checking the step" in simulation.stderr
    assert (output.run["world_size"], output.run["fallbacks"], simulation.report["doubts"]) == (2, [], [])


RESTLESS = """
def after_start():
    import itertools, torch
    from gaudi_core.runtime.hpu import HpuRuntime
    sizes = itertools.count(1)
    HpuRuntime.before_backward = lambda self: torch.ones(next(sizes), device="hpu").unique_consecutive()
"""


def test_a_run_records_the_cards_counts_and_says_when_they_keep_growing(lora_on_hpu):
    flags = ["--do_train", "--max_steps=12", "--use_lazy_mode", "--max_shapes=2", "--eval_strategy=epoch"]
    runs = lora_on_hpu("calm", *flags), lora_on_hpu("restless", *flags, patch=RESTLESS)
    (calm, calm_output), (restless, output) = (run() for run in runs)
    assert "The card still" not in calm.stderr
    assert calm_output.run["bridge"] == {
        "compilations": calm.report["graphs"],
        "compilations_after_warmup": 0,
        "cpu_fallbacks": 0,
        "cpu_fallback_ops": {},
        "cpu_fallbacks_after_warmup": 0,
    }
    assert restless.stderr.count("The card still") == 2
    assert "The card still compiles in step 7" in restless.stderr
    assert "leaves ops to the CPU in step 2, and waits for each: unique_consecutive" in restless.stderr
    counts = output.run["bridge"]
    assert (counts["cpu_fallback_ops"], counts["cpu_fallbacks_after_warmup"]) == ({"unique_consecutive": 12}, 11)
    assert 6 <= counts["compilations_after_warmup"] < counts["compilations"] == restless.report["graphs"]


@pytest.mark.thorough
def test_a_block_that_does_not_compile_whole_is_announced(lora_on_hpu):
    broken = """
def after_start():
    import torch
    from gaudi_llm.models.attending import Rule
    attend = Rule.mix
    Rule.mix = lambda *arguments: (torch._dynamo.graph_break(), attend(*arguments))[1]
"""
    output = lora_on_hpu("run", "--do_train", "--max_steps=1", "--gradient_checkpointing", patch=broken)()[1]
    assert [each["wanted"] for each in output.run["fallbacks"]] == ["one graph for each block"]


@SLOW
def test_each_family_of_decoders_passes_in_bf16_without_a_trap(tmp_path):
    report = Running(tmp_path, [sys.executable, "-c", DOCTOR.format(plant=""), "a (", *LAZY]).result().stdout
    assert "ok      gaudi-llm: the step of lora (Falcon)" in report

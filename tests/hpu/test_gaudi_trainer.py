"""BERT and GPT-2 through `GaudiTrainer` on the simulated Gaudi."""

import json
import sys

import pytest
import transformers

from tests import changed_scripts, text_models
from tests.simulation import WHOLE, Running, run_script, simulated, static_faults
from tests.support import Output

pytestmark = simulated

GRAPHS = {"use_hpu_graphs_for_training": True, "use_hpu_graphs_for_inference": True}


def start(folder, lazy, cold=False, **options):
    command = [sys.executable, "-m", "tests.text_models", json.dumps({"use_habana": True, **options})]
    running = Running(folder, command, cold=cold, **({"PT_HPU_LAZY_MODE": "1"} if lazy else {}))

    def finish():
        simulation = running.result()
        return json.loads(simulation.stdout.splitlines()[-1]), simulation, Output(folder / "out")

    return finish


@pytest.mark.parametrize("kind", ["bert", pytest.param("gpt2", marks=pytest.mark.thorough)])
def test_graphs_and_compile_are_static_and_give_the_cpus_losses(kind, tmp_path):
    shared = {"kind": kind, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    runs = start(tmp_path / "graphs", True, **shared, **GRAPHS), start(tmp_path / "compile", False, **shared)
    on_cpu = text_models.train(**shared, device="cpu", output_dir=tmp_path / "cpu")
    for result, simulation, output in (finish() for finish in runs):
        assert static_faults(simulation) == output.run["fallbacks"] == []
        assert result["losses"] == pytest.approx(on_cpu["losses"], abs=1e-4)
        assert result["eval_loss"] == pytest.approx(on_cpu["eval_loss"], abs=1e-4)
    assert simulation.compiled_calls == {WHOLE + 3}  # two batches
    if kind == "gpt2":
        assert "lm_head.weight" not in output.weights
        assert transformers.AutoModelForCausalLM.from_pretrained(output.path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("kind", "lazy"), [("bert", False), ("gpt2", True)])
@pytest.mark.thorough
def test_they_learn_under_default_and_custom_op_lists(kind, lazy, tmp_path):
    shared = {"kind": kind, "watch": True, "dropout": 0.1, "max_steps": 100, "use_lazy_mode": lazy}
    config = {"use_fused_adam": True, "use_fused_clip_norm": True, "use_torch_autocast": True}
    lists = {
        "autocast_bf16_ops": ["linear", "addmm", "matmul", "scaled_dot_product_attention"],
        "autocast_fp32_ops": ["layer_norm", "cross_entropy_loss"],
    }
    runs = {
        "torch.bfloat16": start(tmp_path / "default", False, **shared, config=config),
        "torch.float32": start(tmp_path / "custom", False, **shared, config=config | lists),
    }
    for norm_dtype, finish in runs.items():
        result, simulation, _ = finish()
        assert simulation.report["mode"] == ("lazy" if lazy else "eager")
        assert result["dtypes"] == {"Linear": "torch.bfloat16", "LayerNorm": norm_dtype}
        assert result["eval_accuracy"] > 0.9 if kind == "bert" else result["eval_loss"] < 0.5


@pytest.mark.thorough
def test_a_script_that_imported_torch_first_keeps_the_live_mode_and_says_so(tmp_path):
    result, simulation, output = start(tmp_path, False, cold=True, kind="bert", max_steps=2, max_shapes=1, **GRAPHS)()
    assert "gaudi_core.configure(lazy=True)" in simulation.stderr
    assert output.run["fallbacks"][0]["wanted"] == "lazy mode"
    assert result["eval_samples"] == 26


MOVED = """
import habana_frameworks.torch.core
import peft, transformers
from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from tests.text_models import job

keywords = job("gpt2")
keywords.pop("model").save_pretrained("model")
for adapts in (False, True):
    model = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="gaudi_fused_sdpa").to("hpu")
    head, table = model.lm_head, model.transformer.wte
    assert head.weight is not table.weight
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])) if adapts else model
    args = GaudiTrainingArguments("out", use_habana=True, bf16=True, max_steps=1, use_lazy_mode=False)
    trainer = GaudiTrainer(model, args=args, **keywords)
    assert head.weight is table.weight
trainer.train()
trainer.save_model()
"""


def test_a_model_that_the_script_moved_is_tied_again_and_gets_the_attention_that_it_names(tmp_path):
    run_script(tmp_path, MOVED, lazy=False)
    run = Output(tmp_path / "out").run
    assert "FusedSDPA" in run["kernels"]["attention"]
    assert run["fallbacks"] == []


def start_changed(folder, lazy, **cases):
    cases = {name: {"use_habana": True} | options for name, options in cases.items()}
    command = [sys.executable, "-m", "tests.changed_scripts", json.dumps(cases)]
    return Running(folder, command, PT_HPU_LAZY_MODE=str(int(lazy)))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_scripts_own_loss_adapter_and_optimizer_stay_static(tmp_path, lazy):
    shared = {"changes": ["adapter", "optimizer"], "weighted": True, "max_steps": 40, "logging_steps": 20}
    running = start_changed(tmp_path, lazy, out=shared | {"max_shapes": 2} | (GRAPHS if lazy else {}))
    on_cpu = changed_scripts.train(tmp_path / "cpu", device="cpu", **shared)
    simulation, run = running.result(), Output(tmp_path / "out").run
    result = json.loads(simulation.stdout.splitlines()[-1])["out"]
    assert static_faults(simulation) == []
    assert [*result["losses"], result["eval_loss"]] == pytest.approx([*on_cpu["losses"], on_cpu["eval_loss"]], abs=1e-4)
    assert ["script's own code" in each["reason"] for each in run["fallbacks"]] == [True] * 2 * lazy
    assert lazy or simulation.compiled_calls == {WHOLE}


def test_a_model_that_cannot_be_one_graph_is_compiled_by_block_and_says_so(tmp_path):
    running = start_changed(tmp_path, False, out={"changes": ["reading"], "max_shapes": 1, "adam_epsilon": 1e-12})
    on_cpu = changed_scripts.train(tmp_path / "cpu", ["reading"], device="cpu", adam_epsilon=1e-12)
    result = json.loads(running.result().stdout.splitlines()[-1])["out"]
    assert result["losses"] == pytest.approx(on_cpu["losses"], abs=1e-4)
    run = Output(tmp_path / "out").run
    assert (run["kernels"]["graphs"], run["fallbacks"][0]["wanted"]) == (
        "one for each block",
        "one graph for the whole model",
    )


IGNORING = """
import transformers
from gaudi_core import GaudiTrainer, GaudiTrainingArguments
from tests.text_models import job

keywords = job("bert") | {"compute_metrics": None}
keywords["model"] = transformers.BertForQuestionAnswering(keywords["model"].config)
args = GaudiTrainingArguments("out", use_habana=True, use_lazy_mode=True, use_hpu_graphs_for_inference=True)
trainer, rows = GaudiTrainer(args=args, **keywords), keywords["eval_dataset"].remove_columns("label").take(8)
found = [trainer.predict(rows, ignore_keys=keys).predictions for keys in (None, ["end_logits"], None)]
assert trainer._runtime.record.kernels["inference"] == "HPU graphs"
assert [type(each).__name__ for each in found] == ["tuple", "ndarray", "tuple"]
"""


def test_a_replay_gives_predictions_in_its_own_form(tmp_path):
    run_script(tmp_path, IGNORING, lazy=True)


@pytest.mark.thorough
def test_an_update_of_bert_takes_few_launches(tmp_path):
    _, simulation, _ = start(tmp_path, False, kind="bert", dropout=0.1, bf16=True, max_steps=8, max_shapes=1)()
    assert max(step["launches"] for step in simulation.report["work"][2:]) <= 11

"""`--auto_find_batch_size`, with models that run out of memory above some size."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from gaudi_core import GaudiTrainer, GaudiTrainingArguments, UserError
from gaudi_core.common.errors import is_out_of_memory
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.base import Memory
from gaudi_core.runtime.start import start_runtime
from gaudi_core.training.memory import check_fit
from tests.decoders import make_decoder
from tests.llamas import write_llama
from tests.support import CLOSE, assert_identical, assert_same_run
from tests.text_models import job

AUTO = "--auto_find_batch_size"


@pytest.fixture
def limit():
    """Sets how many values a linear layer may take in training."""
    most = SimpleNamespace(values=float("inf"), seen=0, kind=torch.nn.Linear)

    def allocate(module, inputs):
        if isinstance(module, most.kind) and module.training:
            most.seen = max(most.seen, inputs[0].numel())
            if inputs[0].numel() > most.values:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with torch.nn.modules.module.register_module_forward_pre_hook(allocate):
        yield most


def train_bert(folder, dropout=0.0, **arguments):
    defaults = {"device": "cpu", "report_to": "none", "learning_rate": 1e-3, "num_train_epochs": 1}
    trainer = GaudiTrainer(args=GaudiTrainingArguments(folder, **defaults | arguments), **job("bert", dropout))
    trainer.train()
    return trainer


@pytest.mark.parametrize("drops", [False, True])
def test_updates_keep_their_rows(tmp_path, limit, capsys, drops):
    """96 rows leave 16 over in batches of 20, and 1 in batches of 5."""
    flags = {"per_device_train_batch_size": 20, "dataloader_drop_last": drops}
    whole = train_bert(tmp_path, **flags)
    limit.values = limit.seen * 0.3
    split = train_bert(tmp_path, auto_find_batch_size=True, **flags)
    assert "--per_device_train_batch_size 5 and --gradient_accumulation_steps 4" in capsys.readouterr().err
    assert split.state.global_step == whole.state.global_step == 5 - drops
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), **CLOSE[torch.float32])


def test_the_runs_largest_batch_decides(tmp_path, limit):
    train_bert(tmp_path, per_device_train_batch_size=2, max_steps=6)
    limit.values = limit.seen - 1
    trainer = train_bert(tmp_path, per_device_train_batch_size=2, max_steps=6, auto_find_batch_size=True)
    assert trainer.args.per_device_train_batch_size == 1


def test_without_the_flag_a_script_gets_the_error_and_is_told_of_the_flag(tmp_path, limit, capsys):
    limit.values = 0
    with pytest.raises(torch.OutOfMemoryError):
        train_bert(tmp_path)
    assert AUTO in capsys.readouterr().err


def test_trials_leave_no_trace_and_a_resume_takes_the_choice(classify_images, limit, tmp_path, capsys):
    """With dropout, a batch norm and augmentation."""
    config = transformers.MobileNetV1Config(image_size=32, depth_multiplier=0.25, classifier_dropout_prob=0.5)
    transformers.MobileNetV1ForImageClassification(config).save_pretrained(tmp_path / "net")
    (tmp_path / "net" / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    flags = ["--model_name_or_path", tmp_path / "net", "--do_train", "--max_steps=2", "--save_steps=1"]
    flags += ["--ignore_mismatched_sizes"]
    typed = classify_images(*flags, "--per_device_train_batch_size=4", "--gradient_accumulation_steps=2", out="typed")
    limit.values = limit.seen
    found = classify_images(*flags, AUTO, out="found")
    assert "batch norms and mixup see fewer" in capsys.readouterr().err
    assert_identical(found, typed)
    limit.values = float("inf")
    assert_identical(classify_images(*flags, AUTO, "--resume_from_checkpoint", found.path / "checkpoint-1"), typed)


def test_planned_image_batches_shrink_too(classify_images, limit, capsys):
    flags = ["--do_train", "--max_steps=2", "--max_shapes=1"]
    whole = classify_images(*flags, out="whole")
    limit.values = limit.seen / 4
    classify_images(*flags, out="failed", code=2)
    assert f"ran out of memory (CUDA out of memory. Tried to allocate 2.00 GiB). Add {AUTO}" in capsys.readouterr().err
    found = classify_images(*flags, AUTO)
    assert found.run["arguments"]["per_device_train_batch_size"] == 2
    assert_same_run(found, whole)


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["dpo", "sft", "lora", "asr", "whisper"])
def test_each_recipe_trains_as_with_the_typed_flags(request, recipe, limit, tmp_path):
    run, flags = request.getfixturevalue(recipe), ["--do_train", "--max_steps=2", "--per_device_eval_batch_size=8"]
    if recipe == "sft":  # whose routers' logits are collected as the blocks run
        model = write_llama(tmp_path / "mixture", make_decoder("mixtral"))
        flags += ["--model_name_or_path", model, "--router_aux_loss_coef=0.1", "--use_peft=False"]
        limit.kind = transformers.models.mixtral.modeling_mixtral.MixtralRMSNorm
    flags += ["--peft_type=adalora", "--adalora_tinit=0", "--adalora_tfinal=0"] * (recipe == "lora")
    typed = run(*flags, "--per_device_train_batch_size=4", "--gradient_accumulation_steps=2", out="typed")
    limit.values = limit.seen
    assert_identical(run(*flags, AUTO, "--per_device_train_batch_size=8", "--gradient_accumulation_steps=1"), typed)


def test_the_estimate_lowers_the_batch_size_in_place_of_refusing(monkeypatch):
    args = TrainingArguments(do_train=True, device="cpu", per_device_train_batch_size=6, gradient_accumulation_steps=2)
    runtime = start_runtime(args)
    monkeypatch.setattr(runtime, "memory", lambda: Memory(0, 0, 5))
    with pytest.raises(UserError, match=AUTO):
        check_fit(lambda setup: setup.batch_size, args, runtime)
    args.auto_find_batch_size = True
    check_fit(lambda setup: setup.batch_size, args, runtime)
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == (4, 3)
    with pytest.raises(UserError, match="No flag makes it fit"):
        check_fit(lambda setup: 5 + setup.batch_size, args, runtime)


def test_deepspeed_is_refused():
    with pytest.raises(UserError, match=f"{AUTO} cannot change"):
        TrainingArguments(auto_find_batch_size=True, deepspeed="zero2")


def test_a_gaudis_errors_are_known():
    fatal = "[Rank:0] FATAL ERROR :: MODULE:"
    assert is_out_of_memory(RuntimeError(f"{fatal}PT_DEVMEM Allocation failed for size::268435456 (256)MB"))
    assert is_out_of_memory(RuntimeError(f"{fatal}PT_SYNHELPER workspace Allocation of size ::14493510400 failed!"))
    assert not is_out_of_memory(RuntimeError(f"{fatal}PT_BRIDGE Graph compile failed"))

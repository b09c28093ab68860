"""A run takes no other model for its own, and writes over nothing that is not its own."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from gaudi_core import UserError
from tests.accidents import small_bert, small_trainer
from tests.llamas import make_llama, make_tokenizer, write_llama
from tests.support import Output, snapshot, thorough

TRAIN = ["--do_train", "--max_steps=2"]


@pytest.mark.parametrize("case", ["lora", thorough("sft"), thorough("of an earlier release"), thorough("a checkpoint")])
def test_a_model_goes_by_its_weights_and_not_by_its_name(lora, sft, tmp_path, capsys, case):
    first, other = write_llama(tmp_path / "a" / "model"), tmp_path / "b" / "model"
    write_llama(other, make_llama(initializer_range=0.1))
    shutil.copy(first / "config.json", other)
    for folder in (first, other) if case == "a checkpoint" else ():
        (folder / "checkpoint.json").write_text("{}")
    train, flags = (sft, [*TRAIN, "--use_peft=False"]) if case == "sft" else (lora, TRAIN)
    manifest = train(*flags, "--model_name_or_path", first).path / "checkpoint-2" / "checkpoint.json"
    if case == "of an earlier release":
        manifest.write_text(json.dumps({k: v for k, v in json.loads(manifest.read_text()).items() if k != "origin"}))
    train(*flags, "--max_steps=3", "--model_name_or_path", other, code=2)
    assert f"{other} has other weights" in capsys.readouterr().err

    moved = write_llama(tmp_path / "moved")
    (moved / "model.safetensors").unlink()
    make_llama().save_pretrained(moved, max_shard_size="20KB")
    assert train(*flags, "--max_steps=3", "--model_name_or_path", moved).checkpoints == [2, 3]
    own = manifest.parent.with_name("checkpoint-3")
    assert train(*flags, "--max_steps=4", "--model_name_or_path", own).checkpoints == [2, 3, 4]
    assert train(*flags, "--max_steps=5", "--model_name_or_path", first).checkpoints == [2, 3, 4, 5]


def test_a_large_tensor_is_identified_by_a_sample_from_end_to_end():
    from gaudi_core.storage.identity import identify

    values = torch.randn(1000, 1001)
    assert identify([values]) == identify([values.bfloat16()])
    for row in (0, -1):
        assert identify([values.index_fill(0, torch.tensor(row), 0)]) != identify([values])


def test_the_folder_that_a_starting_model_links_to_is_refused(sft, tiny_llama, tmp_path, capsys):
    real = shutil.copytree(tiny_llama, tmp_path / "out")
    links = shutil.copytree(real, tmp_path / "links", copy_function=os.symlink)
    sft("--do_train", "--overwrite_output_dir", "--model_name_or_path", links, code=2)
    assert "is the starting model" in capsys.readouterr().err


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"], task_type="SEQ_CLS"))


def test_a_scripts_adapter_resumes_only_onto_its_base_model(tmp_path):
    small_trainer(tmp_path, adapted(small_bert()), max_steps=2, save_strategy="steps").train()
    with pytest.raises(UserError, match="the base model has changed"):
        small_trainer(tmp_path, adapted(small_bert(seed=1))).train(resume_from_checkpoint=True)
    (model := small_bert()).classifier.reset_parameters()  # as each load of a model without a head does
    assert small_trainer(tmp_path, adapted(model)).train(resume_from_checkpoint=True).global_step == 6


SCORES = {"first": [0, 9, 1, 2, 3, 4], "second": [0, 1, 2, 8, 7, 3]}


def scored_trainer(folder, metric, **arguments):
    """It saves and scores each step."""
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = small_trainer(folder, load_best_model_at_end=True, metric_for_best_model=metric, **each_step | arguments)
    trainer.compute_metrics = lambda _: {name: each[trainer.state.global_step - 1] for name, each in SCORES.items()}
    return trainer


def assert_ends_with(trainer, folder, step):
    assert trainer.state.best_global_step == step
    weights = Output(folder / f"checkpoint-{step}").weights
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metric", "greater", "is_recorded", "best"),
    [("second", None, True, 4), ("first", False, True, 1), ("second", None, False, 4), ("first", None, False, 2)],
)
def test_the_best_model_follows_a_changed_metric(tmp_path, metric, greater, is_recorded, best):
    scored_trainer(tmp_path, "first", max_steps=4).train()
    if not is_recorded:
        path = tmp_path / "checkpoint-4" / "checkpoint.json"
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "best_by"}))
    (trainer := scored_trainer(tmp_path, metric, greater_is_better=greater)).train(resume_from_checkpoint=True)
    assert_ends_with(trainer, tmp_path, best)


def test_a_finished_run_gives_the_best_by_another_metric(classify_images):
    flags = ["--do_train", "--max_steps=3", "--save_steps=1", "--eval_strategy=steps", "--eval_steps=1"]
    flags += ["--load_best_model_at_end"]
    lowest = classify_images(*flags).json("trainer_state.json")["best_global_step"]
    output = classify_images(*flags, "--greater_is_better")
    highest = output.json("trainer_state.json")["best_global_step"]
    assert highest != lowest
    torch.testing.assert_close(output.weights, Output(output.path / f"checkpoint-{highest}").weights, rtol=0, atol=0)


def flip_a_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])


@pytest.mark.parametrize(("name", "best"), [("model.safetensors", 5), ("optimizer.safetensors", 4)])
def test_a_damaged_best_model_gives_way_to_the_next_best(tmp_path, capsys, name, best):
    class Damaging(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 6:
                flip_a_bit(tmp_path / "checkpoint-4" / name)

    (trainer := scored_trainer(tmp_path, "second")).add_callback(Damaging())
    trainer.train()
    assert_ends_with(trainer, tmp_path, best)
    assert ("of step 4, is gone or damaged" in capsys.readouterr().err) == (best != 4)


def test_a_script_cannot_name_a_damaged_checkpoint(tmp_path):
    small_trainer(tmp_path, max_steps=2, save_strategy="steps").train()
    flip_a_bit(tmp_path / "checkpoint-2" / "model.safetensors")
    with pytest.raises(UserError, match=r"damaged: model\.safetensors"):
        small_trainer(tmp_path).train(tmp_path / "checkpoint-2")


def test_the_starting_model_is_never_replaced(classify_images, tiny_vit, tmp_path, capsys):
    before = snapshot(shutil.copytree(tiny_vit, tmp_path / "out"))
    (tmp_path / "link").symlink_to(tmp_path / "out")
    for flags in ([], ["--overwrite_output_dir"]):
        classify_images(*TRAIN, *flags, "--model_name_or_path", tmp_path / "link", code=2)
        assert "is the starting model" in capsys.readouterr().err
    assert snapshot(tmp_path / "out") == before


def test_a_users_files_stay_and_an_earlier_models_go(classify_images, tmp_path, capsys):
    output = tmp_path / "out"
    make_tokenizer().save_pretrained(output)
    for name in ("README.md", "notes.txt", "processor_config.json", "generation_config.json"):
        (output / name).write_text("mine")
    before = {path.name for path in output.iterdir()}
    classify_images(*TRAIN, "--overwrite_output_dir")
    fresh = {path.name for path in classify_images(*TRAIN, out="fresh").path.iterdir()}
    (aside,) = output.glob("superseded-*")
    assert {path.name for path in output.iterdir()} == fresh | {"notes.txt", "model_card.md", aside.name}
    assert {path.name for path in aside.iterdir()} == before - {"README.md", "notes.txt"}
    assert (output / "README.md").read_text() == "mine"
    assert "The model card is model_card.md" in capsys.readouterr().err


def test_a_card_is_replaced_until_it_is_edited(tmp_path):
    trainer, card = small_trainer(tmp_path), tmp_path / "README.md"
    for name in ("One", "Two"):
        trainer.create_model_card(model_name=name)
    card.write_text(edited := card.read_text().replace("# Two", "# Mine"))
    trainer.create_model_card(model_name="Three")
    assert "# Mine" in edited == card.read_text()
    assert "# Three" in (tmp_path / "model_card.md").read_text()


def test_a_scripts_model_loads_as_saved_whatever_the_folder_held(tmp_path):
    adapted(small_bert(seed=1)).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    trainer = small_trainer(tmp_path)
    trainer.save_model()
    assert not (tmp_path / "adapter_config.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template  # the script may have saved it

    trainer.processing_class = make_tokenizer(chat_template=None)
    trainer.save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template is None


def test_a_script_keeps_the_base_model_in_whose_folder_it_saves(tmp_path, capsys):
    small_bert().save_pretrained(tmp_path)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    before = load_file(tmp_path / "model.safetensors")
    trainer = small_trainer(tmp_path, adapted(type(small_bert()).from_pretrained(tmp_path)), max_steps=1)
    trainer.train()
    trainer.save_model()
    assert "is the folder that the model came from" in capsys.readouterr().err
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), before)
    assert (tmp_path / "config.json").exists()


def test_the_advice_to_start_afresh_works_with_a_named_checkpoint(classify_images, capsys):
    folder = classify_images(*TRAIN).path / "checkpoint-2"
    classify_images(*TRAIN, "--seed=1", "--resume_from_checkpoint", folder, code=2)
    assert "remove --resume_from_checkpoint and add --overwrite_output_dir" in capsys.readouterr().err
    assert classify_images(*TRAIN, "--seed=1", "--overwrite_output_dir").run["arguments"]["seed"] == 1

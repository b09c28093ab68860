"""`--streaming` in every recipe."""

import re
import shutil
import signal
from collections import Counter

import pytest
import torch

from gaudi_core.training.step import Step
from gaudi_llm.data.batches import PaddedExamples
from tests import hubs, llamas
from tests.core.storage.test_resuming import before_update
from tests.support import CLOSE, NO_RANDOMNESS, assert_identical, thorough, write_speech

STREAM = ["--do_train", "--streaming", "--shuffle_buffer=7", "--per_device_train_batch_size=3"]
STEADY = ["--lora_dropout=0"]


def texts(path, count, **changed):
    """Row n has the text n, unless it is given as `at_n`."""
    return llamas.write_rows(path, [{"text": changed.get(f"at_{each}", f"cat {each}")} for each in range(count)])


@pytest.fixture
def trained(monkeypatch):
    """The token ids of each row that reaches an update, by updates."""
    updates, collate, update = [], PaddedExamples._batch, Step.update

    def noting(self, rows, *others, **named):
        batch = collate(self, rows, *others, **named)
        vars(batch)["seen"] = [tuple(self.examples[row].ids.tolist()) for row in rows]
        return batch

    def watched(self, each):
        updates.append([row for batch in each.batches for row in batch.seen])
        update(self, each)

    monkeypatch.setattr(PaddedExamples, "_batch", noting)
    monkeypatch.setattr(Step, "update", watched)
    return updates


@pytest.mark.parametrize(
    ("name", "own"),
    [
        thorough("classify", ["--max_length_seconds=0.3", "--group_by_length"]),
        ("asr", ["--hidden_dropout=0.1"]),
        thorough("whisper", ["--apply_spec_augment", "--language=en", "--no_predict_with_generate"]),
        thorough("classify_images", ["--dataloader_num_workers=2"]),
        thorough("lora", ["--dataloader_drop_last"]),
        thorough("sft", ["--packing", "--max_seq_length=150"]),
        thorough("dpo", []),
    ],
)
def test_a_stopped_run_ends_bit_identical(request, monkeypatch, name, own):
    train, flags = request.getfixturevalue(name), [*STREAM, *own, "--max_steps=13", "--max_shapes=2"]
    unbroken = train(*flags, out="unbroken")
    assert unbroken.results["epoch"] > 1
    before_update(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    assert train(*flags, code=143).checkpoints == [4]
    resumed = train(*flags)
    assert_identical(resumed, unbroken)
    for key in ("epoch", "train_samples", "train_unplanned_batches"):
        assert resumed.results[key] == unbroken.results[key]


@pytest.mark.thorough
@pytest.mark.parametrize("dropping", [[], ["--dataloader_drop_last"]])
def test_it_resumes_from_every_step(lora, dropping):
    flags = [*STREAM, *dropping, "--shuffle_buffer=6", "--max_train_samples=14", "--max_steps=8", "--save_steps=1"]
    unbroken = lora(*flags, out="unbroken")
    for step in range(1, 8):
        assert_identical(
            lora(*flags, "--resume_from_checkpoint", unbroken.path / f"checkpoint-{step}", out=f"{step}"), unbroken
        )


@pytest.mark.parametrize("name", [thorough("lora"), "dpo", thorough("classify"), thorough("asr"), thorough("whisper")])
def test_an_update_of_all_rows_is_the_one_without_streaming(request, name):
    """So the later rows are checked and encoded as the first, and DPO's reference is the same."""
    own = {"lora": STEADY, "dpo": [], "whisper": ["--language=en"], "asr": ["--mask_time_prob=0"]}.get(
        name, NO_RANDOMNESS
    )
    flags = ["--do_train", "--num_train_epochs=2", "--per_device_train_batch_size=8", "--gradient_accumulation_steps=4"]
    train, flags = request.getfixturevalue(name), [*flags, *own, "--optim=sgd", "--learning_rate=1e-2"]
    whole, streamed = train(*flags, out="whole"), train(*flags, "--streaming", "--shuffle_buffer=7")
    torch.testing.assert_close(streamed.weights, whole.weights, **CLOSE[torch.float32])
    for key in ("train_loss", "epoch", "train_samples"):
        assert streamed.results[key] == pytest.approx(whole.results[key], abs=1e-5)


@pytest.mark.thorough
def test_each_pass_has_every_row_once_shuffled_within_windows(lora, tmp_path, trained):
    flags = ["--train_file", texts(tmp_path / "rows.jsonl", 100), "--per_device_train_batch_size=25"]
    lora(*flags, "--do_train", "--max_steps=4", out="whole")
    rows = Counter(row for update in trained for row in update)
    trained.clear()
    lora(*STREAM, *flags, "--shuffle_buffer=50", "--max_steps=8")
    first, second = ([row for update in trained[start : start + 4] for row in update] for start in (0, 4))
    assert Counter(first) == Counter(second) == rows
    assert len(rows) == 100
    assert first != second
    assert set(first[:50]) == set(second[:50])


def test_a_later_faulty_row_stops_the_run_by_name_or_is_listed_once(lora, tmp_path, capsys, monkeypatch):
    path = texts(tmp_path / "rows.jsonl", 40, at_20=None, at_30=["a"])
    flags = [*STREAM, "--train_file", path, "--max_steps=30"]
    assert lora(*flags, code=2).checkpoints
    assert f"1 row cannot be used:\n  {path}, line 21: it has no text" in capsys.readouterr().err
    before_update(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGTERM))
    lora(*flags, "--skip_bad_samples", code=143)
    output = lora(*flags, "--skip_bad_samples", "--do_eval")
    assert [each["row"] for each in output.table("skipped.csv")] == [f"{path}, line 21", f"{path}, line 31"]
    assert output.results["skipped_samples"] == output.json("eval_results.json")["skipped_samples"] == 2
    assert_identical(output, lora(*flags, "--skip_bad_samples", out="unbroken"))


def test_a_row_past_the_planned_shapes_is_trained_on_and_counted(lora, tmp_path, trained, capsys):
    path = texts(tmp_path / "rows.jsonl", 30, at_15=" cat" * 40, at_25=" cat" * 300)
    flags = [*STREAM, *STEADY, "--train_file", path, "--max_steps=10", "--max_seq_length=100"]
    planned = lora(*flags, "--max_shapes=2")
    said = capsys.readouterr().err
    assert sorted(len(row) for update in trained for row in update)[-2:] == [41, 100]
    assert planned.results["train_unplanned_batches"] >= 2
    assert max(shape[2] for shape in planned.run["planned_shapes"]["unplanned"]) == 100
    assert "is larger than any of the first rows gave" in said
    assert "In rows 22 to 28: 1 train rows are cut to --max_seq_length 100" in said
    torch.testing.assert_close(planned.weights, lora(*flags, out="free").weights, **CLOSE[torch.float32])


@pytest.mark.thorough
def test_other_data_or_another_window_does_not_resume(lora, tmp_path, capsys):
    path = texts(tmp_path / "rows.jsonl", 40)
    flags = ["--train_file", path, "--per_device_train_batch_size=3", "--do_train", "--max_steps=8"]
    lora(*flags, *STREAM, "--max_steps=6")
    lora(*flags, code=2)
    assert "--streaming has changed" in capsys.readouterr().err
    lora(*flags, *STREAM, "--shuffle_buffer=8", code=2)
    assert "--shuffle_buffer has changed" in capsys.readouterr().err
    texts(path, 40, at_16="dog")
    lora(*flags, *STREAM, code=2)
    assert "the training data has changed between its rows 15 and 21" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "held"), [("--size_valid_set=12", 12), thorough("--validation_split_percentage=30", 2)]
)
def test_held_out_rows_are_never_trained_on(sft, tmp_path, trained, flag, held):
    flags = ["--train_file", texts(tmp_path / "rows.jsonl", 30), "--num_train_epochs=1"]
    sft(*flags, "--do_train", "--max_train_samples", held, data=False, out="held")
    first = {row for update in trained for row in update}
    trained.clear()
    output = sft(*flags, *STREAM, "--do_eval", flag, data=False)
    rows = {row for update in trained for row in update}
    assert (len(rows), output.results["eval_samples"], rows & first) == (30 - held, held, set())


@pytest.mark.thorough
def test_blocks_lose_no_token(sft, tmp_path, trained):
    flags = ["--train_file", texts(tmp_path / "rows.jsonl", 30), "--num_train_epochs=1"]
    sft(*flags, "--do_train", out="rows")
    tokens = Counter(token for update in trained for row in update for token in row)
    trained.clear()
    sft(*flags, *STREAM, "--packing", "--max_seq_length=1000")
    assert Counter(token for update in trained for row in update for token in row) == tokens


def sorted_table(images, folder):
    shutil.copytree(images / "train", folder)
    files = sorted(path.relative_to(folder) for path in folder.glob("*/*"))
    (folder / "rows.csv").write_text("image,label\n" + "".join(f"{each},{each.parent}\n" for each in files))
    return folder / "rows.csv", sorted({str(each.parent) for each in files})


@pytest.mark.parametrize("skipping", [[], ["--skip_bad_samples"]])
def test_a_row_that_goes_bad_after_the_first_pass_is_named(lora, tmp_path, monkeypatch, capsys, skipping):
    path = texts(tmp_path / "rows.jsonl", 12)
    flags = [*STREAM, *skipping, "--train_file", path, "--max_steps=24"]
    before_update(monkeypatch, 6, lambda: texts(tmp_path / "new.jsonl", 12, at_2=None).replace(path))
    lora(*flags, code=0 if skipping else 2)
    said = capsys.readouterr().err
    assert f"more rows are faulty than at first.\n  {path}, line 3: it has no text" in said
    assert "add --skip_bad_samples" not in said  # that resume would be refused
    texts(path, 12)
    assert lora(*flags).checkpoints[-1] == 24


def test_classes_of_data_that_is_sorted_by_class(classify_images, images, tmp_path, capsys):
    table, names = sorted_table(images, tmp_path / "data")
    flags = [*STREAM, "--train_file", table, "--max_steps=8"]
    classify_images(*flags, data=False, code=2)
    assert f"have only the class {names[0]!r}. Name all classes with --class_names" in capsys.readouterr().err
    classify_images(*flags, "--shuffle_buffer=10", data=False, code=2, out="guessed")
    assert re.search(f"label {names[2]!r} is not among the classes .*--class_names can add it", capsys.readouterr().err)
    named = classify_images(*flags, "--class_names", *names[::-1], data=False)
    assert list(named.json("config.json")["id2label"].values()) == names[::-1]
    assert (named.results["train_samples"], named.results["skipped_samples"]) == (24, 0)
    assert "have only 1 of 3 classes" in capsys.readouterr().err
    again = classify_images(*flags, "--model_name_or_path", named.path, data=False, out="again")
    assert again.json("config.json")["id2label"] == named.json("config.json")["id2label"]


@pytest.mark.thorough
def test_several_labels_and_a_held_out_share(classify_images, images, tmp_path):
    table, names = sorted_table(images, tmp_path / "data")
    header, *lines = table.read_text().splitlines()
    table.write_text("\n".join([header, *(f"{line};x" if at < 3 else line for at, line in enumerate(lines))]))
    flags = [*STREAM, "--train_file", table, "--num_train_epochs=1", "--label_separator=;", "--do_eval"]
    output = classify_images(*flags, "--class_names", *names, "x", "--train_val_split=0.25", data=False)
    assert (output.results["train_samples"], output.results["eval_samples"]) == (22, 2)
    assert output.json("config.json")["problem_type"] == "multi_label_classification"


@pytest.mark.thorough
def test_letters_that_the_first_transcripts_lack(asr, tmp_path, capsys):
    folder = write_speech(tmp_path / "speech", 20, seed=0)
    lines = (folder / "metadata.csv").read_text().splitlines()
    lines[10], lines[18] = "9.wav,до мx", "17.wav,yz"
    (folder / "metadata.csv").write_text("\n".join(lines))
    output = asr(*STREAM, "--train_dir", folder, "--max_steps=7", "--skip_bad_samples")
    assert (
        "In rows 8 to 14: Removed from the train transcripts, since the vocabulary lacks them: 'x' x1"
        in capsys.readouterr().err
    )
    assert [each["reason"] for each in output.table("skipped.csv")] == [
        "the vocabulary lacks 'y', 'z', and so much of its transcript"
    ]


@pytest.mark.thorough
def test_a_dry_run_plans_the_streams_shapes(lora, capsys):
    flags = [*STREAM, "--max_steps=5", "--max_shapes=2"]
    shapes = lora(*flags).run["planned_shapes"]["train"]
    lora(*flags, "--dry_run", "--device=hpu", out="dry")
    said = capsys.readouterr().out
    assert re.search(r"Steps +5, each of up to 3 rows\n", said)
    assert all(f"{shape[0]:,}" in said.partition("Planned shapes")[2] for shape in shapes)
    lora(*flags, "--dry_run", "--world_size=8", "--max_steps=-1", out="dry")
    assert re.search(r"Steps +6, each of up to 24 rows, 2 in an epoch", capsys.readouterr().out)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "held"),
    [
        ("--streaming --block_size 16 --per_device_eval_batch_size 4 --throughput_warmup_steps 3", None),
        ("--streaming True --size_valid_set 40 --shuffle_buffer 50 --subset None --split train --num_workers 4", 40),
    ],
)
def test_the_flags_of_run_clm_py_and_sft_py(sft, tmp_path, flags, held):
    texts(tmp_path / "corpus" / "train.jsonl", 200)
    if not held:
        texts(tmp_path / "corpus" / "validation.jsonl", 30)
    words = ["--dataset_name", tmp_path / "corpus", "--do_train", "--do_eval", "--max_steps=5", *flags.split()]
    results = sft(*words, data=False).results
    assert results["train_samples"] == 40
    assert results["eval_samples"] == held if held else results["perplexity"] > 1


@pytest.mark.thorough
def test_a_data_set_on_the_hub_trains_as_its_folder_does_and_is_not_kept(classify, sounds, tmp_path, monkeypatch):
    flags = [*STREAM, "--max_steps=10", "--do_eval", "--eval_split_name=test"]
    local = classify(*flags, "--dataset_name", sounds, data=False, out="local")
    shutil.copytree(sounds, tmp_path / "served" / "sounds")
    with hubs.serving(tmp_path / "served", tmp_path / "cache", monkeypatch):
        assert_identical(classify(*flags, "--dataset_name=owner/sounds", data=False), local)
    assert not list((tmp_path / "cache").rglob("*.wav"))

"""Wav2Vec2 under the DeepSpeed files that people use, with their command."""

import csv
import functools
import shutil
from itertools import product

import pytest
import torch
import transformers

from tests.launching import launcher, listed, run, write_json, zero_file
from tests.support import FAMILIES, Output, stock_inputs, thorough, tiny_config, write_recognizer, write_speech

pytestmark = pytest.mark.slow

COMMAND = """gaudi-audio asr --model_name_or_path {} --dataset_name {} --dataset_config_name clean
--train_split_name validation --validation_split_name validation --output_dir out --num_train_epochs 1
--per_device_train_batch_size 2 --per_device_eval_batch_size 2 --evaluation_strategy steps --learning_rate 5e-4
--warmup_steps 8 --orthography timit --preprocessing_num_workers 1 --group_by_length --freeze_feature_extractor
--report_to none --save_steps 0 --eval_steps 10 --deepspeed {}"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cells")
    write_speech(folder / "data" / "clean" / "validation", rows=56, seed=0, alphabet="abc")
    configs = '[{"config_name": "clean", "data_files": [{"split": "validation", "path": "clean/validation/*"}]}]'
    (folder / "data" / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    for family, settings in FAMILIES.items():
        write_recognizer(folder / family, "abc", tiny_config(**settings))
    for kind in ("W2", "W3"):
        write_json(folder / kind, zero_file(kind))
    return folder


def command(inputs, kind, family, precision):
    return [
        *COMMAND.format(inputs / family, inputs / "data", inputs / kind).split(),
        *["--fp16"] * (precision == "fp16"),
    ]


@functools.cache
@torch.no_grad()
def stock_loss(folder, inputs):
    clips = inputs / "data" / "clean" / "validation"
    model, tokenizer = (
        transformers.AutoModelForCTC.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    with (clips / "metadata.csv").open() as file:
        pairs = [
            (stock_inputs(clips / row["file_name"]), tokenizer(row["text"]).input_ids) for row in csv.DictReader(file)
        ]
    return sum(model(audio, labels=torch.tensor([ids])).loss.item() for audio, ids in pairs) / len(pairs)


def check_cell(folder, inputs, family, precision, ranks):
    output = Output(folder)
    assert (output.run["precision"], output.run["world_size"], output.run["fallbacks"]) == (precision, ranks, [])
    assert len(output.logged("eval_loss")) == {1: 3, 2: 2}[ranks]
    assert output.results["eval_loss"] < 0.95 * stock_loss(inputs / family, inputs), folder
    assert output.results["eval_loss"] == pytest.approx(
        stock_loss(folder, inputs), rel={"fp32": 1e-5, "fp16": 2e-3}[precision]
    )


CELLS = list(product(("W2", "W3"), FAMILIES, ("fp32", "fp16")))


@pytest.mark.parametrize(("ranks", "cells"), [(2, [CELLS[0], CELLS[-1]]), thorough(2, CELLS), thorough(1, CELLS)])
@pytest.mark.thorough
def test_the_loss_falls_and_stock_reproduces_it_in_every_cell(inputs, tmp_path, ranks, cells):
    commands = {"-".join(cell): command(inputs, *cell) for cell in cells}
    result = run([*launcher("deepspeed", ranks), *listed(tmp_path, commands)], tmp_path)
    assert result.stderr.count("find_unused_parameters has no effect") == len(cells) // 2
    assert result.stderr.count("ZeRO-3, optimizer and param offload, weights in fp16") == sum(
        cell[::2] == ("W3", "fp16") for cell in cells
    )
    for cell in cells:
        check_cell(tmp_path / "-".join(cell), inputs, *cell[1:], ranks)


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["mpirun", "world_size"])
def test_a_cell_runs_the_same_way_under(inputs, tmp_path, way):
    if way == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    words = [*command(inputs, "W3", "group-norm", "fp16"), "--world_size=2"]
    words += ["--use_mpi" if way == "mpirun" else "--use_deepspeed", "--chars_to_ignore", ":", ";", "$(id)", "'", '"']
    result = run(words, tmp_path)
    check_cell(tmp_path / "out", inputs, "group-norm", "fp16", 2)
    assert Output(tmp_path / "out").run["arguments"]["chars_to_ignore"] == [":", ";", "$(id)", "'", '"']
    assert result.stdout.count("***** eval metrics") == result.stderr.count("Device: CPU") == 1
    assert "Warning" not in result.stderr

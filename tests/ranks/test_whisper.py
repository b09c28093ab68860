"""Whisper on two ranks, whose rows end after different numbers of tokens."""

import pytest
import torch

from tests.launching import run_here, run_ranks, write_json
from tests.support import Output, thorough

pytestmark = pytest.mark.slow

FROZEN, LORA = ["--freeze_encoder"], ["--lora_rank=2", "--lora_dropout=0", "--gradient_checkpointing"]
ZERO3, FSDP = ["--deepspeed=zero3.json"], ["--fsdp=full_shard"]


@pytest.mark.parametrize(
    ("recipe", "strategies"),
    [thorough([], [[], ZERO3, FSDP]), thorough(FROZEN, [[], ZERO3, FSDP]), thorough(LORA, [[], ZERO3, FSDP])],
)
def test_two_ranks_train_and_decode_as_one(tiny_whisper, speech, tmp_path, recipe, strategies):
    command = ["gaudi-audio", "asr", "--model_name_or_path", tiny_whisper, "--device=cpu", "--report_to=none", *recipe]
    command += ["--train_dir", speech / "train", "--validation_dir", speech / "test", "--do_train", "--do_eval"]
    command += ["--max_steps=12", "--learning_rate=1e-2", "--language=ru", "--per_device_eval_batch_size=2"]
    write_json(tmp_path / "zero3.json", {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})
    each_rank = [*command, "--per_device_train_batch_size=4"]
    run_ranks(tmp_path, {str(index): each_rank + flags for index, flags in enumerate(strategies)})
    run_here(command, tmp_path / "one")
    alone = Output(tmp_path / "one")
    for index in range(len(strategies)):
        output = Output(tmp_path / str(index))
        assert output.results["eval_loss"] == pytest.approx(alone.results["eval_loss"], rel=1e-4)
        assert output.table("eval_predictions.csv") == alone.table("eval_predictions.csv")
        torch.testing.assert_close(output.weights, alone.weights, rtol=0, atol=1e-3)

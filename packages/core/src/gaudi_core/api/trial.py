"""A model's own forward pass in miniature, for the check of the step."""

from typing import Any

import torch
import transformers

from gaudi_core.api.arguments import GaudiTrainingArguments
from gaudi_core.api.task import ModelTask
from gaudi_core.runtime.base import Runtime
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task

_SIZES: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_TOKENS = 400  # past 256, where bf16 stops counting


def _build(runtime: Runtime, dropout: float) -> Task:
    config = transformers.MistralConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.15, **_SIZES)
    config.attention_dropout, config.sliding_window = dropout, 16  # so that late tokens matter as much as early ones
    config.rope_parameters = {"rope_type": "default", "rope_theta": 4.0}  # every angle is large
    args = GaudiTrainingArguments(gradient_checkpointing=vars(runtime.args)["gradient_checkpointing"])
    task = ModelTask(transformers.MistralForCausalLM(config), args, runtime)
    masks = torch.arange(_TOKENS) < _TOKENS - 10 * torch.arange(ROWS)[:, None]
    rows = [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(torch.randint(64, masks.shape), masks, strict=True)
    ]
    task.train_data = task.examples(rows, "the trial's rows", task.collating(transformers.default_data_collator))
    return task


STOCK_TRIAL = Trial("a model's own forward pass", _build)

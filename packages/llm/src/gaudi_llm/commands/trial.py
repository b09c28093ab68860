"""The `lora` recipe in miniature, for the check of the step."""

import tempfile
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import transformers
from safetensors.torch import save_model

from gaudi_core.config.arguments import ModelArguments
from gaudi_core.runtime.base import Runtime
from gaudi_core.storage.pretrained import quiet_transformers
from gaudi_core.training.stepcheck import ROWS, Trial
from gaudi_core.training.task import Task
from gaudi_llm.arguments import LoraArguments
from gaudi_llm.data.encoding import Example
from gaudi_llm.models.adapters import add_adapter
from gaudi_llm.models.loading import Source
from gaudi_llm.models.task import LanguageModelling

FLAGS = ("fp8", "load_in_4bit", "use_fused_rope", "dataset_concatenation")
_SIZES: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def trial(is_static: bool = True, **flags: bool) -> Trial:
    """`flags` are among `FLAGS`. A Mistral stands for the models that run their own forward pass."""
    name = f"lora ({'Llama' if is_static else 'Mistral'}{', fp8' * flags.get('fp8', False)})"
    return Trial(name, partial(_build, is_static), flags)


def _build(is_static: bool, runtime: Runtime, dropout: float) -> Task:
    kind: Any = transformers.LlamaConfig if is_static else partial(transformers.MistralConfig, sliding_window=16)
    config = kind(vocab_size=64, num_hidden_layers=2, initializer_range=0.15, attention_dropout=dropout, **_SIZES)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 4.0}  # every angle is large
    shared = {entry.name for entry in fields(LoraArguments)} & vars(runtime.args).keys()
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        args = LoraArguments(
            model_name_or_path=folder,
            lora_dropout=dropout,
            lora_target_modules=["all-linear"],
            **{name: getattr(runtime.args, name) for name in shared},
        )
        # Not save_pretrained, which writes nothing on any rank but the first.
        save_model(transformers.AutoModelForCausalLM.from_config(config).bfloat16(), f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        source = Source(ModelArguments(model_name_or_path=folder), config, None, None)
        model = add_adapter(source.load_frozen(runtime, args.fp8, args.load_in_4bit), source, args)
    # Scored are a start that all rows share, so that indices repeat, and an end past bf16's exact integers.
    rng, examples = np.random.default_rng(0), []
    start = rng.integers(64, size=40)
    for length in range(400, 400 + ROWS):
        ids, places = np.concatenate([start, rng.integers(64, size=length - len(start))]), np.arange(length)
        examples.append(Example(ids.astype(np.int32), (places > 0) & (places < 30) | (places >= length - 50)))
    ids, scored = examples[-1]
    longer = Example(np.pad(ids, (0, 8)), np.pad(scored, (0, 8)))  # so that a padded row has its positions
    return LanguageModelling(model, None, "text", {"train": examples, "eval": [longer]}, args, runtime)

"""The recipes in miniature, for the check of the step."""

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
from gaudi_llm.arguments import TuningArguments
from gaudi_llm.data.encoding import Example
from gaudi_llm.kernels.experts import expert_layers
from gaudi_llm.models.adapters import add_adapter
from gaudi_llm.models.loading import Source
from gaudi_llm.models.packed import PackedDecoder
from gaudi_llm.models.task import LanguageModelling

FLAGS = ("fp8", "load_in_4bit", "use_fused_rope", "dataset_concatenation")
_SIZES = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 1}
# Each token takes both experts, as rounding must not change a route.
_MIXTURE = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 300}
_SHARP = {"initializer_range": 0.3}  # so that attention, and with it a rounded angle, shows over a long row
FAMILIES: dict[str, dict[str, Any]] = {"Llama": _GATED, "Mixtral": _GATED | _MIXTURE, "Falcon": _SHARP}
"""The second stands for windows and experts, and the last for the models that run on padded rows."""


def trial(family: str = "Llama", uses_adapter: bool = True, **flags: bool) -> Trial:
    """`flags` are among `FLAGS`."""
    name = f"{'lora' if uses_adapter else 'sft'} ({family}{', fp8' * flags.get('fp8', False)})"
    return Trial(name, partial(_build, family, uses_adapter), flags)


def trial_like(task: Task, args: TuningArguments) -> Trial:
    family = "Falcon"
    if packed := next((each for each in task.module.modules() if isinstance(each, PackedDecoder)), None):
        family = "Mixtral" if packed.anatomy.has_window or expert_layers(packed) else "Llama"
    return trial(family, args.uses_adapter, **{name: getattr(args, name) for name in FLAGS})


def _build(family: str, uses_adapter: bool, runtime: Runtime, dropout: float) -> Task:
    options = {**_SIZES, "initializer_range": 0.15, "attention_dropout": dropout, **FAMILIES[family]}
    config = transformers.AutoConfig.for_model(family.lower(), **options)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 4.0}  # every angle is large
    shared = {entry.name for entry in fields(TuningArguments)} & vars(runtime.args).keys()
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        args = TuningArguments(
            model_name_or_path=folder,
            lora_dropout=dropout,
            lora_target_modules=["all-linear"],
            **{name: getattr(runtime.args, name) for name in shared},
        )
        # Not save_pretrained, which writes nothing on any rank but the first.
        save_model(transformers.AutoModelForCausalLM.from_config(config).bfloat16(), f"{folder}/model.safetensors")
        config.save_pretrained(folder)
        source = Source(ModelArguments(model_name_or_path=folder), config, None, None)
        if uses_adapter:
            model = add_adapter(source.load_frozen(runtime, args.fp8, args.load_in_4bit), source, args)
        else:
            model = source.load_trained()
    # Scored are a start that all rows share, so that indices repeat, and an end past bf16's exact integers.
    rng, examples = np.random.default_rng(0), []
    start = rng.integers(64, size=40)
    for length in range(400, 400 + ROWS):
        ids, places = np.concatenate([start, rng.integers(64, size=length - len(start))]), np.arange(length)
        examples.append(Example(ids.astype(np.int32), (places > 0) & (places < 30) | (places >= length - 50)))
    ids, scored = examples[-1]
    longer = Example(np.pad(ids, (0, 8)), np.pad(scored, (0, 8)))  # so that a padded row has its positions
    return LanguageModelling(model, source, "text", {"train": examples, "eval": [longer]}, args, runtime)

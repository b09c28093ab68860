"""One job of `bench.sim` under optimum-habana's own trainer, set up as its examples are. It prints the losses.

The model is built from the job's config, and the rows are made up and of one size, as that trainer needs.
"""

import json
import sys
from typing import Any
from unittest import mock

import torch

from bench.jobs import Job

_TOKENS, _SAMPLES, _LETTERS = 128, 16_000, 12
Rows = list[dict[str, Any]]


def _vision(job: Job, transformers: Any, config: Any) -> tuple[Any, Rows]:
    pixels = torch.randn(job.batch_size, 3, config.image_size, config.image_size)
    rows = [{"pixel_values": each, "labels": row % 2} for row, each in enumerate(pixels)]
    return transformers.AutoModelForImageClassification.from_config(config), rows


def _audio(job: Job, transformers: Any, config: Any) -> tuple[Any, Rows]:
    is_ctc = job.command == "asr"
    config.update(job.flags | {"ctc_loss_reduction": "mean"})
    kind = transformers.AutoModelForCTC if is_ctc else transformers.AutoModelForAudioClassification
    model = kind.from_config(config, attn_implementation="gaudi_fused_sdpa")
    model.freeze_feature_encoder()
    labels = torch.randint(1, config.vocab_size, (job.batch_size, _LETTERS)) if is_ctc else torch.arange(64) % 2
    tones = [torch.sin(torch.arange(_SAMPLES) * pitch) for pitch in (0.1, 1.0)]  # so that the classes can be told apart
    return model, [{"input_values": tones[row % 2], "labels": labels[row]} for row in range(job.batch_size)]


def _llm(job: Job, transformers: Any, config: Any) -> tuple[Any, Rows]:
    import peft

    config.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
    model.generation_config.update(use_flash_attention=True, flash_attention_causal_mask=True)
    options = {"r": job.flags["lora_rank"], "target_modules": job.flags["lora_target_modules"]}
    options |= {name: job.flags[name] for name in ("lora_alpha", "lora_dropout")}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).to(torch.bfloat16)
    rows = torch.randint(config.vocab_size, (job.batch_size, _TOKENS))
    return model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in rows]


def train(job: Job, mode: str) -> list[float]:
    # The installed `kernels` is for a newer transformers, and this tokenizer needs torchvision.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    sys.modules["optimum.habana.transformers.models.glm4v.tokenization_chatglm"] = mock.MagicMock()
    import transformers
    from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments

    compiling = {"torch_compile": True, "torch_compile_backend": "hpu_backend"} if mode == "compile" else {}
    args = GaudiTrainingArguments(
        output_dir="out",
        use_habana=True,
        use_lazy_mode=mode == "lazy",
        bf16=True,
        max_steps=job.steps,
        learning_rate=5e-3,
        per_device_train_batch_size=job.batch_size,
        logging_first_step=True,
        logging_steps=job.steps,
        save_strategy="no",
        report_to="none",
        **compiling,
    )
    transformers.set_seed(0)
    build = {"vision": _vision, "audio": _audio, "llm": _llm}[job.package]
    model, rows = build(job, transformers, transformers.AutoConfig.from_pretrained(job.model))
    config = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, use_torch_autocast=True)
    trainer = GaudiTrainer(model=model, gaudi_config=config, args=args, train_dataset=rows * job.steps)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    print(json.dumps(train(Job(**json.loads(sys.argv[1])), sys.argv[2])))

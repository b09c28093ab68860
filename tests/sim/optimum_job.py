"""Trains tiny models with optimum-habana's own trainer. The arguments are the mode, and the jobs."""

import json
import sys
from pathlib import Path
from unittest import mock

sys.modules["kernels"] = None  # the installed one is for a newer transformers
sys.modules["optimum.habana.transformers.models.glm4v.tokenization_chatglm"] = mock.MagicMock()  # needs torchvision

import torch  # noqa: E402
from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments  # noqa: E402

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def vit():
    import transformers

    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **SIZES))
    return model, [{"pixel_values": torch.randn(3, 16, 16) + row % 2, "labels": row % 2} for row in range(4)]


def wav2vec2():
    import transformers

    config = transformers.Wav2Vec2Config(conv_dim=(16,) * 7, num_conv_pos_embeddings=8, layerdrop=0.0, **SIZES)
    model = transformers.Wav2Vec2ForSequenceClassification(config)
    tones = [torch.sin(torch.arange(4000) * (0.1 + row % 2)) for row in range(4)]
    return model, [{"input_values": tone, "labels": row % 2} for row, tone in enumerate(tones)]


def lora():
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=64, **SIZES))
    model.generation_config.use_flash_attention = True
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=64))
    rows = torch.randint(64, (4, 12))
    return model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids} for ids in rows]


def train(job, mode):
    compiling = {"torch_compile": True, "torch_compile_backend": "hpu_backend"} if mode == "compile" else {}
    args = GaudiTrainingArguments(
        output_dir=job.__name__,
        use_habana=True,
        use_lazy_mode=mode == "lazy",
        bf16=True,
        max_steps=8,
        learning_rate=5e-3,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **compiling,
    )
    torch.manual_seed(0)
    model, rows = job()
    config = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, use_torch_autocast=True)
    trainer = GaudiTrainer(model=model, gaudi_config=config, args=args, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    mode, *jobs = sys.argv[1:]
    Path("losses.json").write_text(json.dumps({name: train(globals()[name], mode) for name in jobs}))

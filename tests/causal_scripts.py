"""A script that trains a tiny decoder through `GaudiTrainer`. Run as a module, it takes `train`'s keywords as JSON."""

import json
import sys
from dataclasses import dataclass

import gaudi_core

PAD = 1


@dataclass
class Collator:
    side: str = "right"
    width: int | None = None
    label_pad: int = -100

    def __call__(self, rows):
        import torch

        width = self.width or max(len(row["input_ids"]) for row in rows)

        def padded(values, fill):
            spare = [fill] * (width - len(values))
            return values + spare if self.side == "right" else spare + values

        fills = {"input_ids": PAD, "attention_mask": 0, "labels": self.label_pad}
        return {key: torch.tensor([padded(row[key], fill) for row in rows]) for key, fill in fills.items()}


def make_rows(count=24, prompt=2, longest=20):
    import numpy as np

    rng = np.random.default_rng(0)
    texts = [rng.integers(2, 40, rng.integers(4, longest)).tolist() for _ in range(count)]
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * prompt + ids[prompt:]} for ids in texts
    ]


def make_model(family="llama", lora=None, **changes):
    from tests.decoders import make_decoder

    model = make_decoder(family, **changes)
    if lora is None:
        return model
    import peft

    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**options | lora))


def make_trainer(output_dir, model=None, rows=None, collator=None, kind=None, keywords=(), **arguments):
    defaults = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
    defaults |= {"adam_epsilon": 1e-4, "report_to": "none", "device": "cpu", "disable_tqdm": True}
    rows = rows or make_rows()
    return (kind or gaudi_core.GaudiTrainer)(
        model=model or make_model(),
        args=gaudi_core.GaudiTrainingArguments(output_dir, **defaults | arguments),
        train_dataset=rows,
        eval_dataset=rows[:4],
        data_collator=collator or Collator(),
        **dict(keywords),
    )


def train(output_dir="out", family="llama", lora=None, count=24, **arguments):
    trainer = make_trainer(output_dir, make_model(family, lora), make_rows(count), **arguments)
    weights = [id(each) for each in trainer.model.parameters()]
    trainer.train()
    assert weights == [id(each) for each in trainer.model.parameters()]
    trainer.evaluate()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))

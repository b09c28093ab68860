"""What scripts add to a trainer. Run as a module, it trains the cases of a JSON dict and prints what happened."""

import json
import os
import sys
from pathlib import Path

import peft
import torch
import transformers
from torch.nn import functional

from gaudi_core import GaudiTrainer, GaudiTrainingArguments, UserError
from tests.text_models import job


class Weighted:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weight = torch.arange(1.0, 4, 2, device=labels.device)
        loss = functional.cross_entropy(outputs.logits, labels, weight=weight)
        return (loss, outputs) if return_outputs else loss


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = torch.nn.Embedding(31, 8), torch.nn.ModuleList([torch.nn.Linear(8, 2)])

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.layers[0]((self.table(input_ids) * attention_mask[..., None]).sum(1))
        return logits if labels is None else (functional.cross_entropy(logits, labels), logits)


class Reading(Plain):
    """It cannot be traced as one graph."""

    def forward(self, input_ids, attention_mask, labels=None):
        return super().forward(input_ids, attention_mask if attention_mask.any() else None, labels)


def with_adapter(keywords):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"], init_lora_weights=False)
    return keywords | {"model": peft.get_peft_model(keywords["model"], config)}


def summed_loss(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def with_a_frozen_layer(keywords):
    keywords["model"].bert.encoder.layer[0].attention.requires_grad_(False)
    return keywords


class Freezing(transformers.TrainerCallback):
    """The first layer rests in steps 3 to 5."""

    def on_step_begin(self, args, state, control, model, **given):
        model.bert.encoder.layer[0].requires_grad_(not 2 <= state.global_step < 5)


class LogsOnTheFirstProcess(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, **given):
        state.log_history.append({"step": state.global_step, "mine": 1})

    def on_save(self, args, state, control, **given):
        pass

    on_epoch_end = on_save


def with_a_first_listener(keywords):
    return keywords | {"callbacks": [LogsOnTheFirstProcess] * (os.environ.get("RANK", "0") == "0")}


class Freezes(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **given):
        model.classifier.bias.requires_grad_(False)


CHANGES = {
    "freezes": lambda keywords: keywords | {"callbacks": [Freezes]},
    "listener": with_a_first_listener,
    "adapter": with_adapter,
    "frozen layer": with_a_frozen_layer,
    "plain": lambda keywords: keywords | {"model": Plain()},
    "reading": lambda keywords: keywords | {"model": Reading()},
    "summed loss": lambda keywords: keywords | {"compute_loss_func": summed_loss},
    "stream": lambda keywords: keywords | {"train_dataset": keywords["train_dataset"].to_iterable_dataset()},
    "optimizer": lambda keywords: keywords | {"optimizers": (torch.optim.AdamW(keywords["model"].parameters()), None)},
    "stopping": lambda keywords: keywords | {"callbacks": [transformers.EarlyStoppingCallback(1, 9.0)]},
}


def train(output_dir, changes=(), weighted=False, resume=None, evaluates_first=False, **arguments):
    defaults = {"max_steps": 4, "logging_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "report_to": "none"}
    args, keywords = GaudiTrainingArguments(Path(output_dir), **defaults | arguments), job("bert")
    for change in changes:
        keywords = CHANGES[change](keywords)
    trainer = type("Script", (Weighted,) * weighted + (GaudiTrainer,), {})(args=args, **keywords)
    try:
        first = trainer.evaluate()["eval_loss"] if evaluates_first else None
        trainer.train(resume)
    except UserError as error:
        return {"first": first, "refused": str(error)}
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    return {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], "eval_loss": loss}


if __name__ == "__main__":
    print(json.dumps({name: train(name, **options) for name, options in json.loads(sys.argv[1]).items()}))

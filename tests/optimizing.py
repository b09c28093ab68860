"""A small regression with no `config`, for `GaudiTrainer` and transformers' `Trainer`. Each update covers all rows.

As a module, it trains the cases that its JSON argument lists, on any device and any number of ranks.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler

from gaudi_core import GaudiTrainer, GaudiTrainingArguments, UserError
from gaudi_core.runtime.world import current_world
from gaudi_core.training.schedulers import default_scheduler

_VALUES = torch.randn(8, 7, generator=torch.Generator().manual_seed(0))
ROWS = [{"features": row[:6], "labels": row[6]} for row in _VALUES]
SHARED = {"max_steps": 6, "learning_rate": 0.02, "adam_epsilon": 1e-6, "weight_decay": 0.1, "max_grad_norm": 0.5}
SHARED |= {"logging_steps": 1, "save_steps": 3, "disable_tqdm": True, "per_device_train_batch_size": 8}


def rates_of(args, steps, zero=None):
    optimizer = optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    scheduler, rates = default_scheduler(optimizer, args, steps, zero), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.norm, self.head = nn.Linear(6, 20), nn.LayerNorm(20), nn.Linear(20, 1)

    def forward(self, features, labels):
        hidden = self.norm(self.body(features.to(self.body.weight.dtype)).tanh())
        return {"loss": (self.head(hidden.to(self.head.weight.dtype))[:, 0].float() - labels).square().mean()}


class Watching(transformers.TrainerCallback):
    entered = 0

    def on_pre_optimizer_step(self, *_, **__):
        self.entered += 1


class HandsBack(GaudiTrainer):
    def create_optimizer(self):
        super().create_optimizer().param_groups[1]["lr"] *= 2


def two_rates(model):
    return [
        {"params": list(model.head.parameters()), "lr": 0.05},
        {"params": [*model.body.parameters(), *model.norm.parameters()]},
    ]


def scheduled(optimizer, kind, *values, **options):
    return optimizer, kind(optimizer, *values, **options)


def _adafactor(model):
    return transformers.Adafactor(model.parameters(), lr=0.01, relative_step=False, beta1=0.9), None


OWN = {
    "two rates": lambda model: (optim.AdamW(two_rates(model), 0.01, amsgrad=True), None),
    "fused": lambda model: (optim.AdamW(two_rates(model), 0.01, fused=True), None),
    "one cycle": lambda model: scheduled(
        optim.SGD(two_rates(model), 0.01, 0.9), lr_scheduler.OneCycleLR, [0.1, 0.05], 7
    ),
    "milestones": lambda model: scheduled(optim.NAdam(two_rates(model), 0.01), lr_scheduler.MultiStepLR, [2, 4]),
    "plateau": lambda model: scheduled(
        optim.Adam(two_rates(model), 0.01), lr_scheduler.ReduceLROnPlateau, patience=1, threshold=0.9
    ),
    "adagrad": lambda model: (optim.Adagrad(two_rates(model), 0.01, initial_accumulator_value=0.1), None),
    "adafactor": _adafactor,
}


def _net(bf16):
    model = Net()
    for name in bf16:
        getattr(model, name).bfloat16()
    return model


def build(folder, own=None, bf16=(), resume=None, **flags):
    """`own` is a function like those in `OWN`, the name of one, or "handed back". `bf16` names the layers to cast."""
    batch = {"per_device_train_batch_size": len(ROWS) // current_world().size}
    flags = SHARED | batch | {"device": "cpu", "report_to": ["none"]} | flags
    args = GaudiTrainingArguments(**flags, output_dir=str(folder), resume_from_checkpoint=resume and str(resume))
    model, kind = _net(bf16), HandsBack if own == "handed back" else GaudiTrainer
    pair = (own if callable(own) else OWN.get(own, lambda _: None))(model)
    return kind(model, args=args, train_dataset=ROWS, eval_dataset=ROWS, optimizers=pair)


def train(folder, watch=False, **options):
    """Returns the weights, and the rest as JSON."""
    trainer, watching = build(folder, **options), Watching()
    if watch:
        trainer.add_callback(watching)
    trainer.train()
    trainer.save_model()
    current_world().barrier()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    record = trainer._runtime.record
    facts = {"rates": rates, "fallbacks": record.fallbacks, "kernel": record.kernels["optimizer"]}
    return load_file(Path(folder, "model.safetensors")), facts | {"entered": watching.entered}


def train_stock(folder, own=None, bf16=(), **flags):
    model = _net(bf16)
    flags = SHARED | {"use_cpu": True, "save_strategy": "no", "report_to": "none"} | flags
    args = transformers.TrainingArguments(str(folder), **{"metric_for_best_model": "loss"} | flags)
    pair = OWN[own](model) if own else (None, None)
    trainer = transformers.Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS, optimizers=pair)
    trainer.train()
    return model.state_dict(), [each["learning_rate"] for each in trainer.state.log_history if "learning_rate" in each]


if __name__ == "__main__":
    results = {}
    for case, options in json.loads(sys.argv[1]).items():
        try:
            results[case] = train(case, **options)[1]
        except UserError as error:
            results[case] = str(error)
    print(json.dumps(results))

"""A small regression with no `config`, for the loop and for transformers' `Trainer`. Each update covers all rows.

As a module, it trains the cases that its JSON argument lists, on any device and any number of ranks.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn, optim
from torch.optim import lr_scheduler

from gaudi_core import GaudiConfig, UserError
from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.evaluation import Evaluator
from gaudi_core.training.optimization import default_optimizer
from gaudi_core.training.own_optimization import following_the_move
from gaudi_core.training.placement import place
from gaudi_core.training.schedulers import default_scheduler
from gaudi_core.training.task import Batch, Examples, Task
from gaudi_core.training.trainer import Trainer

ROWS = torch.randn(8, 7, generator=torch.Generator().manual_seed(0))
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


class Summed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        rows = inputs["rows"]
        return {"loss": self.model(rows[:, :6], rows[:, 6])["loss"] * len(rows) * inputs["factor"]}


class Rows(Examples):
    lengths, fingerprint, bad_step = np.ones(len(ROWS), dtype=np.int64), "rows", None

    def needs(self, rows):
        return (len(rows),)

    def collate(self, rows, shape, visit):
        factor = torch.tensor(torch.nan if visit and visit.step == self.bad_step else 1.0)
        return Batch({"rows": ROWS[sorted(rows)], "factor": factor}, rows, len(rows), len(rows), len(rows))


class Regression(Task):
    def __init__(self):
        self.model = Net()
        self.module, self.train_data, self.eval_data = Summed(self.model), Rows(), Rows()

    def statistics(self, batch, outputs):
        return {}

    def metrics(self, totals):
        return {}

    def save(self, folder):
        save_file({name: each.cpu() for name, each in self.model.state_dict().items()}, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")

    def load_weights(self, folder):
        self.model.load_state_dict(load_file(folder / "model.safetensors"))


def two_rates(model):
    return [
        {"params": list(model.head.parameters()), "lr": 0.05},
        {"params": [*model.body.parameters(), *model.norm.parameters()]},
    ]


def scheduled(optimizer, kind, *values, **options):
    return optimizer, kind(optimizer, *values, **options)


def _adafactor(model):
    from transformers import Adafactor

    return Adafactor(model.parameters(), lr=0.01, relative_step=False, beta1=0.9), None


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


def build(folder, own=None, config=None, bf16=(), resume=None, **flags):
    """`own` names one of `OWN`, or is "handed back". `bf16` names the layers to cast."""
    batch = {"per_device_train_batch_size": len(ROWS) // current_world().size}
    args = TrainingArguments(
        **SHARED | batch | {"device": "cpu", "report_to": ["none"]} | flags, output_dir=str(folder)
    )
    runtime, task = start_runtime(args, GaudiConfig(**config) if config else None), Regression()
    for name in bf16:
        getattr(task.model, name).bfloat16()
    pair = (own if callable(own) else OWN.get(own, lambda _: (None, None)))(task.model)
    with following_the_move(pair[0], task.model):
        place(task, runtime)
    if own == "handed back":
        optimizer = default_optimizer(task.model, args, runtime)
        optimizer.param_groups[1]["lr"] *= 2
        pair = optimizer, default_scheduler(optimizer, args, args.max_steps)
    task.own_optimization = lambda _: pair
    task.model.config = resume and type("Config", (), {"to_json_string": lambda: "{}"})
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Trainer(task, args, runtime, Evaluator(task, args, runtime), resume and Path(resume))


def train(folder, watch=False, **options):
    """Returns the weights, and the rest as JSON."""
    trainer, norms = build(folder, **options), []

    @contextmanager
    def around():
        norms.append(len(norms))
        yield

    trainer._strategy.around_optimizer = around if watch else None
    trainer.train()
    trainer.checkpointer.save_model(Path(folder))
    current_world().barrier()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    record = trainer._runtime.record
    facts = {
        "rates": rates,
        "fallbacks": record.fallbacks,
        "kernel": record.kernels["optimizer"],
        "entered": len(norms),
    }
    return load_file(Path(folder, "model.safetensors")), facts


def train_stock(folder, own=None, bf16=(), **flags):
    import transformers

    model, rows = Net(), [{"features": row[:6], "labels": row[6]} for row in ROWS]
    for name in bf16:
        getattr(model, name).bfloat16()
    flags = SHARED | {"use_cpu": True, "save_strategy": "no", "report_to": "none"} | flags
    args = transformers.TrainingArguments(str(folder), **{"metric_for_best_model": "loss"} | flags)
    pair = OWN[own](model) if own else (None, None)
    trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows, optimizers=pair)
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

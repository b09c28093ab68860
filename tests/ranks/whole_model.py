"""Trains every weight of a tied Llama through a `Strategy` alone, and saves them. The ranks share out four rows."""

import sys

import torch

from gaudi_core.config.arguments import TrainingArguments
from gaudi_core.runtime.start import start_runtime
from gaudi_core.runtime.world import current_world
from gaudi_core.training.placement import place
from gaudi_core.training.schedulers import Schedule
from gaudi_core.training.strategies.choice import choose_strategy
from gaudi_core.training.task import Task
from tests.llamas import make_llama


class Scores(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        ids = inputs["ids"]
        hidden = self.model.model(ids[:, :-1], use_cache=False).last_hidden_state
        if inputs["is_first"]:  # so that a weight is unused on the other rank
            hidden = hidden * self.model.rare
        logits = hidden @ self.model.lm_head.weight.T
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")}


class Whole(Task):
    statistics = metrics = None


def train(folder):
    args = TrainingArguments(
        device="cpu", fsdp=["full_shard"], gradient_checkpointing=True, adam_epsilon=1e-4, learning_rate=1e-3
    )
    runtime, world, task = start_runtime(args), current_world(), Whole()
    task.model = make_llama(tie_word_embeddings=True).requires_grad_(False)
    task.model.rare = torch.nn.Parameter(torch.tensor(1.5))
    task.module, task.blocks = Scores(task.model), list(task.model.model.layers)
    for block in task.blocks:
        choose_strategy(runtime).shard(block, task.model.config)
        earlier, block.input_layernorm = block.input_layernorm, type(block.input_layernorm)(1)
        block.input_layernorm.weight = earlier.weight
    task.model.requires_grad_(True)
    place(task, runtime)
    strategy = choose_strategy(runtime)
    forward = strategy.set_up(task, args, Schedule(3))
    rows = torch.randint(50, (4, 1, 9), generator=torch.Generator().manual_seed(0))
    batches = [{"ids": ids, "is_first": at == 0} for at, ids in enumerate(rows)][world.rank :: world.size]
    for _ in range(3):
        with torch.no_grad():
            task.module(batches[0])
        for index, batch in enumerate(batches):
            strategy.run_backward(forward(batch)["loss"], torch.tensor(1 / 32), index, len(batches))
        strategy.step_optimizer(torch.zeros(()))
    with strategy.gathered_weights():
        if world.is_main:
            task.save(folder)


if __name__ == "__main__":
    train(sys.argv[1])

"""Direct preference optimisation (Rafailov and others, 2023) as the trainer sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gaudi_core.common.progress import track
from gaudi_core.runtime.world import current_world
from gaudi_core.training.batching import TrainingOrder
from gaudi_core.training.inference import EvaluationLoader, Inference, read_outputs
from gaudi_core.training.task import Batch
from gaudi_llm.data.encoding import Example
from gaudi_llm.data.pairs import Pairs, both_sides
from gaudi_llm.models.paths import ForwardPath
from gaudi_llm.models.scoring import Inputs, Scores
from gaudi_llm.models.task import LanguageModelling
from gaudi_llm.trl_arguments import DpoArguments

METRICS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


class PairScores(nn.Module):
    totals: Tensor
    """Of training since the last log line: the sums of `METRICS`, and then the number of pairs."""

    def __init__(self, scores: Scores, beta: float) -> None:
        super().__init__()
        self.scores, self._beta = scores, beta
        self.register_buffer("totals", torch.zeros(len(METRICS) + 1, dtype=torch.float32), persistent=False)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        losses = self.scores.token_losses(self.scores.hidden(inputs), inputs)
        reference, is_pair = inputs["reference"], inputs["is_pair"]
        with torch.autocast(losses.device.type, enabled=False):  # the sums reach hundreds, and their differences count
            is_own = inputs["scored_answer"] == torch.arange(reference.numel(), device=losses.device)[:, None]
            log_probs = -torch.where(is_own, losses, 0).sum(dim=1).view(-1, 2)
            chosen, rejected = (self._beta * (log_probs - reference)).unbind(dim=1)
            margins = chosen - rejected
            loss = torch.where(is_pair, functional.softplus(-margins), 0).sum()
            values = torch.stack([chosen, rejected, margins, (margins > 0).float(), torch.ones_like(margins)])
            totals = torch.where(is_pair, values.detach().nan_to_num(0, 0, 0), 0).sum(dim=1)
        loss = self.scores.balanced(loss, is_pair, inputs)
        if self.training:
            self.totals += totals
            return {"loss": loss}
        return {"loss": loss, "totals": totals, "log_probs": log_probs}


class Preference(LanguageModelling):
    """The reference is the model as it was given. Its log-probabilities are taken before any weight changes."""

    metric_names = METRICS
    needs_first_weights = True
    _args: DpoArguments
    train_data: Pairs | None
    eval_data: Pairs | None
    test_data: Pairs | None

    def _arrange(self, path: ForwardPath) -> tuple[nn.Module, Callable[[Sequence[Example]], Pairs]]:
        if self._args.disable_dropout:
            _disable_dropout(self.model)
        self._scores, self._path = PairScores(path.module, self._args.beta), path
        return self._scores, self._batched

    def _batched(self, examples: Sequence[Example]) -> Pairs:
        return Pairs(self._path.batched(examples))

    def preview(self, data: Any) -> Sequence[tuple[str, str]]:
        chosen, rejected = data.sides.examples[:2]
        return [("Chosen", self._show(chosen)), ("Rejected", self._show(rejected))]

    def note_first_weights(self) -> None:
        if self.stream:
            self.stream.add_input("reference", self._score_batches)
        self._score_reference(None if self.stream else self.train_data, self.eval_data)
        self._score_reference(self.test_data)  # apart, so that it changes no batch of the others

    def _score_reference(self, *known: Pairs | None) -> None:
        args, world = self._args, current_world()
        if not (wanted := [(data, self._rows_in_use(data)) for data in known if data is not None]):
            return
        pairs = self._batched([data.sides.examples[each] for data, rows in wanted for each in both_sides(rows)])
        size = max(args.per_device_train_batch_size * args.do_train, args.per_device_eval_batch_size)
        loader, found = EvaluationLoader(pairs, size, self._runtime), np.zeros_like(pairs.reference)
        # Without training the adapter is what gets judged, and so against its base model.
        with nullcontext() if args.do_train else self.model.disable_adapter():
            results = read_outputs(loader, Inference(self.module, self._runtime))
            for batch, outputs in track(results, "Scoring the reference", len(loader), hidden=args.disable_tqdm):
                found[list(batch.rows)] = outputs["log_probs"][: len(batch.rows)].numpy()
        found = np.sum(world.gather(found), axis=0)
        for data, rows in wanted:
            data.reference[rows], found = found[: len(rows)], found[len(rows) :]

    def _score_batches(self, batches: Iterable[Batch], count: int) -> Iterator[Tensor]:
        results = read_outputs(batches, Inference(self.module, self._runtime))
        for _, outputs in track(results, "Scoring the reference", count, hidden=self._args.disable_tqdm):
            yield outputs["log_probs"]

    def _rows_in_use(self, data: Pairs) -> list[int]:
        """A short run never sees most of a large set."""
        if data is not self.train_data:
            return list(range(len(data)))
        seen: set[int] = set()
        for update in TrainingOrder(data.lengths, self._args, current_world().size).updates():
            seen.update(*update.batches)
            if len(seen) == len(data):
                break
        return sorted(seen)

    def take_training_metrics(self) -> dict[str, float]:
        totals = np.sum(current_world().gather(self._scores.totals.tolist()), axis=0)
        self._scores.totals.zero_()
        return self.metrics({"totals": totals})

    def statistics(self, batch: Batch, outputs: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"totals": outputs["totals"].double().numpy()}

    def metrics(self, totals: Mapping[str, Any]) -> dict[str, float]:
        *sums, pairs = totals["totals"].tolist()
        return {name: each / max(1, pairs) for name, each in zip(METRICS, sums, strict=True)}

    def final_metrics(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"--beta": self._args.beta}


def _disable_dropout(model: nn.Module) -> None:
    """The reference has none, so it would be noise in every reward. An adapter keeps the rate that it was given."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if ("dropout" in key or "jitter_noise" in key) and type(value) is float:
                setattr(module, key, 0.0)

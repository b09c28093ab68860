"""Preference pairs: from a row's cells to its two examples, and from pairs to batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from gaudi_core.training.task import Batch, Examples, Shape, StepSeed
from gaudi_llm.data.batches import PaddedExamples
from gaudi_llm.data.messages import Message, RowError

SIDES = ("chosen", "rejected")


def pair_cells(cells: Mapping[str, Any], as_chat: bool) -> dict[str, Any]:
    """The `form`, and as `sides` the cells of the two examples. Each given cell is text or a list of messages."""
    prompt, answers = cells.get("opening") or "", [cells[side] for side in SIDES]
    for side, answer in zip(SIDES, answers, strict=True):
        if isinstance(answer, str) and not answer.strip():
            raise RowError(f"it has no {side} answer")
    if answers[0] == answers[1]:
        raise RowError("its chosen and rejected answers are the same")
    if not as_chat and all(isinstance(each, str) for each in (prompt, *answers)):
        if not prompt:
            raise RowError("it has no prompt")
        if unused := [name for name in ("system", "history", "tools") if cells.get(name)]:
            raise RowError(f"its {unused[0]} has no place in plain text, and needs --chat_prompt")
        sides = [{"form": "completion", "prompt": prompt, "input": "", "answer": answer} for answer in answers]
    else:
        chats = [[{"role": "assistant", "content": each}] if isinstance(each, str) else each for each in answers]
        sides = [{**cells, "form": "messages", "messages": each} for each in _whole_chats(prompt, chats)]
    return {"form": sides[0]["form"], "sides": sides}


def _whole_chats(prompt: str | list[Message], chats: list[list[Message]]) -> list[list[Message]]:
    """Many data sets repeat the prompt in both answers, or have it only there."""
    shared = [first for first, _ in takewhile(lambda both: both[0] == both[1], zip(*chats, strict=False))]
    asked = [{"role": "user", "content": prompt}] if prompt and isinstance(prompt, str) else list(prompt or ())
    if not any(each["role"] == "user" for each in shared):
        opening = shared if shared[: len(asked)] == asked else [*asked, *shared]
    else:  # one of the two must hold the other
        opening, inner = sorted([shared, asked], key=len, reverse=True)
        turns = iter((each["role"], each["content"].strip()) for each in opening)
        if not all((each["role"], each["content"].strip()) in turns for each in inner):
            raise RowError("its answers begin with another question than its prompt")
    for side, chat in zip(SIDES, chats, strict=True):
        rest = chat[len(shared) :]
        if not any(each["role"] == "assistant" and (each["content"].strip() or "tool_calls" in each) for each in rest):
            raise RowError(f"it has no {side} answer")
        if rest[0]["role"] != "assistant":
            raise RowError("its two chats differ before their answers")
    if not opening:
        raise RowError("it has no prompt")
    return [[each | {"is_prompt": True} for each in opening] + chat[len(shared) :] for chat in chats]


@dataclass(frozen=True)
class _PairBatch(Batch):
    def as_filler(self) -> Batch:
        inputs = self.inputs | {"is_pair": torch.zeros_like(self.inputs["is_pair"])}  # for the logged rewards
        return replace(super().as_filler(), inputs=inputs)


class Pairs(Examples):
    """Pair n is the examples 2n and 2n + 1. Packed, they share their prompt as any rows that begin alike do."""

    def __init__(self, sides: PaddedExamples) -> None:
        self.sides = sides
        self.lengths = sides.lengths.reshape(-1, 2).sum(axis=1)
        self.fingerprint = sides.fingerprint
        self.reference = np.zeros((len(self), 2), np.float32)
        """Each answer's log-probability under the reference model."""

    def needs(self, rows: Sequence[int]) -> Shape:
        return self.sides.needs(both_sides(rows))

    def collate(self, rows: Sequence[int], shape: Shape, visit: StepSeed | None) -> Batch:
        _, examples, _, scored = shape[:4]
        sides, room = both_sides(rows), examples // 2
        batch = self.sides.collate(sides, shape, visit)
        owners = np.repeat(np.arange(len(sides)), [self.sides.examples[each].scored.sum() for each in sides])
        arrays = {
            "scored_answer": np.pad(owners, (0, scored - len(owners)), constant_values=-1),
            "reference": np.pad(self.reference[list(rows)], ((0, room - len(rows)), (0, 0))),
            "is_pair": np.arange(room) < len(rows),
        }
        inputs = batch.inputs | {name: torch.from_numpy(each) for name, each in arrays.items()}
        return replace(_PairBatch(**vars(batch)), inputs=inputs, rows=rows, count=len(rows))


def both_sides(rows: Sequence[int]) -> list[int]:
    return [2 * row + side for row in rows for side in (0, 1)]

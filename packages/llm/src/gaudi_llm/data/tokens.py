"""Rows that are tokenised already, with transformers' names for their columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gaudi_llm.data.messages import RowError, parsed

COLUMNS = ("input_ids", "labels", "attention_mask")
_NO_LABEL = -100


def token_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The `ids` without padding, and which of them are `scored`."""
    arrays = {}
    for name in COLUMNS:
        if cells.get(name) not in (None, ""):
            numbers = parsed(cells[name], name)
            if not (isinstance(numbers, list) and all(type(each) is int and abs(each) < 2**31 for each in numbers)):
                raise RowError(f"its {name} are not a list of whole numbers")
            arrays[name] = np.array(numbers, np.int32)
    ids = arrays.get("input_ids", np.zeros(0, np.int32))
    labels, is_real = arrays.get("labels", ids), arrays.get("attention_mask", np.ones_like(ids)) != 0
    if not is_real.any():
        raise RowError("it has no input_ids")
    if not len(ids) == len(labels) == len(is_real):
        raise RowError("its input_ids, labels and attention_mask differ in length")
    ids, labels = ids[is_real], labels[is_real]
    if (ids < 0).any():
        raise RowError(f"it has the token id {ids.min()}")
    if ((labels != ids) & (labels != _NO_LABEL)).any():
        raise RowError(f"each of its labels must be the id in that place or {_NO_LABEL}, with no shift")
    return {"form": "text", "ids": ids, "scored": labels != _NO_LABEL}

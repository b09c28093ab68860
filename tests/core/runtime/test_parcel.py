"""Small tensors reach the device in one copy, with their values."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from gaudi_core.runtime.parcel import Parcel


def arrived(value):
    parcel = Parcel(value)
    return parcel.opened([each.clone() for each in parcel.tensors]), len(parcel.tensors)


@given(st.lists(st.integers(-(2**25), 2**25), min_size=1, max_size=4), st.floats(width=32))
def test_every_value_arrives_exactly(numbers, real):
    value = {
        "ids": torch.tensor(numbers),
        "more": [torch.tensor(real), {"mask": torch.eye(2, 3, dtype=torch.bool).t()}],
    }
    found, copies = arrived(value)
    torch.testing.assert_close(found, value, rtol=0, atol=0, equal_nan=True)
    assert copies == 1 + (max(map(abs, numbers)) > 2**24)
    assert found["more"][0].storage_offset() == 0


def test_what_would_grow_or_round_travels_alone_and_other_values_stay():
    alone = [torch.ones(3, dtype=dtype) for dtype in (torch.uint8, torch.bfloat16)]
    alone += [torch.tensor(math.pi, dtype=torch.float64), torch.ones(2**20 + 1), torch.ones(0, dtype=torch.int64)]
    found, copies = arrived({"alone": alone, "grids": ((2, 3),), "flag": None})
    torch.testing.assert_close(found.pop("alone"), alone, rtol=0, atol=0)
    assert (found, copies) == ({"grids": ((2, 3),), "flag": None}, len(alone))


def test_the_form_tells_all_but_the_values():
    forms = [
        Parcel(each).form()
        for each in ([torch.ones(2), 1], [torch.zeros(2), 1], [torch.ones(3), 1], [torch.ones(2), 2])
    ]
    assert [each == forms[0] for each in forms] == [True, True, False, False]

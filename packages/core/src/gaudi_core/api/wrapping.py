"""Changing a model's instance for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn


def around(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within it, `wrapper` gets each call of the module, with its `forward` first."""
    return set_on(module, "forward", update_wrapper(partial(wrapper, module.forward), module.forward, updated=()))


@contextmanager
def set_on(module: nn.Module, name: str, value: object) -> Iterator[None]:
    """On the instance, and only within it."""
    own = {key: each for key, each in vars(module).items() if key == name}
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        vars(module).update(own)

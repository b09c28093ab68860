"""Hiding from Dynamo the Python that stands for the bridge's C++."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SKIP = eval_frame._FrameAction.SKIP


def native(function: _Function) -> _Function:
    """After a graph break, Dynamo tries to compile each frame that an eager op opens. Not this one, nor any below."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    return function

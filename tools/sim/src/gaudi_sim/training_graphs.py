"""HPU graphs of a forward and a backward pass: `make_graphed_callables` and `ModuleCacher`."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gaudi_sim import streams
from gaudi_sim.graphs import SUBMODULES, HPUGraph, cache_key, graph, tensors_in
from gaudi_sim.recorder import recorder


class _CapturedPair:
    """The first call's tensors become the buffers of every later one."""

    def __init__(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], weights: Sequence[Tensor], allow_unused: bool
    ) -> None:
        self.inputs, self.weights = inputs, weights
        self.forward, self.backward = HPUGraph(), HPUGraph()
        with graph(self.forward, streams.default_stream()):
            self._structure = function(*inputs)
        self.outputs = tensors_in(self._structure)
        self.upstream = [torch.zeros_like(each) if each.requires_grad else None for each in self.outputs]
        sources = [each for each in (*inputs, *weights) if each.requires_grad]
        with graph(self.backward, streams.default_stream()):
            gradients = iter(
                torch.autograd.grad(
                    [each for each in self.outputs if each.requires_grad],
                    sources,
                    [each for each in self.upstream if each is not None],
                    allow_unused=allow_unused,
                    materialize_grads=allow_unused,
                )
            )
        self.gradients = [next(gradients) if each.requires_grad else None for each in (*inputs, *weights)]

    def __call__(self, *inputs: Tensor) -> Any:
        outputs = _Replay.apply(self, *inputs, *self.weights)  # type: ignore[no-untyped-call]
        return _with_tensors(self._structure, iter(outputs))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pair: _CapturedPair, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.pair = pair
        for buffer, tensor in zip(pair.inputs, inputs, strict=False):
            buffer.copy_(tensor)
        pair.forward.replay()
        return tuple(output.detach() for output in pair.outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        for buffer, gradient in zip(ctx.pair.upstream, upstream, strict=True):
            if buffer is not None:
                buffer.copy_(gradient)
        ctx.pair.backward.replay()
        # Not copies: a parameter without a gradient adopts the buffer, which the next replay overwrites.
        return None, *(None if each is None else each.detach() for each in ctx.pair.gradients)


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value`, with the next of `tensors` in place of each that `tensors_in` finds."""
    if isinstance(value, dict):
        rebuilt = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = _with_tensors(item, tensors)
        return rebuilt
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_with_tensors(item, tensors) for item in value)
    return next(tensors) if isinstance(value, Tensor) else value


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    warmups: int = 0,
    allow_unused_input: bool = False,
    asynchronous: bool = False,
    disable_tensor_cache: bool = False,
    dry_run: bool = False,
) -> Any:
    if isinstance(callables, tuple):
        pairs = zip(callables, sample_args, strict=True)
        return tuple(make_graphed_callables(each, args, warmups, allow_unused_input) for each, args in pairs)
    _require(all(isinstance(each, Tensor) for each in sample_args), "sample_args must be a tuple of tensors")
    if not isinstance(callables, nn.Module):
        return _CapturedPair(callables, sample_args, (), allow_unused_input)
    module = callables
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module in SUBMODULES
    _require(not hooks, "Modules must not have hooks registered, and in lazy mode every submodule has the bridge's")
    original, captured_mode = module.forward, module.training
    pair = _CapturedPair(original, sample_args, list(module.parameters()), allow_unused_input)
    vars(module)["forward"] = lambda *args: pair(*args) if module.training == captured_mode else original(*args)
    return module


class ModuleCacher:
    def __init__(self, max_graphs: int = 10) -> None:
        self._max_graphs = max_graphs
        self._pairs: dict[Hashable, _CapturedPair] = {}
        self._micro_batch = 0
        self._is_tracing = False
        self._uses: Counter[Hashable] | None = None
        self._favourites: list[Hashable] = []

    def __call__(
        self,
        model: nn.Module,
        use_lfu: bool = False,
        inplace: bool = True,
        allow_unused_input: bool = False,
        asynchronous: bool = False,
        have_grad_accumulation: bool = False,
        log_frequency: int = 100,
        verbose: bool = False,
        disable_tensor_cache: bool = False,
        dry_run: bool = False,
    ) -> nn.Module:
        self._model = model if inplace else copy.copy(model)
        self._original = model.forward
        self._use_lfu, self._allow_unused, self._accumulates = use_lfu, allow_unused_input, have_grad_accumulation
        parameters = inspect.signature(model.forward).parameters.values()
        for each in parameters:
            _require(each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL), f"Unsupported argument type: {each}")
            if each.kind == each.VAR_KEYWORD:
                print("[WARNING] Variable keyword arguments will not be supported.")
        self._defaults = {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}
        vars(self._model).update(
            forward=self._forward,
            orig_forward=self._original,
            set_iteration_count=self._set_iteration_count,
            capture_start=self._capture_start,
            capture_end=self._capture_end,
            is_hpugraph_tracing=lambda: self._is_tracing,
        )
        return self._model

    def _set_iteration_count(self, iter_num: int) -> None:
        self._micro_batch = iter_num

    def _capture_start(self) -> None:
        self._uses = Counter()

    def _capture_end(self) -> None:
        self._favourites = [key for key, _ in Counter(self._uses).most_common(self._max_graphs)]
        self._uses = None

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
        key = cache_key(arguments), self._accumulates and self._micro_batch == 0
        if self._use_lfu and self._uses is not None:
            self._uses[key] += 1
        elif self._model.training and torch.is_grad_enabled() and recorder.is_lazy:
            has_room = key in self._favourites if self._use_lfu else len(self._pairs) < self._max_graphs
            if key not in self._pairs and has_room:
                self._pairs[key] = self._capture(arguments)
            if key in self._pairs:
                return self._pairs[key](*tensors_in(arguments))
        return self._original(*args, **kwargs)

    def _capture(self, arguments: dict[str, Any]) -> _CapturedPair:
        is_parallel = isinstance(self._model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        _require(not is_parallel, "Apply ModuleCacher before DistributedDataParallel")
        self._is_tracing = True
        weights = list(self._model.parameters())
        pair = _CapturedPair(lambda *_: self._original(**arguments), tensors_in(arguments), weights, self._allow_unused)
        self._is_tracing = False
        return pair

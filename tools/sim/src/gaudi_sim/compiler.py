"""`torch.compile(backend="hpu_backend")`: Dynamo and AOTAutograd trace, and each graph then runs op by op."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
import torch._refs
import torch._subclasses.fake_impls
from torch._dynamo.backends.common import aot_autograd
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

from gaudi_sim.partition import count_launches
from gaudi_sim.rng import graph_seeds

_OPTIONS = (
    "keep_input_mutations",
    "use_eager_fallback",
    "force_static_compile",
    "enable_allreduce_graph_split",
    "use_graph_freezing",
)
_numbers = itertools.count()

# Past the limit a card would run the code op by op, and say little.
torch._dynamo.config.fail_on_recompile_limit_hit = True
# Tracing assumes that every result on an HPU is contiguous, but the CPU's kernels keep their input's strides.
for _module in (torch._refs, torch._subclasses.fake_impls):
    vars(_module)["is_noncontiguous_supported"] = lambda device: True


def _run_and_save_seed(op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    seed = torch.tensor(graph_seeds.next())
    return seed, _run_with_seed(seed, op, *args, **kwargs)


def _run_with_seed(seed: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    graph_seeds.given = int(seed)
    try:
        return op(*args, **kwargs)
    finally:
        graph_seeds.given = None


# What a `checkpoint` inside a compiled function makes of each op that torch knows to be random.
_SEEDED = {run_and_save_rng_state: _run_and_save_seed, run_with_rng_state: _run_with_seed}


def hpu_backend(
    graph: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Any:
    if "habana_frameworks.torch" not in sys.modules:
        raise RuntimeError("hpu_backend exists only once habana_frameworks.torch is loaded")
    from gaudi_sim.recorder import recorder

    if recorder.is_lazy:
        raise RuntimeError("hpu_backend needs PT_HPU_LAZY_MODE=0")
    if mode is not None:
        raise RuntimeError("hpu_backend takes no mode, only options")
    if unknown := set(options or {}) - set(_OPTIONS):
        raise RuntimeError(f"hpu_backend has no option {unknown.pop()!r}. It has {', '.join(_OPTIONS)}")

    def as_one_graph(traced: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        number, launches = next(_numbers), count_launches(traced.graph)
        for node in traced.graph.nodes:
            node.target = _SEEDED.get(node.target, node.target)
        traced.recompile()

        def run(arguments: list[Any]) -> Any:
            # The bridge compiles the graph again for each combination of its inputs' offsets.
            flavour = number, tuple(each.storage_offset() for each in arguments if isinstance(each, torch.Tensor))
            graph_seeds.running = flavour
            try:
                with recorder.compiled(flavour, launches):
                    return traced.forward(*arguments)
            finally:
                graph_seeds.running = None

        vars(run)["_boxed_call"] = True
        return run

    in_place = (options or {}).get("keep_input_mutations", True)
    backend = aot_autograd(fw_compiler=as_one_graph, bw_compiler=as_one_graph, keep_inference_input_mutations=in_place)
    return backend(graph, inputs)

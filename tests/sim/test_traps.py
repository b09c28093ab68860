"""The bridge's traps, each in a short script that uses none of our packages."""

import pytest

from tests.simulation import run_script, simulated, start_script

pytestmark = simulated

MASKS = """
    import torch
    from habana_frameworks.torch.hpex.kernels import FusedSDPA
    from torch.utils.checkpoint import checkpoint
    compiled = lambda function: torch.compile(function, backend="hpu_backend")
    recomputed = lambda function: lambda x: checkpoint(function, x, use_reentrant=False)
    ones = torch.ones(1, 1, 32, 8, device="hpu")
    for drop in (lambda x: torch.dropout(x, 0.5, True), lambda x: FusedSDPA.apply(ones, -ones, x, None, 0.5)):
        for function in (recomputed(compiled(drop)), compiled(recomputed(drop))):
            output = function(x := ones.clone().requires_grad_()).square().sum()
            print(torch.allclose(torch.autograd.grad(output, x)[0].sum(), 2 * output))  # as it is quadratic in x
"""


def test_only_dropout_that_is_recomputed_inside_a_compiled_graph_keeps_its_masks(tmp_path):
    assert run_script(tmp_path, MASKS, lazy=False).stdout.split() == ["False", "True", "False", "False"]


def test_only_manual_seed_rewinds_a_compiled_graph_and_offsets_compile_it_again(tmp_path):
    source = """
        import torch
        from habana_frameworks.torch.hpu.metrics import metric_localcontext
        draw, x = torch.compile(torch.rand_like, backend="hpu_backend"), torch.ones(3, 4, device="hpu")
        torch.manual_seed(0)
        states, first = (torch.get_rng_state(), torch.hpu.get_rng_state()), draw(x[0])
        torch.set_rng_state(states[0]), torch.hpu.set_rng_state(states[1])
        print(draw(x[0]).equal(first), (torch.manual_seed(0), draw(x[0]))[1].equal(first))
        with metric_localcontext("graph_compilation") as metric:
            [draw(row) for row in (*x, *x)]
        print(dict(metric.stats())["TotalNumber"])
    """
    assert run_script(tmp_path, source, lazy=False).stdout.split() == ["False", "True", "2"]


DOUBTFUL = """
    import torch, habana_frameworks.torch
    for index in ([0, 1], [0, 0], [0, 0, 0]):
        rows = torch.ones(2, device="hpu", requires_grad=True)
        rows.index_select(0, torch.tensor(index).to("hpu")).sum().backward()
        print(rows.grad.sum().item())
    for index in ([0, 1], [0, 0]):
        rows.scatter_add(0, torch.tensor(index).to("hpu"), rows)
    stored = torch.tensor([1.5]).to(torch.float8_e4m3fn).view(torch.uint8).to("hpu")
    print(stored.view(torch.float8_e4m3fn).float().item(), stored.view(torch.int8).item())
"""


@pytest.mark.parametrize(
    ("lazy", "printed", "repeats"), [(True, "2.0 1.0 3.0 60.0 60", 1), (False, "2.0 2.0 3.0 1.5 60", 2)]
)
def test_repeated_indices_and_fp8_views_are_doubted_and_go_wrong_in_lazy_mode(tmp_path, lazy, printed, repeats):
    run = start_script(tmp_path, DOUBTFUL, lazy=lazy).result()
    assert run.stdout.split() == printed.split()
    found = [(each["cause"][:11], each["where"].rpartition(":")[2], each["count"]) for each in run.report["doubts"]]
    assert found == [("index_add w", "5", repeats), ("scatter_add", "8", 1), ("a view of t", "10", 1)]
    assert "script.py:5  (index_add with a repeated index" in run.stderr

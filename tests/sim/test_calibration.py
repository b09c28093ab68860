"""Scripts whose graphs and syncs can be counted by hand."""

import pytest

from tests.simulation import run_script, simulated, static_faults

pytestmark = simulated

# Each expression is one step. Tensors arrive by copies and the optimizer has no gradient, so neither adds a graph.
STEPS = """
    import contextlib, sys, torch
    import habana_frameworks.torch.core as htcore

    def ones(size, dtype=torch.float32):
        return torch.ones(size, dtype=dtype).to("hpu")

    if "compiled" in str(sys.argv):
        compiled = torch.compile(lambda x: x.sin().cos() + 1, backend="hpu_backend", dynamic=False)
    a, b = ones(4), ones(4)
    optimizer = torch.optim.SGD([a], 0.1)
    torch.optim.SGD([b], 0.1).step()  # as a self-check's would
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)  # never returns, so it is no step
    for expression in sys.argv[1:]:
        eval(expression)
        htcore.mark_step()
        optimizer.step()
    a.tanh().cpu()
"""


def assert_counts(folder, cases, **options):
    run = run_script(folder, STEPS, *(expression for expression, *_ in cases), **options)
    assert [(case[0], *step.values()) for case, step in zip(cases, run.report["steps"], strict=True)] == cases
    assert list(run.report["steps"][0]) == ["new_graphs", "host_syncs"]
    assert run.report["after_last_step"] == {"new_graphs": 1, "host_syncs": 1}


def test_lazy_mode(tmp_path):
    cases = [
        ("ones(4).sin().cos()", 1, 0),
        ("b.sin().cos()", 0, 0),  # other values
        ("ones(5).sin().cos()", 1, 0),  # another shape
        ("ones(4, torch.bfloat16).sin().cos()", 1, 0),  # another dtype
        ("a.sin(), a.cos()", 1, 0),  # the same ops with another data flow
        ("a.sin(), htcore.mark_step(), a.cos()", 2, 0),
        ("a * 2 + 3", 1, 0),
        ("a * 4 + 5", 0, 0),  # these numbers become tensors
        ("a.clamp(min=-1)", 1, 0),
        ("a.clamp(min=-2)", 1, 0),  # this one is baked in
        ("a[:2].exp()", 1, 0),
        ("a[2:].exp()", 1, 0),  # and so are slice bounds
        ("a.sum().item(), a.mean().item()", 2, 2),
        ("a.sum().item()", 0, 1),
        ("a[(torch.arange(4) < 1).to('hpu')].neg()", 2, 1),
        ("a[(torch.arange(4) < 2).to('hpu')].neg()", 1, 1),  # the count is a new shape downstream
        ("a.sin(), a.unique_consecutive(), a.cos()", 0, 1),  # a fallback cuts the graph in two known ones
    ]
    assert_counts(tmp_path, cases)


def test_a_size_limit_cuts_lazy_graphs(tmp_path):
    assert_counts(tmp_path, [("a.sin().cos().exp().log().neg()", 3, 0)], PT_HPU_MAX_COMPOUND_OP_SIZE="2")


def test_eager_and_compile_mode(tmp_path):
    cases = [
        ("a.sin().cos()", 2, 0),
        ("a.cos().sin()", 0, 0),
        ("ones(5).sin().sum().item()", 2, 1),
        ("compiled(a)", 1, 0),
        ("compiled(b)", 0, 0),
        ("compiled(ones(9))", 1, 0),
    ]
    assert_counts(tmp_path, cases, lazy=False)


def test_reaching_the_recompile_limit_fails(tmp_path):
    run = run_script(tmp_path, STEPS, "[compiled(ones(size)) for size in range(2, 12)]", lazy=False, code=1)
    assert "RecompileLimit" in run.stderr


PLAIN_LOOP = """
    import sys, torch
    import habana_frameworks.torch.core as htcore
    from habana_frameworks.torch.hpex.optimizers import FusedAdamW

    model = torch.nn.Linear(4, 4).to("hpu")
    optimizer = (FusedAdamW if "fused" in sys.argv else torch.optim.AdamW)(model.parameters())
    for step in range(8):
        loss = model(torch.ones(2 + step // 4, 4).to("hpu")).sum()
        loss.backward()
        "unmarked" in sys.argv or htcore.mark_step()
        step == 6 and print(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        htcore.mark_step()
"""


def test_a_plain_loop_and_the_lines_in_its_summary(tmp_path):
    run = run_script(tmp_path, PLAIN_LOOP, "fused")
    assert run.each_step("new_graphs") == [2, 0, 0, 0, 1, 0, 0, 0]
    assert run.each_step("host_syncs") == [0, 0, 0, 0, 0, 0, 1, 0]
    assert "Graphs compiled: 3 (3 in steps 1, 5)" in run.stderr
    assert "script.py:9  (addmm)\n          loss = model(" in run.stderr
    assert "script.py:12  (reading a value)" in run.stderr


@pytest.mark.parametrize("marks", ["marked", "unmarked"])
def test_torchs_adamw_compiles_in_every_step_and_a_missing_mark_step_shows(tmp_path, marks):
    run = run_script(tmp_path, PLAIN_LOOP, marks)
    assert all(run.each_step("new_graphs")[1:])
    assert (
        ("a mark_step is missing" in static_faults(run)) == ("Missing mark_step" in run.stderr) == (marks == "unmarked")
    )


@pytest.mark.thorough
def test_stock_wav2vec2_waits_and_keeps_compiling(tmp_path):
    source = """
        import torch, transformers
        import habana_frameworks.torch.core as htcore
        from habana_frameworks.torch.hpex.optimizers import FusedAdamW
        from tests.support import tiny_config

        transformers.set_seed(0)
        model = transformers.Wav2Vec2ForSequenceClassification(tiny_config()).to("hpu").train()
        optimizer = FusedAdamW(model.parameters())
        for step in range(30):
            lengths = torch.randint(4000, 12000, (4, 1))
            mask = (torch.arange(lengths.max()) < lengths).long()
            batch = {"input_values": torch.randn(mask.shape), "attention_mask": mask, "labels": torch.randint(2, (4,))}
            model(**{name: tensor.to("hpu") for name, tensor in batch.items()}).loss.backward()
            htcore.mark_step()
            optimizer.step()
            optimizer.zero_grad()
    """
    run = run_script(tmp_path, source)
    assert min(run.each_step("host_syncs")) >= 3
    assert all(run.each_step("new_graphs")[10:30])
    assert "modeling_wav2vec2.py" in run.stderr


def test_ops_flops_and_copied_bytes_are_counted(tmp_path):
    source = """
        import torch, habana_frameworks.torch.core as core
        from habana_frameworks.torch.hpex.kernels import FusedSDPA
        weight = torch.ones(4, 3, 5, device="hpu", requires_grad=True)
        matrix, heads = torch.ones(6, 7, device="hpu"), torch.ones(2, 3, 8, 16, device="hpu")
        optimizer = torch.optim.SGD([torch.ones(1, device="hpu")])  # without a gradient, it only ends a step
        cases = [
            lambda: None,
            lambda: (matrix @ matrix.t()).relu(),
            lambda: torch.conv1d(torch.ones(2, 3, 14).to("hpu"), weight).sum().backward(),
            lambda: FusedSDPA.apply(heads, heads, heads),
        ]
        for case in cases:
            case(), core.mark_step(), optimizer.step(), core.mark_step()
    """
    _, product, convolution, attention = run_script(tmp_path, source).report["work"]
    assert {key: count for key, count in product.items() if count} == {
        "launches": 1,
        "ops": 2,
        "matrix_flops": 2 * 6 * 7 * 6,
    }
    assert (convolution["matrix_flops"], convolution["bytes_to_device"]) == (
        2 * 2 * (2 * 4 * 10) * 3 * 5,
        4 * 2 * 3 * 14,
    )
    assert attention["matrix_flops"] == 2 * 2 * (2 * 3 * 8 * 8) * 16


@pytest.mark.parametrize("lazy", [False, True])
def test_launches_and_copies_are_counted(tmp_path, lazy):
    source = """
        import sys, torch, habana_frameworks.torch.core as core
        from habana_frameworks.torch.hpex.kernels import FusedSDPA
        from habana_frameworks.torch.hpex.normalization import FusedClipNorm
        from habana_frameworks.torch.hpex.optimizers import FusedAdamW
        a, b, c = (torch.ones(4, device="hpu") for _ in range(3))
        heads = torch.ones(2, 3, 8, 16, device="hpu")
        a.grad, b.grad = a.clone(), b.clone()
        adamw, clipper = FusedAdamW([{"params": [a]}, {"params": [b]}]), FusedClipNorm([a, b], 1.0)
        adamw.step()
        optimizer = torch.optim.SGD([c])  # without a gradient, it only ends a step
        compile = lambda function: torch.compile(function, backend="hpu_backend", dynamic=False)
        for expression in ["0", *sys.argv[1:]]:
            eval(expression), core.mark_step(), optimizer.step()
    """
    # Launches, copies, those that block, and bytes copied on the device.
    cases = {
        "a.sin().view(2, 2).cos(), torch.empty_like(a)": (1 if lazy else 2, 0, 0, 0),
        "torch.ones(3).to('hpu'), c.copy_(torch.ones(4), non_blocking=True)": (0, 2, 1, 0),
        "torch.cat([a, b]).bfloat16()": (1 if lazy else 2, 0, 0, 32 + 16),
        "torch._foreach_add([a, b], 1)": (1, 0, 0, 0),
        "torch._foreach_norm([a, b])": (1 if lazy else 2, 0, 0, 0),  # the bridge lacks this one
        "clipper.clip_norm([a, b])": (1, not lazy, not lazy, 0),
        "adamw.step()": (2, 4, 0, 0),
    }
    if not lazy:
        cases["compile(lambda x: x.sin().cos())(a)"] = (1, 0, 0, 0)
        cases["compile(lambda x: x.sin().mul_(2).add_(c.exp_()))(a)"] = (1, 0, 0, 16)
        cases["compile(lambda x: x.sin().digamma().cos() + x.exp())(a)"] = (3, 0, 0, 0)
        cases["compile(lambda x: x.digamma().cos() + x.i0())(a)"] = (3, 0, 0, 0)
        attend = "lambda x: FusedSDPA.apply(*[x.sin()] * 3).cos()"
        cases[f"compile({attend})(heads)"] = (1, 0, 0, 0)
        cases[f"torch.compile({attend}, backend='hpu_backend', dynamic=True)(heads)"] = (3, 0, 0, 0)
    work = run_script(tmp_path, source, *cases, lazy=lazy).report["work"][1:]
    keys = "launches", "copies", "blocking_copies", "bytes_copied_on_device"
    assert {case: tuple(step[key] for key in keys) for case, step in zip(cases, work, strict=True)} == cases

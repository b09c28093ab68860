"""The launcher, start-up, and the suites that run with the bridge in their own process."""

import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import ROOT, Running, run_script, simulated, start_script
from tests.support import thorough

pytestmark = simulated


@pytest.mark.parametrize(
    ("suite", "card", "lazy", "chosen"),
    [
        ("inside", "gaudi2", "1", "test"),
        ("inside", "gaudi3", "0", "test"),
        ("test-card", "gaudi2", "1", "(lora or trainer)"),
        thorough("test-card", "gaudi2", "1", "test"),
        thorough("test-card", "gaudi3", "0", "test"),
    ],
)
def test_the_suites_on_the_device_pass_in_both_modes(tmp_path, suite, card, lazy, chosen):
    options, venv = (
        ["-q", "-rs", "-k", chosen, "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tmp'}"],
        Path(sys.executable).parents[1],
    )
    command = [sys.executable, "-m", "pytest", *options, ROOT / "tests" / "sim" / "inside"]
    if suite == "test-card":
        command = ["make", "--silent", "-C", ROOT, "-o", venv / "dev.stamp", suite, f"VENV={venv}", f"LAZY={lazy}"]
        command.append(f"ARGS={shlex.join(options)}")
    lines = Running(tmp_path, command, card, cold=True, PT_HPU_LAZY_MODE=lazy).result().stdout.splitlines()
    assert " passed" in lines[-1]
    other_mode = "needs compile mode" if lazy == "1" else "need lazy mode"
    assert all(line.endswith(other_mode) for line in lines if line.startswith("SKIPPED"))


def test_the_bridge_exists_only_inside_a_run_and_its_children(tmp_path):
    assert importlib.util.find_spec("habana_frameworks") is None
    source = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import torch; print(torch.ones(2, device='hpu').sum().item())"])
        sys.exit(7)
    """
    run = run_script(tmp_path, source, lazy=False, code=7, cold=True)
    assert (run.stdout, run.report["host_syncs"], run.report["steps"]) == ("2.0\n", 1, [])


@pytest.mark.parametrize("words", [[], ["--", "no-such-program"], ["--report", "no/such/folder/r.json", "--", "true"]])
def test_a_mistake_ends_with_code_2(words):
    result = subprocess.run([sys.executable, "-m", "gaudi_sim", *words], capture_output=True, text=True)
    assert result.returncode == 2
    assert "gaudi-sim: error:" in result.stderr


def test_mode_and_lists_are_read_once_and_only_eager_mode_autoloads(tmp_path):
    source = """
        import os, sys, torch
        print("habana_frameworks.torch" in sys.modules)
        open("ops.txt", "w").write("gelu\\nmm\\r\\naten::mul\\n")
        os.environ["PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"] = "ops.txt"
        import habana_frameworks.torch as htorch
        os.environ["PT_HPU_LAZY_MODE"] = "1" if os.environ["PT_HPU_LAZY_MODE"] == "0" else "0"
        x = torch.ones(2, 2, device="hpu")
        with torch.autocast("hpu", torch.bfloat16):
            results = torch.nn.functional.gelu(x), x.mm(x), x * x
        print(htorch.utils.internal.is_lazy(), *(each.element_size() for each in results))
    """
    lazy, eager = (start_script(tmp_path / str(mode), source, lazy=mode, cold=True) for mode in (True, False))
    assert lazy.result().stdout == "False\nTrue 2 4 4\n"
    assert eager.result().stdout == "True\nFalse 4 2 2\n"


@pytest.mark.thorough
def test_ddp_over_hccl_averages_gradients_and_reports_rank_0(tmp_path):
    (tmp_path / "script.py").write_text("""
import pytest, torch, torch.distributed as dist
import habana_frameworks.torch.core as htcore

dist.init_process_group("hccl", device_id=torch.device("hpu"))
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to("hpu"), gradient_as_bucket_view=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.full((2,), 1.0 + 2 * rank).to("hpu")).sum().backward()
    htcore.mark_step()
    assert rank == 0 or model.module.weight.grad.tolist() == [[2, 2]]
    optimizer.step()
    htcore.mark_step()

x = torch.tensor([rank + 1.0]).to("hpu")
gathered = [torch.empty_like(x) for _ in range(2)]
dist.all_gather(gathered, x)
assert [each.item() for each in gathered] == [1, 2]
narrow = x.to(torch.float8_e4m3fn)
dist.broadcast(narrow, 1)
assert narrow.float().item() == 2
dist.barrier()
with pytest.raises(RuntimeError, match="AVG"):
    dist.all_reduce(x, dist.ReduceOp.AVG)
with pytest.raises(RuntimeError, match="cpu"):
    dist.all_reduce(x.cpu())
with pytest.raises(RuntimeError, match="collective nonSFG is not supported during hpu graph capturing"):
    torch.hpu.wrap_in_hpu_graph_func(dist.all_reduce)(x)
dist.destroy_process_group()
""")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = Running(tmp_path, [*launcher, "--nproc-per-node=2", "script.py"], cold=True, PT_HPU_LAZY_MODE="1").result()
    assert run.report["rank"] == 0
    assert run.each_step("host_syncs")[2:] == [0]  # rank 1 reads in every step

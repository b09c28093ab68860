"""A Gaudi config's op lists, in a script that has loaded the bridge before it reads them."""

import json

import pytest

from tests.simulation import simulated, start_script
from tests.support import thorough

pytestmark = simulated

SCRIPT = """
import json, sys
import gaudi_core
from gaudi_core.runtime.start import start_runtime

config = gaudi_core.GaudiConfig(autocast_bf16_ops=["linear", "exp", "group_norm"], autocast_fp32_ops=["mm", "sin"])
if sys.argv[1] == "early":
    gaudi_core.configure(config)
import torch
import habana_frameworks.torch.core
from torch.nn import functional

runtime = start_runtime(gaudi_core.GaudiTrainingArguments(use_habana=True, bf16=True), config)

def ops(wide):
    narrow = wide.bfloat16()
    with runtime.autocast():
        return {
            "linear": functional.linear(wide, wide), "exp": wide.exp(), "mm": torch.mm(narrow, narrow),
            "sin": narrow.sin(), "layer_norm": functional.layer_norm(wide, (4,)), "log": narrow.log(),
            "group_norm": functional.group_norm(wide, 2, wide[0], wide[1]),
        }

wide = (torch.arange(1.0, 17.0).view(4, 4) / 7).to("hpu").requires_grad_()
results = runtime.as_one_launch(ops)(wide)
sum(each.float().sum() for each in results.values()).backward()
results["gradient"] = wide.grad
print(json.dumps({name: [str(each.dtype), each.tolist()] for name, each in results.items()}))
"""


@pytest.mark.parametrize("lazy", [False, thorough(True)])
def test_they_give_what_the_bridge_gives_when_it_reads_them_itself(lazy, tmp_path):
    runs = [start_script(tmp_path / when, SCRIPT, when, lazy=lazy) for when in ("early", "late")]
    early, late = (run.result() for run in runs)
    assert ["followed from Python" in each.stderr for each in (early, late)] == [False, True]
    results = json.loads(late.stdout)
    assert results == json.loads(early.stdout)
    narrow = [name for name, (dtype, _) in results.items() if dtype == "torch.bfloat16"]
    assert narrow == ["linear", "exp", "log", "group_norm"]

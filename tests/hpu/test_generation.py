"""`GaudiSeq2SeqTrainer` on the simulated Gaudi."""

import json

import pytest

from tests.simulation import run_script, simulated
from tests.support import thorough

pytestmark = simulated

SCRIPT = """
import json, sys
import habana_frameworks.torch.core
from habana_frameworks.torch.hpu.metrics import metric_global
from gaudi_core import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments
from tests.text_models import two_sided_job

keywords, on_cpu = two_sided_job(sys.argv[1]), two_sided_job(sys.argv[1])["model"].eval()
rows = keywords["eval_dataset"][:4]
batch = keywords["data_collator"](rows)
args = GaudiSeq2SeqTrainingArguments(use_habana=True, predict_with_generate=True, report_to="none")
trainer = GaudiSeq2SeqTrainer(args=args, **keywords)
graphs = []
for length in (6, 6, 26):
    options = {"min_length": length, "max_length": length, "num_beams": 2, "no_repeat_ngram_size": 2}
    expected = on_cpu.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options)
    assert trainer.predict(rows, **options).predictions[:, :length].tolist() == expected.tolist()
    graphs.append(dict(metric_global("graph_compilation").stats())["TotalNumber"])
print(json.dumps(graphs))
"""


@pytest.mark.parametrize(
    ("kind", "lazy"), [("bart", True), thorough("t5", True), thorough("t5", False), thorough("bart", False)]
)
def test_beams_find_the_cpus_tokens_and_a_longer_text_takes_no_more_graphs(kind, lazy, tmp_path):
    simulation = run_script(tmp_path, SCRIPT, kind, lazy=lazy)
    first, second, longer = json.loads(simulation.stdout.splitlines()[-1])
    assert second - first <= 1
    assert longer - second <= (5 if lazy else first)
    assert "in place of" not in simulation.stderr
    assert (simulation.report["cpu_fallbacks"], simulation.report["doubts"]) == (0, [])

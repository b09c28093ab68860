"""optimum-habana's example scripts, from the checkout that EXAMPLES names. See `make test-examples`."""

import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import transformers

from tests.examples.edits import migrated
from tests.examples.jobs import JOBS
from tests.simulation import ROOT, Running, simulated
from tests.support import Output

EXAMPLES = os.environ.get("EXAMPLES")
pytestmark = [*simulated, pytest.mark.skipif(not EXAMPLES, reason="EXAMPLES names no checkout of optimum-habana")]

MODES = {
    "compile": (["--torch_compile", "--torch_compile_backend=hpu_backend"], {}),
    "lazy": (["--use_lazy_mode", "--use_hpu_graphs_for_inference"], {"PT_HPU_LAZY_MODE": "1"}),
}
FLAGS = """--use_habana --bf16 --gaudi_config_name=gaudi_config.json --model_name_or_path=model --output_dir=out
--do_train --do_eval --max_steps=24 --logging_steps=8 --save_steps=16 --learning_rate=3e-3 --report_to=none
--per_device_train_batch_size=4 --per_device_eval_batch_size=4 --throughput_warmup_steps=2"""


def copy_script(name, folder):
    root = Path(EXAMPLES)
    script = (root / "examples" if (root / "examples").is_dir() else root) / name
    assert script.is_file(), f"EXAMPLES has no {name}"
    for file in script.parent.glob("*.py"):
        (folder / file.name).write_text(migrated(file.read_text("utf-8")), "utf-8")
    return script.name


def write_stand_ins(folder, metric):
    """For what the scripts would download: a Gaudi config, a metric, and NLTK's sentence splitter, untrained."""
    (folder / "gaudi_config.json").write_text('{"use_fused_adam": true, "use_fused_clip_norm": true}')
    (folder / metric).mkdir()
    shutil.copy(Path(__file__).with_name("metric.py"), folder / metric / f"{metric}.py")
    for name in ("punkt_tab", "tokenizers/punkt", "tokenizers/punkt_tab/english"):
        (last := folder / "nltk_data" / name).mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (last / name).touch()
    return {"NLTK_DATA": str(folder / "nltk_data"), "HF_HOME": str(folder / "cache"), "HF_EVALUATE_OFFLINE": "1"}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("job", JOBS, ids=lambda job: Path(job.script).stem)
def test_it_trains_evaluates_and_saves(job, mode, tmp_path, monkeypatch):
    flags, variables = MODES[mode]
    command = [sys.executable, copy_script(job.script, tmp_path), *FLAGS.split(), *flags, *job.write(tmp_path)]
    paths = os.pathsep.join(filter(None, [os.environ.get("EXAMPLES_NEED"), os.environ.get("PYTHONPATH"), str(ROOT)]))
    variables = variables | write_stand_ins(tmp_path, job.metric) | {"PYTHONPATH": paths, "GAUDI_SKIP_STEP_CHECK": "0"}
    report = Running(tmp_path, command, cold=True, **variables).result().report

    assert report["mode"] == mode
    assert report["missing_mark_steps"] == []
    output = Output(tmp_path / "out")
    results = output.results
    assert 0 <= results[f"eval_{job.metric}"] <= 100
    assert math.isfinite(results.get("eval_loss", results["train_loss"]))
    assert 16 in output.checkpoints

    # run_clm.py and run_lora_clm.py save their model as a last checkpoint.
    saved = output if any(output.path.glob("*model.safetensors")) else Output(output.path / "checkpoint-24")
    losses = Output(output.path / "checkpoint-24" if 24 in output.checkpoints else output.path).logged("loss")
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    monkeypatch.chdir(tmp_path)  # an adapter names its base as the script did
    _, loading = getattr(transformers, job.loader).from_pretrained(saved.path, output_loading_info=True)
    assert not loading["missing_keys"]

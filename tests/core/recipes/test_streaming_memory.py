"""A streamed run's memory does not grow with its rows."""

import json
import re
import sys

import pytest

from tests.launching import run
from tests.llamas import WORDS
from tests.support import Output

BATCH = 500
# Not by getrusage, whose peak includes that of the process which started this one.
DRIVER = "import sys; from gaudi_llm.cli import main; assert not main(); print(open('/proc/self/status').read())"


def train_through(rows, model, folder):
    """The peak memory of one pass over so many rows, in kB. One row in a hundred is faulty."""
    folder.mkdir(parents=True)
    with (folder / "rows.jsonl").open("w") as file:
        for row in range(rows):
            text = " ".join(WORDS[(row + each) % len(WORDS)] for each in range(2 + row % 4))
            print(json.dumps({"text": text if row % 100 else None}), file=file)
    words = [sys.executable, "-c", DRIVER, "lora", f"--model_name={model}", "--train_file=rows.jsonl", "--do_train"]
    words += ["--streaming", "--skip_bad_samples", "--device=cpu", "--report_to=none", "--output_dir=out"]
    words += [f"--per_device_train_batch_size={BATCH}", f"--max_steps={rows * 99 // 100 // BATCH}"]
    status = run(words, folder).stdout
    results = Output(folder / "out").results
    assert (results["train_samples"], results["skipped_samples"]) == (rows * 99 // 100, rows // 100)
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1])


@pytest.mark.slow
@pytest.mark.thorough
def test_a_million_rows_take_the_memory_of_a_tenth(tiny_llama, tmp_path):
    few, many = (train_through(rows, tiny_llama, tmp_path / str(rows)) for rows in (100_000, 1_000_000))
    assert many <= 1.1 * few

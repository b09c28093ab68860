"""What each recipe may cost on the simulated Gaudi, in counts that no clock affects. `make budgets` rewrites them."""

import json
import sys
import tempfile
from pathlib import Path

from tests import llamas, pictures, support
from tests.simulation import DRIVER, Running

FILE = Path(__file__).with_suffix(".json")
_SETTLED = slice(2, None)  # the first steps also hold the start-up
_FLAGS = "--use_habana --use_lazy_mode --bf16 --do_train --max_steps=8 --save_strategy=no --report_to=none"
_FLAGS += " --skip_step_check"  # which a machine pays for once


def write_jobs(folder):
    """Each recipe's package and words."""
    audio = ["--model_name_or_path", support.write_model(folder / "wav2vec2"), "--train_dir"]
    images = ["--train_dir", pictures.write_images(folder / "images", per_class=8, seed=0), "--model_name_or_path"]
    text = ["--train_file", llamas.write_rows(folder / "rows.json", llamas.make_rows(32, seed=0))]
    lora = ["lora", "--model_name_or_path", llamas.write_llama(folder / "llama"), *text, "--train_on_inputs=False"]
    vit, swin = (pictures.write_classifier(folder / each, pictures.make_classifier(each)) for each in ("vit", "swin"))
    return {
        "classify": ("audio", ["classify", *audio, support.write_sounds(folder / "sounds", per_class=8, seed=0)]),
        "asr": ("audio", ["asr", *audio, support.write_speech(folder / "speech", rows=24, seed=0)]),
        "vit": ("vision", ["classify", *images, vit]),
        "swin": ("vision", ["classify", *images, swin]),
        "lora": ("llm", lora),
        "lora-fp8": ("llm", [*lora, "--fp8"]),
    }


def measure(job, folder, patch=""):
    package, words = job
    command = [sys.executable, "-c", DRIVER.format(package=package, patch=patch), *words, *_FLAGS.split()]
    report = Running(folder, command).result().report
    steps = report["work"][_SETTLED]
    per_step = {f"{key}_per_step": sum(step[key] for step in steps) // len(steps) for key in steps[0]}
    return {"graphs": report["graphs"], "host_syncs": report["host_syncs"], **per_step}


def exceeded(name, counts):
    budget = json.loads(FILE.read_text())[name]
    return [key for key in budget if counts[key] > budget[key]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jobs = write_jobs(Path(scratch))
        budgets = {name: measure(job, Path(scratch, f"run-{name}")) for name, job in jobs.items()}
    FILE.write_text(json.dumps(budgets, indent=2) + "\n")

"""What each recipe may cost on the simulated Gaudi, in counts that no clock affects. `make budgets` rewrites them."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench import sim
from tests import llamas, pictures, support
from tests.simulation import DRIVER, Running

FILE = Path(__file__).with_suffix(".json")
DEEP = [f"{name}, real depth, {mode}" for mode in ("compile", "lazy") for name in sim.TITLES]
_FLAGS = "--use_habana --use_lazy_mode --bf16 --do_train --max_steps=8 --save_strategy=no --report_to=none"
_FLAGS += " --logging_steps=500"  # the steps of a long run: a short one would log after each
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
    return _counts(Running(folder, command).result().report)


def measure_deep(key, folder):
    """A job of `make bench-sim`, shortened to one shape."""
    name, _, mode = key.split(", ")
    words = sim.our_command(replace(sim.write_job(name, folder / "job"), steps=3), mode)
    return _counts(
        Running(folder, [sys.executable, *words, "--max_shapes=1", "--max_train_samples=48"]).result().report
    )


def _counts(report):
    per_step = {f"{key}_per_step": int(count) for key, count in sim.per_update(report).items()}
    return {"graphs": report["graphs"], "host_syncs": report["host_syncs"], **per_step}


def exceeded(name, counts):
    budget = json.loads(FILE.read_text())[name]
    return [key for key in budget if counts[key] > budget[key]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        jobs = write_jobs(Path(scratch))
        budgets = {name: measure(job, Path(scratch, f"run-{name}")) for name, job in jobs.items()}
        budgets |= {key: measure_deep(key, Path(scratch, key)) for key in DEEP}
    FILE.write_text(json.dumps(budgets, indent=2) + "\n")

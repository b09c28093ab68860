"""Time to the first step, and peak memory, as the data grows. The models are tiny, so the data's own cost shows."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

_CLASSES = ("a", "b")
_FILES_PER_SOURCE = 20_000  # file systems limit the hard links to one file


def write_data(kind: str, folder: Path, rows: int) -> list[str]:
    """Returns the flags that name it. A clip lasts 2 s, an image is 256 pixels square, and a text has 100 words."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    if kind == "llm":
        texts = (" ".join(map(str, rng.integers(0, 1000, 100))) for _ in range(rows))
        (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return ["--train_file", str(folder / "rows.jsonl")]
    for label in _CLASSES:
        (folder / label).mkdir()
    for row in range(rows):
        path = folder / _CLASSES[row % 2] / f"{row}.{'wav' if kind == 'audio' else 'jpg'}"
        if row % _FILES_PER_SOURCE == 0:
            source = path
            if kind == "audio":
                soundfile.write(path, rng.uniform(-0.5, 0.5, 32_000), 16_000)
            else:
                Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize((256, 256)).save(path)
        else:
            path.hardlink_to(source)
    return ["--train_dir", str(folder)]


def one_step(kind: str, model: str, data: list[str], output: Path) -> tuple[float, float]:
    """Seconds and peak GB of a whole process that makes one update."""
    words = [sys.executable, "-m", f"gaudi_{kind}", "lora" if kind == "llm" else "classify", *data, "--do_train"]
    words += ["--model_name_or_path", model, "--max_steps=1", "--save_strategy=no", "--report_to=none"]
    words += ["--ignore_mismatched_sizes"] * (kind != "llm") + ["--device=cpu", f"--output_dir={output}"]
    started = time.perf_counter()
    variables = os.environ | {"XDG_CACHE_HOME": str(output.with_name("cache"))}
    process = os.posix_spawn(sys.executable, words, variables, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(process, 0)
    if status:
        sys.exit(f"gaudi-{kind} failed; its messages are above.")
    return time.perf_counter() - started, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.scale", description=__doc__)
    for kind in ("audio", "vision", "llm"):
        parser.add_argument(f"--{kind}", metavar="MODEL", help=f"a small model for gaudi-{kind}")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000, 100_000])
    args = parser.parse_args()
    for kind in (kind for kind in ("audio", "vision", "llm") if getattr(args, kind)):
        for rows in args.rows:
            with tempfile.TemporaryDirectory() as scratch:
                data = write_data(kind, Path(scratch, "data"), rows)
                (seconds, peak), (again, _) = (
                    one_step(kind, getattr(args, kind), data, Path(scratch, name)) for name in ("first", "second")
                )
            print(
                f"{kind:<8}{rows:>9} rows{seconds:>8.1f} s{peak:>7.2f} GB, and a second run{again:>6.1f} s", flush=True
            )


if __name__ == "__main__":
    main()

"""Limits, secrets, remote code, and users' text in what we print and write."""

import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import soundfile

from gaudi_core.common.console import say
from gaudi_core.config.arguments import ModelArguments
from tests import warm
from tests.launching import environment
from tests.llamas import write_llama, write_rows

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from gaudi_{}.cli import main
sys.exit(main(sys.argv[1:]))
"""


def write_sparse(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)


def write_vast_png(path):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(999))]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_long_wav(path):
    size = 7 * 3600 * 32_000
    header = b"RIFF" + struct.pack(
        "<I8sIHHIIHH4sI", size + 36, b"WAVEfmt ", 16, 1, 1, 16_000, 32_000, 2, 16, b"data", size
    )
    write_sparse(path, header, size + 44)


PAST_A_LIMIT = {
    "vast.png": (write_vast_png, "3,600,000,000 pixels"),
    "heavy.png": (lambda path: write_sparse(path, b"", 6 << 30), "larger than 1 GB"),
    "long.wav": (write_long_wav, "over 6 hours"),
    "slow.wav": (lambda path: soundfile.write(path, np.zeros(20_000), 1), "sample rate is 1 Hz"),
    "line.csv": (lambda path: write_sparse(path, b"text\n", 6 << 30), "line of over 16 MB"),
    "line.json": (lambda path: write_sparse(path, b"[", 6 << 30), "line of over 1024 MB"),
    "cell.json": (lambda path: write_rows(path, [{"text": "a " * 9_000_000}]), "over 16,777,216 characters"),
    "deep.jsonl": (lambda path: path.write_text('{"text": "a"}\n' + '{"text":' * 500_000), "nested too deeply"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_an_input_past_a_limit_is_refused_in_4_gb_and_a_few_cpu_seconds(
    tiny_model, tiny_vit, tiny_llama, tmp_path, name
):
    write, message = PAST_A_LIMIT[name]
    write(tmp_path / name)
    (tmp_path / "rows.csv").write_text(f"file,label\n{name},a\n{name},b\n")
    recipes = {
        "png": ("vision", "classify", tiny_vit, "rows.csv"),
        "wav": ("audio", "classify", tiny_model, "rows.csv"),
    }
    package, command, model, table = recipes.get(name[-3:], ("llm", "lora", tiny_llama, name))
    words = [sys.executable, "-c", CAPPED.format(package), command, f"--model_name_or_path={model}", "--do_train"]
    words += [f"--train_file={table}", "--device=cpu"]
    result = subprocess.run(warm.command(words), cwd=tmp_path, env=environment(), capture_output=True, text=True)
    (tmp_path / name).unlink()
    assert result.returncode == 2, result.stderr
    assert message in result.stderr


def test_users_text_stays_text_in_the_console_and_in_tables(classify_images, images, tmp_path, capsys):
    labels = {"red": "=1+1", "green": "@[bold]x", "blue": "b"}
    rows = [{"image": str(path), "label": labels[path.parent.name]} for path in sorted(images.glob("test/*/*"))]
    rows.append({"image": "\x1b[2J[red]\u202e.jpg", "label": "b"})
    write_rows(tmp_path / "rows.json", rows)
    data = [f"--{split}_file={tmp_path / 'rows.json'}" for split in ("train", "validation")]
    output = classify_images("--do_train", "--do_eval", "--max_steps=1", "--skip_bad_samples", *data, data=False)
    assert r"\x1b[2J[red]\u202e.jpg" in capsys.readouterr().err
    assert [row["label"] for row in output.table("eval_per_class.csv")] == ["'=1+1", "'@[bold]x", "b"]
    assert list(output.table("eval_confusion.csv")[0])[1:] == ["'=1+1", "'@[bold]x", "b"]
    assert list(output.json("config.json")["id2label"].values()) == ["=1+1", "@[bold]x", "b"]


def test_a_token_is_never_shown(lora, capsys):
    arguments = ModelArguments(model_name_or_path="a", token="my-own-secret\n")
    say("Illegal header value b'Bearer my-own-secret\\n'")
    lora("--do_train", "true", "hf_" + "a1" * 17, code=2)  # as when --token is forgotten before it
    shown = capsys.readouterr().err + repr(arguments)
    assert "secret" not in shown
    assert "a1a1" not in shown


def test_a_models_own_code_runs_only_when_trusted(lora, tmp_path, capsys):
    base = write_llama(tmp_path / "base")
    settings = json.loads((base / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Own"},
    }
    (base / "config.json").write_text(json.dumps(settings))
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    lora("--do_train", "--model_name_or_path", base, code=2)
    assert "--trust_remote_code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_a_metric_from_the_hub_runs_only_when_trusted(asr, capsys):
    asr("--do_train", "--do_eval", "--eval_metrics", "someone/metric", code=2)
    assert "--trust_remote_code" in capsys.readouterr().err

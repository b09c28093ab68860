import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import contest
from bench.__main__ import main
from bench.turns import take_turns
from tests import text_models, warm
from tests.launching import write_json
from tests.llamas import make_rows, write_rows
from tests.simulation import Running
from tests.support import write_recognizer
from tests.whispers import write_whisper

pytestmark = pytest.mark.slow
TOOLS = str(Path(__file__).parents[2] / "tools")


@pytest.fixture
def words(sounds, speech, images, tiny_vit, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "_RATE_SECONDS", 0)
    for name, folder in {"spoken-digits": sounds, "read-speech": speech / "train", "cifar10-small": images}.items():
        (tmp_path / name).symlink_to(folder)
    write_rows(tmp_path / "code-alpaca-2k.json", make_rows(100, seed=0))

    (tmp_path / "spoken-digits-asr").mkdir()
    for split in ("train", "test"):
        rows = (speech / split / "metadata.csv").read_text().splitlines()[1:]
        lines = ["audio,text", *(f"{speech / split}/{row}" for row in rows)]
        (tmp_path / f"spoken-digits-asr/{split}.csv").write_text("\n".join(lines))

    def for_job(job):
        model = {"vit": tiny_vit, **dict.fromkeys(["lora", "sft", "dpo"], tiny_llama)}.get(job, tmp_path / "model")
        if job == "bert":
            parts = text_models.job("bert")
            parts["processing_class"].model_max_length = 15
            for name in ("model", "processing_class"):
                parts[name].save_pretrained(model)
        elif job in ("classify", "asr"):
            write_recognizer(model, "ДОМ")
        elif job.startswith("whisper"):
            write_whisper(model)
        return [f"--data={tmp_path}", f"--jobs={job}", f"--model={model}", "--steps=3", "--rounds=1", "--skip_compile"]

    return for_job


def qualities(table):
    assert re.search(r"Speed: [\d.]+x stock, [\d.]+x tuned", table)
    return [float(each) for each in re.findall(r"^(?:\w+ T[Rr]\w+|gaudi-\w+) .* GB +([\d.]+)$", table, re.MULTILINE)]


@pytest.mark.parametrize(
    "job",
    [
        *(
            pytest.param(job, marks=pytest.mark.thorough)
            for job in ("classify", "asr", "whisper_frozen", "vit", "bert")
        ),
        "lora",
    ],
)
def test_all_sides_run_and_the_ratios_are_printed(words, job, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", TOOLS)
    monkeypatch.setattr(contest, "python", lambda arguments: warm.command([sys.executable, *arguments]))
    main(words(job))
    stock, tuned, ours = qualities(table := capsys.readouterr().out)
    assert re.search(r"Steady state: [\d.]+x stock", table)
    if job == "lora":  # all have hardly trained, so they must score the same tokens
        assert [stock, tuned] == pytest.approx([ours, ours], rel=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize(("job", "peers"), [("sft", 3), ("dpo", 2)])
def test_trl_is_the_peer_of_sft_and_dpo(words, job, peers, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", TOOLS)
    main(words(job))
    *theirs, ours = qualities(capsys.readouterr().out)
    assert theirs == pytest.approx([ours] * peers, rel=0.03)


@pytest.mark.thorough
def test_all_sides_run_on_the_simulated_gaudi(words, tmp_path):
    command = [sys.executable, "-m", "bench", *words("lora"), "--device=hpu"]
    table = Running(tmp_path / "run", command, cold=True, PYTHONPATH=TOOLS, PT_HPU_LAZY_MODE="0").result().stdout
    stock, tuned, ours = qualities(table)
    assert "GAUDI2" in table
    assert [stock, tuned] == pytest.approx([ours, ours], rel=0.01)


@pytest.mark.parametrize(("compiled", "tuned"), [(5, "5.00 s      0%"), (50, "8.00 s      0%"), (None, "8.00 s")])
def test_the_order_rotates_and_compilation_is_kept_only_if_it_pays(words, monkeypatch, capsys, compiled, tuned):
    firsts, ours = [], [2, 9, 4] + [99] * (compiled == 5)
    laps = {"ours": [9, 9, 1, 3, 2], "compiled": [None, 9, 0.5, None, 1]}

    def measure(self, side, arguments):
        write_json(
            self._folder / side / "run.json", {"precision": "fp32", "device_name": "", "versions": {}, "fallbacks": []}
        )
        assert "fp32" in arguments or arguments[arguments.index("--bf16") + 1] == "False"
        own = {"stock": 12, "compiled": 30}.get(side) or (compiled if "compile" in arguments[-1] else 8)
        seconds, results = ours.pop() if side == "ours" else own, {"eval_loss": 1, "total_flos": 3e9}
        return seconds and contest.Measurement(seconds, 1, seconds + 1, 1, results, laps.get(side, [9, 9, 6, 6, 6]))

    def measure_all(self, commands, limit=None):
        firsts.append(next(iter(commands)))
        return {side: measure(self, side, arguments) for side, arguments in commands.items()}

    def ask(self, _, module, *arguments):
        write_json(self._folder / "probe.json", {"attention": "eager"})
        return "fp32" if module == "bench.precision" else "1e9"

    monkeypatch.setattr(contest.Contest, "_measure", measure_all)
    monkeypatch.setattr(contest.Contest, "_ask", ask)
    monkeypatch.setattr(contest, "python", lambda arguments: ["true"])
    main(words("lora")[:-2])
    table = capsys.readouterr().out
    assert firsts == ["ours", "tuned", *["ours"] * (compiled == 5), "stock", "tuned"]
    assert tuned in table
    assert "4.00 s    175%" in table
    assert "Speed: 3.00x stock" in table
    assert "Steady state: 3.00x stock" in table
    assert "against the sides above: 6.00x stock, 6.00x tuned, 2.00x ours" in table
    assert "Limit: 4.00x stock at 1 GFLOP/s (spread 0%), of which ours reaches 75%" in table


def test_processes_take_turns_and_one_that_fails_or_outlasts_its_limit_has_no_result(tmp_path):
    def side(name, turns, code=0):
        turn = f"printf {name} >> {tmp_path}/order; kill -STOP $$; "
        return ["/bin/sh", "-c", f"{turn * turns} exit {code}"]

    usages = take_turns({"a": side("a", 3), "b": side("b", 1), "c": side("c", 2, code=1)})
    assert (tmp_path / "order").read_text() == "abcaca"
    assert {name: each is not None for name, each in usages.items()} == {"a": True, "b": True, "c": False}
    assert take_turns({"a": [sys.executable, "-c", "import signal; signal.pause()"]}, 0.2) == {"a": None}


@pytest.mark.thorough
def test_the_gpu_benchmark_runs_on_a_cpu(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--device=cpu", "--tiny", "--precision=fp32", "--steady_steps=2"]
    command += ["--compile_limit=0", f"--output_dir={tmp_path}"]
    path = os.pathsep.join([TOOLS, *sys.path])
    table = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    for line in (r"peer: [\d.]+x for the whole run, [\d.]+x in steady state", "stock-compiled +did not finish"):
        assert len(re.findall(line, table)) == 6
    assert ["aten::linear" in profile.read_text() for profile in tmp_path.glob("*-profile.txt")] == [True] * 6


@pytest.mark.thorough
def test_the_image_pipelines_run():
    command = [sys.executable, "-m", "bench.images", "--crops=1"]
    table = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": TOOLS}, text=True)
    assert len(re.findall(r"KB .* [\d.]+x$", table, re.MULTILINE)) == 3

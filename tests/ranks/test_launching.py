"""Starting ranks, and stopping them all when one fails."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file

from gaudi_core import UserError
from gaudi_core.recipes.launch import read_hostfile
from gaudi_core.recipes.launch_variables import deepspeed_variables
from gaudi_core.runtime import world
from gaudi_core.runtime.world import World
from tests.launching import environment, launcher, run, run_here
from tests.support import Output, assert_same_run, thorough

# Stands in for ssh: like a real one, it hands its last word to a shell with an environment of its own, at home.
SSH = """#!/bin/sh
for last; do :; done
echo "$@" >> "$0.log"
cd "$(dirname "$0")"
exec env -i PYTHONPATH="$PYTHONPATH" sh -c "$last"
"""


@pytest.fixture
def job(tiny_llama, instructions):
    words = ["gaudi-llm", "lora", "--model_name_or_path", tiny_llama, "--train_file", instructions / "train.json"]
    return [*words, "--device=cpu", "--do_train", "--lora_dropout=0", "--report_to=none", "--logging_steps=1"]


@pytest.fixture
def two_machines(tmp_path):
    """The flag and the environment. The second host is reached through the stand-in, and so is this machine too."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "ssh").write_text(SSH)
    (tmp_path / "bin" / "ssh").chmod(0o755)
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1  # leads\n\n127.0.0.2 slots=1\n")
    return "--hostfile=hosts", {"PATH": f"{tmp_path / 'bin'}:{environment()['PATH']}"}


@pytest.mark.slow
@pytest.mark.thorough
def test_two_machines_train_one_job(job, two_machines, tmp_path):
    flag, variables = two_machines
    run([*job, flag, "--max_steps=4", "--per_device_train_batch_size=2", "--output_dir=a b;c"], tmp_path, **variables)
    run_here([*job, "--max_steps=4", "--per_device_train_batch_size=4"], tmp_path / "alone")
    assert_same_run(Output(tmp_path / "a b;c"), Output(tmp_path / "alone"))
    assert Output(tmp_path / "a b;c").run["world_size"] == 2
    call = (tmp_path / "bin" / "ssh.log").read_text()
    assert "127.0.0.2" in call
    assert "lora" not in call


# A program whose ranks only write down their environment.
PROBE = """
import json, os, random, sys
from gaudi_core.config.arguments import LaunchArguments
from gaudi_core.recipes.program import Command, run_program
def show(args):
    with open(f"{os.environ.get('RANK') or os.environ['OMPI_COMM_WORLD_RANK']}.json", "w") as file:
        json.dump(dict(os.environ), file)
sys.exit(run_program("probe", {"show": Command("", LaunchArguments, show)}))
"""


def probe(folder, flags, **variables):
    if "--use_mpi" in flags and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    (folder / "program").mkdir()
    (folder / "program" / "probe.py").write_text(PROBE)
    variables |= {"PYTHONPATH": f"{folder / 'program'}:{environment()['PYTHONPATH']}"}
    run([sys.executable, folder / "program" / "probe.py", "show", *flags], folder, **variables)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--world_size=2"], ["--world_size=2", "--use_mpi"], ["--hostfile=hosts"]])
def test_ranks_import_nothing_from_the_working_folder(two_machines, tmp_path, flags):
    for folder in (tmp_path, tmp_path / "bin"):
        for name in ("random", "json", "runpy"):
            (folder / f"{name}.py").write_text("raise SystemExit(f'{__file__} was imported')")
    assert len(probe(tmp_path, flags, **two_machines[1])) == 2


@pytest.mark.slow
def test_other_machines_get_gaudis_variables_and_deepspeeds_file(two_machines, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("SITE=a b;c\nHABANA_PROFILE=1\nRANK=7\n")
    own = {"HABANA_LOGS": "/logs", "GC_KERNEL_PATH": "/k.so", "HABANA_PROFILE": "0", "HABANA_VISIBLE_MODULES": "4,5"}
    here, there = probe(tmp_path, [two_machines[0]], **two_machines[1], **own, PRIVATE="1")
    for seen in (here, there):
        assert [seen[name] for name in ("HABANA_LOGS", "GC_KERNEL_PATH")] == ["/logs", "/k.so"]
        assert (seen["SITE"], seen["HABANA_PROFILE"]) == ("a b;c", "1")
    assert here["HABANA_VISIBLE_MODULES"] == "4,5"
    assert not {"HABANA_VISIBLE_MODULES", "PRIVATE"} & there.keys()


@pytest.mark.slow
def test_mpirun_is_told_to_hand_them_on(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=2")
    (tmp_path / ".deepspeed_env").write_text("SITE=a b;c\nRANK=7\n")
    own = {"HABANA_LOGS": "/logs", "GC_KERNEL_PATH": "/k.so", "HABANA_VISIBLE_MODULES": "4,5"}
    (tmp_path / "bin").mkdir()  # ranks on this machine inherit everything, so the command has to be looked at
    (tmp_path / "bin" / "mpirun").write_text(f'#!/bin/sh\necho "$@" > words\nexec {shutil.which("mpirun")} "$@"')
    (tmp_path / "bin" / "mpirun").chmod(0o755)
    own["PATH"] = f"{tmp_path / 'bin'}:{environment()['PATH']}"
    assert [seen["SITE"] for seen in probe(tmp_path, ["--hostfile=hosts", "--use_mpi"], **own)] == ["a b;c"] * 2
    words = set((tmp_path / "words").read_text().split())
    assert words & {"SITE", "RANK", *own} == {"SITE", "HABANA_LOGS", "GC_KERNEL_PATH", "PATH"}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "LIBRARIES": "/lib"})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home", tmp_path


def test_deepspeeds_files_are_read_home_first(folders, capsys):
    home, work = folders
    (home / ".deepspeed_env").write_text("A=home\nLIBRARIES=$LIBRARIES:/a")
    lines = ["# cards", "", "A = x=1,y#2  # why", 'export LIBRARIES="${LIBRARIES}:/b c"', "B='$A'", "C=", "D=$NO/d"]
    (work / ".deepspeed_env").write_text("\r\n".join([*lines, "E= # none", "MASTER_PORT=1"]), encoding="utf-8-sig")
    expected = {"A": "x=1,y#2", "LIBRARIES": "/lib:/a:/b c", "B": "$A", "C": "", "D": "/d", "E": ""}
    assert deepspeed_variables() == expected
    notes = capsys.readouterr().err
    assert "uses $NO, which is not set" in notes
    assert "has no effect on MASTER_PORT" in notes

    os.environ["DS_ENV_FILE"] = "other"
    with pytest.raises(UserError, match="DS_ENV_FILE is other, which is no file"):
        deepspeed_variables()
    (home / "other").write_text("E=1")
    assert deepspeed_variables() == {"E": "1"}


@pytest.mark.parametrize("line", ["A", "A B=1", 'A="1', "A=$(hostname)", "A=${B:-1}"])
def test_a_bad_line_in_deepspeeds_file_is_named(folders, line):
    (folders[1] / ".deepspeed_env").write_text(f"GOOD=1\n{line}")
    with pytest.raises(UserError, match=r"deepspeed_env, line 2"):
        deepspeed_variables()


@pytest.mark.parametrize(
    ("variables", "interface", "is_a_guess"),
    [
        ({"MASTER_ADDR": "other"}, "eth1", False),
        ({"MASTER_ADDR": "this", world.PEER_VARIABLE: "other"}, "eth1", False),
        ({"MASTER_ADDR": "this"}, "eth0", True),
        ({"MASTER_ADDR": "other", "GLOO_SOCKET_IFNAME": "mine"}, "mine", False),
        ({"MASTER_ADDR": "127.0.0.1"}, None, False),
    ],
)
def test_gloo_listens_where_the_other_machines_are(monkeypatch, capsys, variables, interface, is_a_guess):
    addresses = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "eth1": "10.1.0.1"}
    found = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    assert world._address_towards("127.0.0.2") == "127.0.0.1"
    monkeypatch.setattr(world, "_address_towards", {"this": "127.0.0.1", "other": "10.1.0.1"}.get)
    monkeypatch.setattr(os, "environ", dict(variables))
    World(rank=0, size=2).export(None)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface
    assert ("set GLOO_SOCKET_IFNAME" in capsys.readouterr().err) == is_a_guess


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", thorough("launcher"), thorough("launcher of mpirun")])
def test_a_kill_ends_the_job_and_leaves_no_process(job, two_machines, tmp_path, victim):
    if "mpirun" in victim and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    flag, variables = two_machines
    flags = ["--world_size=2", "--use_mpi"] if "mpirun" in victim else [flag]
    words = list(map(str, [*job, *flags, "--max_steps=100000", "--save_strategy=no"]))
    with subprocess.Popen(
        words, cwd=tmp_path, env=environment(**variables), stderr=subprocess.PIPE, text=True
    ) as leader:
        assert any(line.startswith("step 2/") for line in leader.stderr)
        family = psutil.Process(leader.pid).children(recursive=True)
        assert "libtorch" not in str(psutil.Process(leader.pid).memory_maps())
        second_rank = [each for each in family if each.environ().get("RANK") == "1"]
        os.kill(second_rank[0].pid if victim == "worker" else leader.pid, signal.SIGKILL)
        started, messages = time.monotonic(), leader.stderr.read()  # which ends when the last process has
    assert time.monotonic() - started < 60
    psutil.wait_procs(family, timeout=5)
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    if victim == "worker":
        assert leader.returncode == 128 + signal.SIGKILL
        assert "Rank 1 was killed by signal 9" in messages
        assert "Traceback" not in messages


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ssh", thorough("mpirun")])
@pytest.mark.thorough
def test_a_signal_to_the_launcher_saves_on_every_rank(job, two_machines, tmp_path, way):
    if way == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI")
    flag, variables = two_machines
    flags, number = {"ssh": ([flag], signal.SIGINT), "mpirun": (["--world_size=2", "--use_mpi"], signal.SIGTERM)}[way]
    words = list(map(str, [*job, *flags, "--max_steps=100000", "--save_strategy=no", "--output_dir=out"]))
    with subprocess.Popen(
        words, cwd=tmp_path, env=environment(**variables), stderr=subprocess.PIPE, text=True
    ) as leader:
        assert any(line.startswith("step 2/") for line in leader.stderr)
        leader.send_signal(number)
        messages = leader.stderr.read()
    assert (leader.returncode, messages.count("To go on, run the same command again")) == (128 + number, 1), messages
    (folder,) = (tmp_path / "out").glob("checkpoint-*")
    assert set(load_file(folder / "rng_state.safetensors")) >= {"cpu", "cpu.1"}


LAST_THREADS = """import atexit, pathlib
names = lambda: [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: print("threads at exit:", *names()))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_no_thread_of_gloo_outlives_a_rank(job, tmp_path):
    """Now and then such a thread would abort a rank that had finished its work."""
    (tmp_path / "sitecustomize.py").write_text(LAST_THREADS)
    words = [*job, "--world_size=2", "--max_steps=1", "--output_dir=out"]
    printed = run(words, tmp_path, PYTHONPATH=f"{tmp_path}:{environment()['PYTHONPATH']}").stdout
    assert printed.count("threads at exit:") >= 3
    assert "gloo" not in printed


@pytest.mark.slow
@pytest.mark.thorough
def test_one_ranks_mistake_gives_its_message_and_exit_code(job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nif os.environ.get('RANK') == '1': os.chdir('/')")
    (tmp_path / "rows.txt").write_text("red\ndog\n")
    words, paths = [*job, "--world_size=2", "--train_file=rows.txt"], f"{tmp_path}:{environment()['PYTHONPATH']}"
    messages = run(words, tmp_path, code=2, PYTHONPATH=paths).stderr
    assert messages.count("error") == 1
    assert "gaudi-llm: error on rank 1: rows.txt does not exist" in messages


@pytest.mark.slow
def test_a_mistake_of_all_ranks_is_told_once(job, tmp_path):
    messages = run([*job, "--world_size=3", "--deepspeed=zero4"], tmp_path, code=2).stderr
    assert (
        messages == "gaudi-llm: error: --deepspeed zero4 is no file. Give a JSON file, or one of zero1, zero2, zero3.\n"
    )


SCRIPT = """
import sys, torch, transformers
from gaudi_core import GaudiTrainer, GaudiTrainingArguments
args = GaudiTrainingArguments(sys.argv[1], device="cpu", max_steps=4, report_to="none", learning_rate=1e-3)
args.per_device_train_batch_size = 4 // args.world_size
torch.manual_seed(args.process_index)
sizes = dict(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
rows = [{"input_ids": [row, 1, 2], "labels": row % 2} for row in range(9)]
trainer = GaudiTrainer(transformers.BertForSequenceClassification(config), args=args, train_dataset=rows)
trainer.save_metrics("train", trainer.train().metrics)
result = trainer.predict(rows)
assert result.label_ids.tolist() == [row["labels"] for row in rows]
trainer.save_metrics("eval", {"eval_loss": result.metrics["test_loss"]})
trainer.save_model()
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_gaudi_trainer_runs_under_torchrun(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    run([*launcher("torchrun", 2), "script", "shared"], tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "alone")])
    exec(SCRIPT, {})
    assert_same_run(Output(tmp_path / "shared"), Output(tmp_path / "alone"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no host"),
        ("a slots=0", "line 1 is not"),
        ("-oX slots=1", "line 1 is not"),
        ("a slots=1\na slots=2", "again"),
    ],
)
def test_a_bad_hostfile_is_named(tmp_path, content, message):
    (tmp_path / "hosts").write_text(content)
    with pytest.raises(UserError, match=message):
        read_hostfile(tmp_path / "hosts")


def test_each_launchers_variables_give_the_same_place(monkeypatch):
    names = [("RANK", "WORLD_SIZE", "LOCAL_RANK", local) for local in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")]
    names.append([f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")])
    for each in names:
        monkeypatch.setattr(os, "environ", dict(zip(each, "5814", strict=True)))
        assert World.from_environment() == World(rank=5, size=8, local_rank=1, local_size=4)

"""Starting the ranks of `--world_size`, `--hostfile` and `--use_mpi`. This process loads no torch, so it takes no card.

Not through torchrun, which ends with code 1 whatever a rank's was, and cannot reach other machines.
"""

import json
import os
import re
import shlex
import shutil
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

from gaudi_core.common.errors import UserError
from gaudi_core.config.arguments import LaunchArguments
from gaudi_core.data.tables import read_text
from gaudi_core.recipes.launch_variables import deepspeed_variables, forwarded_variables
from gaudi_core.recipes.supervision import OUTCOME_VARIABLE, WORDS_VARIABLE, Child, module_command, supervise, workers
from gaudi_core.runtime.world import DEFAULT_PORT, PEER_VARIABLE, World, free_port, is_launched, is_loopback


def launch(module: str, words: Sequence[str], args: LaunchArguments, outcome: Path | None = None) -> int:
    """Run `module` with `words` once for each rank. Returns the exit code of the first that fails, or 0."""
    hosts = read_hostfile(Path(args.hostfile)) if args.hostfile else {"127.0.0.1": args.world_size}
    first = next(iter(hosts))
    if is_loopback(first) and not all(_is_local(host) or is_loopback(host) for host in hosts):
        raise UserError(f"The other machines cannot reach {first}. Begin {args.hostfile} with this machine's name.")
    variables = (deepspeed_variables() if args.hostfile else {}) | {
        "MASTER_ADDR": first,
        PEER_VARIABLE: list(hosts)[-1],
        "MASTER_PORT": str(args.master_port or (free_port() if _is_local(first) else DEFAULT_PORT)),
        WORDS_VARIABLE: json.dumps(list(words)),  # so that no shell, and no launcher's own parser, ever sees them
    }
    variables |= {OUTCOME_VARIABLE: str(outcome)} if outcome else {}
    forwarded = forwarded_variables() | variables
    if args.use_mpi:
        return supervise([Child("mpirun", _mpirun(module, hosts, forwarded), variables)])
    children, size, start = [], sum(hosts.values()), 0
    for host, slots in hosts.items():
        ranks = [World(start + index, size, index, slots).variables() for index in range(slots)]
        start += slots
        if _is_local(host):
            children += workers(module, ranks, variables)
        else:
            order = {"module": module, "ranks": ranks, "variables": forwarded, "folder": str(Path.cwd())}
            remote = shlex.join(module_command(supervise.__module__))
            command = [_require("ssh", "openssh-client"), "-o", "BatchMode=yes", host, remote]
            children.append(Child(f"The connection to {host}", command, {}, json.dumps(order) + "\n"))
    return supervise(children)


def planned_world(args: LaunchArguments) -> World:
    """The first rank's place among those that a launcher has started, or that `launch` would."""
    slots = list(read_hostfile(Path(args.hostfile)).values()) if args.hostfile else [args.world_size]
    return World.from_environment() if is_launched() else World(0, sum(slots), 0, slots[0])


def read_hostfile(path: Path) -> dict[str, int]:
    """How many ranks each machine runs. The first leads."""
    hosts: dict[str, int] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if content := line.partition("#")[0].strip():
            found = re.fullmatch(r"(\w[\w.:-]*)\s+slots\s*=\s*([1-9]\d{0,3})", content)
            if not found or found[1] in hosts:
                problem = "names its host again" if found else "is not of the form `HOST slots=8`"
                raise UserError(f"{path}, line {number} {problem}. Mend it.")
            hosts[found[1]] = int(found[2])
    if not hosts:
        raise UserError(f"{path} names no host. Give a line such as `HOST slots=8` for each.")
    return hosts


def _is_local(host: str) -> bool:
    addresses = {each.address for interface in psutil.net_if_addrs().values() for each in interface}
    return host in ("localhost", socket.gethostname(), *addresses)


def _require(program: str, package: str) -> str:
    if found := shutil.which(program):
        return found
    raise UserError(f"{program} is needed to start the ranks, and is not on PATH. On Debian it is in {package}.")


def _mpirun(module: str, hosts: dict[str, int], forwarded: dict[str, str]) -> list[str]:
    """Each rank is bound to an equal share of the cores."""
    cores = (psutil.cpu_count(logical=False) or 1) // max(hosts.values())
    is_confined = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)
    binding = (
        ["--bind-to", "none"] if is_confined or not cores else ["--bind-to", "core", "--map-by", f"slot:PE={cores}"]
    )
    return [
        _require("mpirun", "openmpi-bin"),
        *["--allow-run-as-root"] * (os.geteuid() == 0),  # as in Gaudi's containers
        *("-n", str(sum(hosts.values())), "--host", ",".join(f"{host}:{slots}" for host, slots in hosts.items())),
        *binding,
        *(word for name in forwarded for word in ("-x", name)),
        *module_command(module),
    ]

"""The environment that the ranks of a `--hostfile` job get, since a shell started by ssh has none of ours."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from gaudi_core.common.console import notice, say
from gaudi_core.common.errors import UserError, listing
from gaudi_core.data.tables import read_text
from gaudi_core.runtime.world import PLACE_VARIABLES

_FORWARDED = re.compile(
    r"(PT_|HABANA_|HCCL_|NCCL_|GLOO_|HF_|DS_|TORCH|GAUDI_).*|GC_KERNEL_PATH|PYTHONPATH|PATH|LD_LIBRARY_PATH"
)
# Which cards are free is each machine's own affair, unless the file says otherwise.
_OF_THIS_MACHINE = ("HABANA_VISIBLE_MODULES", "HABANA_VISIBLE_DEVICES")
_OF_ONE_RANK = (*PLACE_VARIABLES, "MASTER_ADDR", "MASTER_PORT", "HLS_MODULE_ID")
_LINE = re.compile(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=(?:\s*"([^"]*)"|\s*'([^']*)'||\s*([^\s"'].*?))(?:\s+#.*)?""")


def forwarded_variables() -> dict[str, str]:
    """The part of this environment that ranks on other machines need."""
    return {
        name: value for name, value in os.environ.items() if _FORWARDED.fullmatch(name) and name not in _OF_THIS_MACHINE
    }


def deepspeed_variables() -> dict[str, str]:
    """As DeepSpeed's launcher finds them: the home folder's file, and over it the working folder's."""
    named = os.environ.get("DS_ENV_FILE")
    paths = (Path(folder, named or ".deepspeed_env").expanduser().absolute() for folder in ("~", "."))
    files = [path for path in dict.fromkeys(paths) if path.is_file()]
    if named and not files:
        raise UserError(f"DS_ENV_FILE is {named}, which is no file in the home or the working folder. Check the path.")
    variables: dict[str, str] = {}
    for path in files:
        found = read_variables(path, os.environ | variables)
        if own := [name for name in _OF_ONE_RANK if found.pop(name, None) is not None]:
            notice(f"{path} has no effect on {listing(own)}: the launcher gives each rank its place.")
        say(f"Every rank gets from {path}: {listing(list(found)) or 'nothing'}")
        variables |= found
    return variables


def read_variables(path: Path, known: Mapping[str, str]) -> dict[str, str]:
    """Lines of `NAME=value`. DeepSpeed hands them to a shell, so a value may use `$OTHER`, from `known` or above."""
    variables: dict[str, str] = {}

    def look_up(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if name not in variables and name not in known:
            notice(f"{path} uses ${name}, which is not set here and so counts as empty.")
        return variables.get(name, known.get(name, ""))

    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := _LINE.fullmatch(line)):  # the line is not quoted, as it may hold a token
            raise UserError(f"{path}, line {number} is not of the form `NAME=value`. Mend it.")
        name, quoted, literal, bare = found.groups("")
        if re.search(r"`|\$\(|\$\{(?!\w+\})", quoted + bare):
            raise UserError(f"{path}, line {number} needs a shell, and none is run. Write the value of {name} out.")
        variables[name] = literal or re.sub(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\})", look_up, quoted + bare)
    return variables

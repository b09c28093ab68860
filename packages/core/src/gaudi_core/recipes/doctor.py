"""`gaudi-core doctor`: one report that can be pasted into a bug."""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

from gaudi_core.common.errors import UserError, first_line
from gaudi_core.common.versions import package_versions, version_problems
from gaudi_core.config.arguments import DeviceArguments
from gaudi_core.config.environment import LIST_VARIABLES, MODE_VARIABLE, bridge_is_installed
from gaudi_core.runtime.start import start_runtime

# A package registers a function from a runtime to {kernel or step: how it differs from its twin, or None}.
_CHECKS_GROUP = "gaudi_core.checks"
_OLD_LIST_VARIABLES = ("LOWER_LIST", "FP32_LIST")
_PREFIXES = ("PT_HPU", "PT_ENABLE_", "PT_TE_", "HABANA_", "HLS_", *_OLD_LIST_VARIABLES)


def doctor(args: DeviceArguments) -> int:
    """Returns 1 if anything is wrong."""
    # Before the runtime adds its own, and without anything that may be a secret.
    variables = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_PREFIXES) and not any(word in name for word in ("TOKEN", "KEY", "SECRET", "PASSW"))
    }
    problems = list(find_conflicts(variables, args.lazy))
    checks = sorted(metadata.entry_points(group=_CHECKS_GROUP), key=lambda check: check.name)
    versions = {"system": platform.platform(), **package_versions(*(check.name for check in checks))}
    _section("Versions", (f"{name} {version}" for name, version in versions.items()))
    _section("Variables", (f"{name}={value}" for name, value in variables.items()))

    try:
        runtime = start_runtime(args)
    except UserError as error:
        problems.append(str(error))
    else:
        device = [runtime.device_name(), f"{runtime.mode} mode, {runtime.precision}"]
        device.append(f"{runtime.memory().total / 2**30:.0f} GB of memory")
        device += ["Intel's Gaudi software is not installed"] * (not bridge_is_installed())
        device += ["{used} in place of {wanted}: {reason}".format(**fallback) for fallback in runtime.record.fallbacks]
        _section("Device", device)
        from gaudi_core.api.trial import STOCK_TRIAL
        from gaudi_core.training.stepcheck import check_steps

        own = runtime.check_kernels() | check_steps(runtime, STOCK_TRIAL)
        verdicts = {f"gaudi-core: {name}": mismatch for name, mismatch in own.items()}
        for check in checks:
            try:
                verdicts |= {f"{check.name}: {name}": mismatch for name, mismatch in check.load()(runtime).items()}
            except (ImportError, OSError) as error:
                verdicts[check.name] = f"it cannot be imported ({first_line(error)})"
        _section("Kernels and steps", (f"{'FAILED' if why else 'ok':<8}{name}" for name, why in verdicts.items()))
        problems += [f"{name}: {mismatch}." for name, mismatch in verdicts.items() if mismatch]
    problems += version_problems()
    _section("Problems", problems)
    return int(bool(problems))


def find_conflicts(variables: Mapping[str, str], wants_lazy: bool | None) -> Iterator[str]:
    """A message for each environment variable that works against the flags, or no longer works."""
    mode = variables.get(MODE_VARIABLE)
    is_lazy = mode == "1" if wants_lazy is None else wants_lazy
    if mode in ("0", "1") and is_lazy != (mode == "1"):
        yield f"{MODE_VARIABLE}={mode} contradicts the flags, which win. Unset it."
    for old, new in zip(_OLD_LIST_VARIABLES, LIST_VARIABLES, strict=True):
        if old in variables:
            yield f"{old} is no longer read by the bridge. Set {new} instead."
        if new in variables:
            yield from _list_file_problems(new, Path(variables[new]))
    for name in ("PT_HPU_MAX_COMPOUND_OP_SIZE", "PT_HPU_ENABLE_LAZY_COLLECTIVES", "PT_HPUGRAPH_DISABLE_TENSOR_CACHE"):
        if name in variables and not is_lazy:
            yield f"{name} has no effect outside lazy mode. Unset it, or add --use_lazy_mode."
    module, visible = variables.get("HLS_MODULE_ID"), variables.get("HABANA_VISIBLE_MODULES")
    if module and visible and module not in visible.split(","):
        yield f"HLS_MODULE_ID={module} is not among HABANA_VISIBLE_MODULES={visible}. Unset one of them."


def _list_file_problems(variable: str, path: Path) -> Iterator[str]:
    try:
        lines = path.read_bytes().decode(errors="replace").split("\n")
    except OSError as error:
        yield f"{variable} cannot be read ({error.strerror}), so the bridge takes its default list."
        return
    if odd := [line for line in lines if line and not line.isidentifier()]:
        yield f"{variable} has lines that match no op, such as {odd[0]!r}. Write bare names, with Unix line ends."


def _section(title: str, lines: Iterable[str]) -> None:
    print(title, *(f"  {line}" for line in list(lines) or ["none"]), sep="\n", flush=True)

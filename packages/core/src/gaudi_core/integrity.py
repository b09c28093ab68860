"""Whether a checkpoint folder is still as it was written. Nothing here imports torch."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from gaudi_core.errors import UserError
from gaudi_core.files import checksum, read_json_object

FORMAT_VERSION = 1
MANIFEST_NAME = "checkpoint.json"
STATE_NAME = "trainer_state.json"
RNG_NAME = "rng_state.safetensors"
_TENSOR_FILES = (".safetensors", ".pt")


def tensor_checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in _TENSOR_FILES)
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def find_damage(folder: Path) -> str | None:
    """What is wrong with it. One from another tool or a newer release is not damaged, and is refused later."""
    if not (folder / MANIFEST_NAME).exists() and not (folder / RNG_NAME).exists() and (folder / STATE_NAME).exists():
        return None
    name = MANIFEST_NAME
    try:
        manifest = read_json_object(folder / name)
        if manifest.get("format_version") != FORMAT_VERSION:
            return None
        for name in {STATE_NAME, *(path.name for path in folder.glob("[!.]*onfig.json"))}:
            read_json_object(folder / name)
        for name, expected in manifest.get("checksums", {}).items():
            if checksum(folder / name) != expected:
                return f"{name} is cut short or altered"
        for name in (path.name for path in folder.glob("[!.]*.safetensors")):  # not every manifest has checksums
            safe_open(folder / name, "numpy")
    except (UserError, OSError, SafetensorError):
        return f"{name} is {'unreadable' if (folder / name).exists() else 'missing'}"
    return None

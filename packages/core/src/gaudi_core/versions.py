"""The installed versions that a result or a bug report depends on."""

import platform
from importlib import metadata

_PACKAGES = ("gaudi-core", "torch", "transformers", "datasets", "peft", "deepspeed", "habana-torch-plugin")


def package_versions(*others: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*others, *_PACKAGES):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions

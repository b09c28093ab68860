"""The installed versions that a result or a bug report depends on."""

import importlib
import platform
from collections.abc import Iterator
from importlib import metadata

from gaudi_core.common.errors import UserError, first_line

_PACKAGES = "gaudi-core torch numpy transformers datasets pyarrow pandas peft deepspeed habana-torch-plugin"
# What `datasets` stands on, with the releases that work beside NumPy 1.26.
_TABLE_LIBRARIES = {"pyarrow": "pyarrow<26", "pandas": "pandas<3.1"}


def package_versions(*others: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*others, *_PACKAGES.split()):
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions


def version_problems() -> Iterator[str]:
    """The libraries that do not load beside this NumPy, each with its cure. pip does not notice all such pairs."""
    for name, working in _TABLE_LIBRARIES.items():
        try:
            importlib.import_module(name)
        except (ImportError, ValueError) as error:  # the latter from a binary that was built for another NumPy
            versions = package_versions()
            yield (
                f"{name} {versions.get(name, '(not installed)')} does not load beside NumPy {versions['numpy']}: "
                f"{first_line(error)}. --dataset_name and Parquet files need it. "
                f"Run: pip install --upgrade '{working}' numpy=={versions['numpy']}"
            )


def require_datasets() -> None:
    """Call it before importing `datasets`."""
    if problem := next(version_problems(), None):
        raise UserError(problem)

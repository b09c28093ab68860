"""The repository's packages: their versions, changelogs and released tags."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

CORE = "gaudi-core"
PARTS = ("major", "minor", "patch")
_UNRELEASED = re.compile(r"^## Unreleased\n(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)


class ReleaseError(Exception):
    """The message names the cause and the cure."""


def run(*words: str | Path, folder: Path, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise ReleaseError(f"`{' '.join(map(str, words))}` failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout.strip()


@dataclass(frozen=True)
class Package:
    root: Path
    path: Path
    """Its folder, relative to `root`."""

    @classmethod
    def all(cls, root: Path) -> dict[str, "Package"]:
        files = sorted([*root.glob("packages/*/pyproject.toml"), *root.glob("tools/*/pyproject.toml")])
        return {package.name: package for file in files if (package := cls(root, file.parent.relative_to(root)))}

    @classmethod
    def named(cls, root: Path, name: str) -> "Package":
        known = cls.all(root)
        if (found := known.get(name) or known.get(f"gaudi-{name}")) is None:
            raise ReleaseError(f"There is no package {name!r}. Name one of {', '.join(known)}.")
        return found

    @property
    def project_file(self) -> Path:
        return self.root / self.path / "pyproject.toml"

    @property
    def changelog(self) -> Path:
        return self.root / self.path / "CHANGELOG.md"

    def _document(self) -> Any:
        return tomlkit.parse(self.project_file.read_text(encoding="utf-8"))

    @property
    def name(self) -> str:
        return str(self._document()["project"]["name"])

    @property
    def version(self) -> Version:
        return Version(self._document()["project"]["version"])

    def requirement(self, name: str) -> SpecifierSet | None:
        needs = map(Requirement, self._document()["project"].get("dependencies", ()))
        return next((need.specifier for need in needs if need.name == name), None)

    def tag(self, version: Version | str) -> str:
        return f"{self.name}-v{version}"

    def released(self) -> list[Version]:
        """Oldest first."""
        tags = run("git", "tag", "--list", self.tag("*"), folder=self.root).split()
        return sorted(version for tag in tags if (version := _parse(tag.removeprefix(self.tag("")))))

    def next_version(self, asked: str) -> Version:
        """`asked` is a version, or the part to raise."""
        if asked in PARTS:
            index, numbers = PARTS.index(asked), [*self.version.release, 0, 0]
            asked = ".".join(map(str, [*numbers[:index], numbers[index] + 1, 0, 0][:3]))
        if (version := _parse(asked)) is None or version.local:
            raise ReleaseError(f"{asked!r} is no version to publish. Give one such as 0.2.0, or {', '.join(PARTS)}.")
        if version < self.version or any(version <= earlier for earlier in self.released()):
            newest = max([self.version, *self.released()])
            raise ReleaseError(f"{self.name} is at {newest} already. Give a later version than that.")
        return version

    def unreleased_notes(self) -> str:
        found = _UNRELEASED.search(self.changelog.read_text(encoding="utf-8")) if self.changelog.exists() else None
        if not (found and found[1].strip()):
            raise ReleaseError(f"{self.changelog} has nothing under `## Unreleased`. Say there what users get.")
        return found[1].strip()

    def set_version(self, version: Version) -> None:
        """The unreleased notes become this version's."""
        document, notes = self._document(), self.changelog.read_text(encoding="utf-8")
        document["project"]["version"] = str(version)
        self.project_file.write_text(tomlkit.dumps(document), encoding="utf-8")
        dated = _UNRELEASED.sub(lambda found: f"## Unreleased\n\n## {version}\n{found[1]}", notes, count=1)
        self.changelog.write_text(dated, encoding="utf-8")


def _parse(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def oldest_fitting_core(package: Package) -> Version | None:
    """The oldest released core that `package` admits, or None if it needs none."""
    if (wanted := package.requirement(CORE)) is None:
        return None
    released = Package.named(package.root, CORE).released()
    if not (fitting := [version for version in released if wanted.contains(version, prereleases=True)]):
        have = ", ".join(map(str, released)) or "none"
        raise ReleaseError(
            f"{package.name} needs {CORE}{wanted}, and no released core satisfies that (released: {have}). "
            f"Release {CORE} first, or run `git fetch --tags`."
        )
    return fitting[0]


def check_dependants(package: Package, version: Version) -> None:
    """Or the repository itself could no longer be installed."""
    for name, other in Package.all(package.root).items():
        wanted = other.requirement(package.name)
        if wanted is not None and not wanted.contains(version, prereleases=True):
            raise ReleaseError(f"{name} needs {package.name}{wanted}, which leaves {version} out. Widen that first.")

"""`tools/release` on a repository of small packages that need nothing from an index."""

import shutil
import subprocess
import tarfile
import zipfile

import pytest

from release.__main__ import main
from release.artifacts import build
from release.packages import Package
from tests.public_api import ROOT

pytestmark = pytest.mark.slow


def git(*words):
    return subprocess.check_output(["git", *words], text=True).strip()


def commit():
    git("add", "--all")
    git("commit", "--message=Change")


def write_package(root, name, code, needs=""):
    folder = root / "packages" / name
    (folder / "src" / f"gaudi_{name}").mkdir(parents=True, exist_ok=True)
    (folder / "src" / f"gaudi_{name}" / "__init__.py").write_text(f"{code}\ndef main(): print('{name} works')\n")
    (folder / "CHANGELOG.md").write_text("# Changelog\n\n## Unreleased\n\n- Something \\1 new.\n")
    (folder / "pyproject.toml").write_text(
        f'[project]\nname = "gaudi-{name}"\nversion = "0.1.0" # a remark\ndependencies = [{needs}]\n'
        f'scripts.gaudi-{name} = "gaudi_{name}:main"\n'
    )


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    git("init", "--quiet")
    git("config", "user.name", "test")
    git("config", "user.email", "test@localhost")
    (tmp_path / "pyproject.toml").write_text("dependency-groups.torch = []\n")
    write_package(tmp_path, "core", "old = 1")
    for name in ("audio", "vision"):
        write_package(tmp_path, name, "from gaudi_core import old", '"gaudi-core>=0.1,<1"')
    commit()
    git("tag", "gaudi-core-v0.1.0")
    return tmp_path


def state():
    return git("rev-parse", "HEAD"), git("tag"), git("status", "--porcelain")


def test_a_dry_run_changes_nothing_and_a_release_only_its_own_package(repository, capsys):
    before = state()
    assert main(["gaudi-audio", "minor", "--dry_run"]) == 0
    assert "audio works" in capsys.readouterr().out
    assert state() == before

    assert main(["audio", "minor"]) == 0
    versions = {name: str(package.version) for name, package in Package.all(repository).items()}
    assert versions == {"gaudi-audio": "0.2.0", "gaudi-core": "0.1.0", "gaudi-vision": "0.1.0"}
    assert git("describe") == "gaudi-audio-v0.2.0"
    assert git("diff", "--name-only", before[0]).split() == [
        "packages/audio/CHANGELOG.md",
        "packages/audio/pyproject.toml",
    ]
    assert '"0.2.0" # a remark' in (repository / "packages/audio/pyproject.toml").read_text()
    notes = (repository / "packages/audio/CHANGELOG.md").read_text()
    assert notes == "# Changelog\n\n## Unreleased\n\n## 0.2.0\n\n- Something \\1 new.\n"
    assert main(["audio", "patch"]) == 2
    assert "nothing under `## Unreleased`" in capsys.readouterr().err

    built = {path.name: path.read_bytes() for path in (repository / "dist").iterdir()}
    (repository / "dist").rename("earlier")
    assert main(["--from_tag", "gaudi-audio-v0.2.0"]) == 0
    assert {path.name: path.read_bytes() for path in (repository / "dist").iterdir()} == built
    assert len(built) == 2


def test_a_name_that_only_the_unreleased_core_has_stops_the_release(repository, capsys):
    write_package(repository, "core", "old = new = 1")
    write_package(repository, "audio", "from gaudi_core import new", '"gaudi-core>=0.1,<1"')
    commit()
    before = state()
    assert main(["audio", "minor"]) == 2
    assert "cannot import name 'new'" in capsys.readouterr().err
    assert state() == before


@pytest.mark.parametrize(
    ("change", "words", "cause"),
    [
        ("tag --delete gaudi-core-v0.1.0", "audio minor", "no released core satisfies that (released: none)"),
        ("status", "core 0.1.0", "gaudi-core is at 0.1.0 already"),
        ("status", "audio 0.0.9", "gaudi-audio is at 0.1.0 already"),
        ("status", "core major", "leaves 1.0.0 out"),
        ("status", "audio next", "'next' is no version"),
        ("status", "sound minor", "There is no package 'sound'"),
        ("rm packages/vision/CHANGELOG.md", "audio minor", "uncommitted changes"),
        ("tag gaudi-audio-v0.3.0", "--from_tag gaudi-audio-v0.3.0", "has the version 0.1.0"),
    ],
)
def test_refusals(repository, capsys, change, words, cause):
    git(*change.split())
    before = state()
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
    assert state() == before


@pytest.mark.parametrize("name", Package.all(ROOT))
def test_a_distribution_holds_its_source_and_nothing_else(name, tmp_path):
    package = Package.named(ROOT, name)
    shutil.copytree(ROOT / package.path, tmp_path / package.path, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / package.path / "data.csv").touch()
    sdist, wheel = build(Package(tmp_path, package.path))
    source = tmp_path / package.path / "src"
    files = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    with tarfile.open(sdist) as packed, zipfile.ZipFile(wheel) as zipped:
        assert {each for each in zipped.namelist() if ".dist-info/" not in each} == files
        beside = {each.split("/")[1] for each in packed.getnames()}
    assert beside == {"src", "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}

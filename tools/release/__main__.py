"""Release one package: raise its version, build it, try it in a clean environment and tag it. Uploads nothing."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from release.artifacts import build, export, try_out
from release.packages import CORE, Package, ReleaseError, check_dependants, oldest_fitting_core, run


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="release", description=__doc__)
    parser.add_argument("package", nargs="?", metavar="PACKAGE", help="such as gaudi-audio")
    parser.add_argument("version", nargs="?", metavar="VERSION", help="major, minor, patch, or a version")
    parser.add_argument("--dry_run", "--dry-run", action="store_true", help="check, build and try, but change nothing")
    parser.add_argument("--from_tag", metavar="TAG", help="instead, build a released package into dist/")
    return parser


def release(package: Package, asked: str, is_dry: bool, scratch: Path) -> None:
    root = package.root
    if run("git", "status", "--porcelain", "--untracked-files=no", folder=root):
        raise ReleaseError("The checkout has uncommitted changes. Commit them first: a release is built from git.")
    version, notes = package.next_version(asked), package.unreleased_notes()
    check_dependants(package, version)
    core_version, tag = oldest_fitting_core(package), package.tag(version)

    print(f"Building {package.name} {version}", flush=True)
    copy = export(package, "HEAD", scratch / "package")
    copy.set_version(version)
    sdist, wheel = build(copy)
    wheels = [wheel]
    if core_version:  # the oldest, so that a name which only a newer core has shows here
        core = Package.named(root, CORE)
        wheels.append(build(export(core, core.tag(core_version), scratch / "core"))[1])
    print(f"Trying {' and '.join(each.name for each in wheels)} in a clean environment", flush=True)
    (scratch / "trial").mkdir()
    print(try_out(package, wheels, scratch / "trial"))
    if is_dry:
        print(f"\nThe dry run passed, and changed nothing. A release would commit and tag {tag}:\n{notes}")
        return

    files = package.project_file, package.changelog
    package.set_version(version)
    try:
        run("git", "commit", "--message", f"Release {package.name} {version}", "--", *files, folder=root)
    except ReleaseError:
        run("git", "checkout", "HEAD", "--", *files, folder=root)
        raise
    run("git", "tag", "--annotate", tag, "--message", f"{package.name} {version}\n\n{notes}", folder=root)
    _keep([sdist, wheel], root)
    print(f"\nTagged {tag}. To publish it, run: git push --atomic origin HEAD {tag}")


def build_tag(root: Path, tag: str, scratch: Path) -> None:
    name, _, version = tag.rpartition("-v")
    package = Package.named(root, name or tag)
    copy = export(package, tag, scratch / "package")
    if str(copy.version) != version:
        raise ReleaseError(f"At {tag}, {name} has the version {copy.version}. Let this tool make the tags.")
    _keep(build(copy), root)


def _keep(files: Sequence[Path], root: Path) -> None:
    (root / "dist").mkdir(exist_ok=True)
    for file in files:
        print("Built", shutil.copy(file, root / "dist"))


def main(words: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(words)
    if (args.package or args.dry_run) if args.from_tag else not args.version:
        parser.error("give a package and a version, or --from_tag alone")
    try:
        root = Path(run("git", "rev-parse", "--show-toplevel", folder=Path.cwd()))
        with tempfile.TemporaryDirectory(prefix="release-") as scratch:
            if args.from_tag:
                build_tag(root, args.from_tag, Path(scratch))
            else:
                release(Package.named(root, args.package), args.version, args.dry_run, Path(scratch))
    except ReleaseError as error:
        print(f"release: error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

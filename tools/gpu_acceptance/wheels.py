"""Brings p2ptree to a machine with no network: `wheels.py FOLDER TARGET` installs from what `fill` saved."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

_REPO = Path(__file__).resolve().parents[2]
_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
_FOR_TESTS = ("pytest", "pytest-timeout")
_GLIBC_MINORS = range(17, 29)  # pip matches a platform exactly, so each is named


def _requirements() -> list[str]:
    project = tomllib.loads((_REPO / "pyproject.toml").read_text(encoding="utf-8"))
    return [*project["build-system"]["requires"], *project["project"]["dependencies"], *_FOR_TESTS]


def fill(folder: Path, python_version: str, processor: str) -> int:
    """Downloads all but CuPy, torch, CMake and the compiler. Returns pip's exit status."""
    platforms = [f"manylinux2014_{processor}", *(f"manylinux_2_{n}_{processor}" for n in _GLIBC_MINORS)]
    target = ["--only-binary=:all:", f"--python-version={python_version}"]
    target += [f"--platform={platform}" for platform in platforms]
    return subprocess.call([*_PIP, "download", "--quiet", f"--dest={folder}", *target, *_requirements()])


def install(folder: str, target: str) -> None:
    """Puts what this Python lacks, and this clone's p2ptree, in `target`, which must be on PYTHONPATH.

    Left to itself pip would put everything there, and hide the versions that CuPy and torch were built for.
    """
    offline = (*_PIP, "install", "--quiet", "--no-index", f"--find-links={folder}")
    trial = (*offline, "--dry-run", "--break-system-packages", "--report=-", *_requirements())
    lacking = json.loads(subprocess.check_output(trial))["install"]
    into_target = (*offline, "--no-deps", "--root-user-action=ignore", f"--target={target}")
    if lacking:
        subprocess.check_call([*into_target, *(wheel["download_info"]["url"] for wheel in lacking)])
    build = ("--no-build-isolation", f"--config-settings=build-dir={target}/.build")
    subprocess.check_call([*into_target, *build, _REPO])
    print(
        json.dumps({"added": {wheel["metadata"]["name"]: wheel["metadata"]["version"] for wheel in lacking}})
    )


if __name__ == "__main__":
    try:
        install(*sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit(
            "pip could not install p2ptree; fill the folder with --fill-wheels for this Python's version"
        )

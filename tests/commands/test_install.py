"""The package as users get it: built by pip, and installed away from the checkout."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from ebbtide._launcher.preload import find_preload_library
from support import MIB, PAGING_JOB, ROOT, code, read_stats, require, run, run_stock

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
BUILD_SECONDS = 540
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


@pytest.fixture
def folder():
    """A temporary directory that every user can enter, unlike pytest's own."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    # From the objects of `make build`. The install from git is the one that starts from nothing.
    reuse = ["--no-build-isolation", "--config-settings=build-dir=build/editable"]
    reuse += ["--config-settings=cmake.build-type=RelWithDebInfo"]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [*PIP, "wheel", "--no-deps", *reuse, "-w", directory, ROOT]
    run(command, env=path, timeout=BUILD_SECONDS).succeeded()
    return next(directory.glob("ebbtide-*.whl"))


def install(requirement, venv, python=sys.executable):
    run([python, "-m", "venv", "--without-pip", venv], umask=0o022).succeeded()
    command = [*PIP, "--python", venv / "bin/python", "install", "--no-compile", requirement]
    run(command, timeout=BUILD_SECONDS, umask=0o022).succeeded()
    return venv / "bin/ebbtide"


def assert_pages(ebbtide, folder, **options):
    command = [ebbtide, "run", "--budget", "256M", "--stats", "stats.json", *code(PAGING_JOB)]
    outcome = run(command, cwd=folder, **options).succeeded()
    assert outcome.stdout == run_stock(*code(PAGING_JOB)).succeeded().stdout
    stats = read_stats(folder / "stats.json")
    assert stats["budget_held"]
    assert stats["spill_written_bytes"] >= 256 * MIB


def python_for_nobody():
    """An interpreter of this version that an ordinary user can run: root's may be private."""
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        probe = [python, *code("import sys, venv; print(sys.version_info[:2])")]
        try:
            if run(probe, cwd="/", **NOBODY).stdout == f"{sys.version_info[:2]}\n":
                return python
        except OSError:
            continue
    pytest.skip("no Python of this version can be run as an ordinary user")


def test_a_wheel_pages_from_a_path_with_a_space(wheel, folder):
    assert_pages(install(wheel, folder / "my venv"), folder)


@pytest.mark.long
def test_an_install_from_git_pages(folder):
    require("git", "-C", ROOT, "cat-file", "-e", "HEAD:pyproject.toml")
    assert_pages(install(f"git+{ROOT.as_uri()}", folder / "venv"), folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests ran as an ordinary user already")
def test_an_ordinary_user_without_a_home_can_page(wheel, folder):
    ebbtide = install(wheel, folder / "venv", python_for_nobody())
    assert_pages(ebbtide, folder, env={"HOME": "/nonexistent", "EBBTIDE_SPILL_DIR": ""}, **NOBODY)


def test_the_preload_library_exports_only_c_functions():
    listing = run(["nm", "--dynamic", "--defined-only", find_preload_library()]).succeeded().stdout
    symbols = {tuple(line.split()[1:]) for line in listing.splitlines()}
    assert ("T", "malloc") in symbols
    assert [name for kind, name in symbols if kind != "T" or name.startswith("_Z")] == []


def test_the_preload_library_needs_only_libc():
    listing = (
        run(["readelf", "--dynamic", find_preload_library()], env={"LC_ALL": "C"})
        .succeeded()
        .stdout
    )
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", listing))
    # Before glibc 2.34, libdl and libpthread were parts of it in files of their own.
    assert {name for name in needed if not name.startswith("ld-")} - {"libdl", "libpthread"} == {
        "libc"
    }

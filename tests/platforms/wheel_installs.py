"""Builds the wheels, and installs them on interpreters from conda-forge."""

import functools
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from host import build
from toolchain import CACHE, python_prefix

from support import ROOT, Outcome, read_stats, require, run, run_stock
from support.parity import CASES, assert_paged

MACHINE = platform.machine()


@functools.cache
def wheel(version, machine=MACHINE):
    """A wheel of the checkout as it is now. `version` is one of build_wheels.PYTHONS."""
    require("micromamba", "--version")
    output = CACHE / "wheels" / f"{version}-{machine}" / "checked"
    shutil.rmtree(output, ignore_errors=True)
    options = ["--machine", machine, "--python", version, "--output", output]
    build([sys.executable, ROOT / "scripts/build_wheels.py", *options])
    (built,) = output.glob("*.whl")
    return built


@functools.cache
def python_with_wheel(version, wheel_version, *packages):
    """The interpreter of a virtual environment, into which nothing had to be compiled."""
    built = wheel(wheel_version)
    venv = CACHE / f"venv{version}"
    python = venv / "bin/python"
    if not (venv / "bin/pip").exists():
        base = python_prefix(version) / "bin/python"
        build([base, "-m", "venv", venv])
    install = [python, "-m", "pip", "install", "--only-binary=:all:"]
    build([*install, "--force-reinstall", "--no-deps", built])
    build([*install, "--no-compile", built, *packages])
    # Most of the packages' modules are never imported, so only these are compiled.
    warm_up = [python, "-c", "import numpy, ebbtide._commands.cli, ebbtide._launcher.__main__"]
    run(warm_up, env={"PYTHONDONTWRITEBYTECODE": ""}).succeeded()
    return python


@functools.cache
def stock_output(case):
    """The cases work on integers, so every platform must print the same."""
    return run_stock(CASES / f"{case}.py").succeeded().stdout


def run_capped(python, budget_mib, *arguments, **options):
    """Runs `ebbtide run ARGUMENTS` by the command `python`, under a limit equal to the budget."""
    with tempfile.TemporaryDirectory() as directory:
        stats = Path(directory, "stats.json")
        flags = ["--budget", f"{budget_mib}M", "--stats", stats]
        command = [*python, "-m", "ebbtide", "run", *flags, *arguments]
        ended = run(command, cap_mib=budget_mib, **options).succeeded()
        outcome = Outcome(ended.status, ended.stdout, ended.stderr, read_stats(stats))
    assert_paged(outcome)
    return outcome

"""Compiles and runs the C programs in tests/programs."""

import atexit
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from support import ROOT, Outcome, Word, require, run, run_ebbtide

SOURCES = ROOT / "tests" / "programs"
COMPILER = os.environ.get("CC", "cc")
# Built-ins are off, so that each call in the source is the call that is made.
_FLAGS = ("-O1", "-g", "-pthread", "-D_GNU_SOURCE", "-fno-builtin", "-U_FORTIFY_SOURCE")


@functools.cache
def _build_directory() -> Path:
    directory = tempfile.mkdtemp(prefix="ebbtide-tests-")
    atexit.register(shutil.rmtree, directory)
    return Path(directory)


@functools.cache
def program(name: str, *flags: Word) -> Path:
    require(COMPILER, "--version")
    return compile_into(Path(tempfile.mkdtemp(dir=_build_directory())), COMPILER, name, *flags)


def compile_into(directory: Path, compiler: Word, name: str, *flags: Word) -> Path:
    source, output = SOURCES / f"{name}.c", directory / name
    run([compiler, *_FLAGS, "-o", output, source, *flags, "-ldl", "-lm", "-lrt"]).succeeded()
    return output


def library(name: str, *flags: Word) -> Path:
    return program(name, "-shared", "-fPIC", *flags)


def cases_of(*names: str) -> list[tuple[str, str]]:
    """Each program's name with each of its CASEs."""
    return [
        (name, case)
        for name in names
        for case in re.findall(r"^CASE\((\w+)\)", (SOURCES / f"{name}.c").read_text(), re.M)
    ]


def run_plainly(*command: Word, **options: Any) -> Outcome:
    """Runs the command on the stock system, in an empty directory."""
    with tempfile.TemporaryDirectory() as directory:
        return run(command, cwd=directory, **options)


def run_paged(*command: Word, torture: bool = True, **options: Any) -> Outcome:
    """Runs the command on the smallest budget, in an empty directory."""
    flags = ["--quiet", *(["--torture"] if torture else []), *options.pop("flags", ())]
    with tempfile.TemporaryDirectory() as directory:
        return run_ebbtide("--", *command, budget="64M", flags=flags, cwd=directory, **options)

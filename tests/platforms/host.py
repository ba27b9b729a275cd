"""What the rows build with: this machine's programs, pip, Debian's packages, and a cache."""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from toolchain import CACHE

from support import run

BUILD_SECONDS = 3000


def require_programs(packages):
    """Installs the Debian package of each missing program, or skips the test."""
    wanted = [package for program, package in packages.items() if shutil.which(program) is None]
    if not wanted:
        return
    if os.geteuid() != 0 or shutil.which("apt-get") is None:
        pytest.skip(f"needs Debian's {', '.join(wanted)}")
    apt = ["apt-get", "-o", "DPkg::Lock::Timeout=600", "--yes", "--no-install-recommends"]
    run([*apt, "update"], timeout=BUILD_SECONDS)
    build([*apt, "install", *wanted])


def build(command, **options):
    """Runs a step that may take long, and must succeed."""
    return run(command, timeout=BUILD_SECONDS, **options).succeeded()


def pip(*arguments):
    build([sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments])


def bootstrap(packages, target, *options):
    """Makes a root file system of Debian 12, as a directory or as a tar file."""
    require_programs({"mmdebstrap": "mmdebstrap"})
    # How this machine reaches its mirrors.
    settings = run(["apt-config", "dump", "--no-empty", "Acquire"]).stdout.splitlines()
    command = ["mmdebstrap", "--variant=essential", f"--include={packages}", *options]
    command += [f"--aptopt={line}" for line in settings if "Check-" in line or "Proxy" in line]
    command += [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")]
    build([*command, "bookworm", target])


def cached(name, fill, *recipe):
    """A directory that `fill` has filled, now or in an earlier run with the same recipe."""
    directory = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not directory.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            fill(draft)
            draft.rename(directory)
    return directory

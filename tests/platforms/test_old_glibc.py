"""The wheel in a file system that has glibc 2.28, as RHEL 8 does, and nothing of this machine's."""

import functools
import os

import pytest
from toolchain import CONDA_PLATFORMS, Toolchain, conda_environment
from wheel_installs import MACHINE, python_with_wheel, run_capped, stock_output

from support import ROOT, code, require, run
from support.c_programs import SOURCES
from support.parity import CASES

pytestmark = pytest.mark.platform


@functools.cache
def inside(glibc):
    """The words that run a command there. It has no lz4, zstd or compiler on its paths."""
    python_with_wheel("3.11", "3.11", "pytest", "pytest-timeout")
    tools = conda_environment("shell", "bash", "bubblewrap", "coreutils") / "bin"
    if glibc == "2.28":
        sysroot = Toolchain.install(MACHINE).sysroot
    else:
        prefix = conda_environment(f"glibc{glibc}", f"sysroot_{CONDA_PLATFORMS[MACHINE]}={glibc}")
        (sysroot,) = prefix.glob("*/sysroot")
    words = [
        tools / "bwrap",
        "--ro-bind",
        sysroot / "lib64",
        "/lib64",
        "--symlink",
        "lib64",
        "/lib",
    ]
    words += ["--symlink", tools, "/usr/bin", "--symlink", tools / "bash", "/bin/sh"]
    words += ["--symlink", tools / "true", "/bin/true"]
    words += ["--dev", "/dev", "--proc", "/proc"]
    for folder in ("/sys", "/tmp", "/var/tmp", ROOT, os.environ.get("EBBTIDE_SPILL_DIR", "/tmp")):
        words += ["--bind", folder, folder]
    words += ["--setenv", "PATH", "/bin:/usr/bin", "--setenv", "HOME", "/tmp", "--chdir", "/tmp"]
    # NumPy and our modules expect the system to have a C++ library.
    compilers = Toolchain.install(MACHINE).prefix
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):
        words += ["--ro-bind", compilers / "lib" / name, f"/usr/lib64/{name}"]
    require(*words, "true")
    return words


def python_in(glibc="2.28"):
    return [*inside(glibc), python_with_wheel("3.11", "3.11", "pytest", "pytest-timeout")]


def test_it_is_that_glibc():
    program = code("import os; print(os.confstr('CS_GNU_LIBC_VERSION'))")
    assert run([*python_in(), *program]).succeeded().stdout == "glibc 2.28\n"


def test_doctor_passes_and_finds_the_codecs():
    report = " ".join(run([*python_in(), "-m", "ebbtide", "doctor"]).succeeded().stdout.split())
    assert "the built-in lz4 is 1." in report
    assert "the built-in zstd is 1." in report


@pytest.mark.parametrize(
    ("case", "env"),
    [
        ("fork_isolation", {"_EBBTIDE_COMPRESSION": "always"}),
        ("signals_faulthandler_masked", {}),
        ("threads_neighbour_slices", {}),
        # RHEL 8's own kernel cannot trap system calls.
        ("file_save_load", {"_EBBTIDE_PAGE_ALL": "off"}),
    ],
)
def test_a_case_gives_stocks_digest(case, env):
    outcome = run_capped(python_in(), 256, CASES / f"{case}.py", env=env)
    assert outcome.stdout == stock_output(case)
    if "_EBBTIDE_COMPRESSION" in env:
        assert outcome.stats["compression_saved_bytes"] > 0


def test_the_c_programs_pass_as_on_stock():
    """Most of the differences between one glibc and another are in threads, signals and exec."""
    names = ("preload_calls", "preload_signals", "preload_traps", "last_thread", "libc_versions")
    files = [ROOT / f"tests/run/test_{name}.py" for name in names]
    command = [
        *python_in(),
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "--maxfail=8",
        "-k",
        "as_on_stock",
        *files,
    ]
    outcome = run(command, env={"CC": str(Toolchain.install(MACHINE).tool("gcc"))}, timeout=1800)
    assert "skipped" not in outcome.succeeded().stdout


def test_a_child_of_pidfd_spawn_joins_the_job_under_glibc_2_39(tmp_path):
    executable = tmp_path / "libc_versions"
    compiler = [Toolchain.install(MACHINE).tool("gcc"), "-D_GNU_SOURCE", "-pthread"]
    run([*compiler, SOURCES / "libc_versions.c", "-o", executable, "-ldl", "-lrt"]).succeeded()
    paged = [*python_in("2.39"), "-m", "ebbtide", "run", "--budget", "64M", "--torture", "--"]
    # With traps, the exec itself would be seen.
    run([*paged, executable, "spawns_with_a_pidfd"], env={"_EBBTIDE_PAGE_ALL": "off"}).succeeded()
    run([*paged, executable, "spawns_with_a_pidfd"]).succeeded()

"""A message about memory that cannot be moved, or about a refusal, names the measured cause."""

import errno
import resource

import pytest

from ebbtide._launcher.breakdown import KINDS, Breakdown, ProcessShare
from ebbtide._launcher.causes import explain
from ebbtide._system.ulimits import blame_limit
from support import MIB, code, require, run_ebbtide
from support.parity import warnings_in


def overflow(program):
    """Returns the one warning, and the kinds of memory in the stats file."""
    outcome = run_ebbtide(*code(program), budget="128M").succeeded()
    assert not outcome.stats["budget_held"]
    (warning,) = warnings_in(outcome)
    return warning, outcome.stats["breakdown"]["kinds"]


def test_shared_memory_is_named():
    warning, kinds = overflow("""
        import mmap, time
        import numpy as np
        np.frombuffer(shared := mmap.mmap(-1, 160 << 20), np.uint8)[:] = 1
        time.sleep(1)
    """)
    assert "What cannot be moved: shared memory" in warning
    assert "Share a file on disk" in warning
    assert 150 * MIB < kinds["shared"] < 170 * MIB


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "large.c").write_text("""
        #include <string.h>
        #include <unistd.h>
        char table[160 << 20];
        void fill_table(void) { memset(table, 1, sizeof table); }
        void fill_stack(void) { char block[4 << 20]; memset(block, 1, sizeof block); sleep(2); }
    """)
    require("cc", "-O0", "-shared", "-fPIC", "-o", folder / "large.so", folder / "large.c")
    return str(folder / "large.so")


def test_static_data_is_named(library):
    warning, kinds = overflow(f"""
        import ctypes, time
        ctypes.CDLL({library!r}).fill_table()
        time.sleep(1)
    """)
    assert "What cannot be moved: the static data of libraries" in warning
    assert 150 * MIB < kinds["static"] < 175 * MIB


def test_stacks_are_named(library):
    warning, kinds = overflow(f"""
        import ctypes, threading
        threading.stack_size(8 << 20)
        for _ in range(40):
            threading.Thread(target=ctypes.CDLL({library!r}).fill_stack).start()
    """)
    assert "What cannot be moved: threads' stacks" in warning
    assert "Use fewer threads" in warning
    assert 140 * MIB < kinds["stacks"] < 175 * MIB


def explained(processes, **kinds):
    shares = (ProcessShare(100 + rank, "python", size * MIB) for rank, size in enumerate(processes))
    sizes = {kind: kinds.get(kind, 0) * MIB for kind in KINDS}
    return explain(
        Breakdown(sizes, tuple(shares), len(processes)), 200 * MIB, set(), {}, "raise it"
    )


def test_fewer_processes_are_advised_only_if_fewer_would_fit():
    assert explained([50] * 5, private=250).endswith("Start fewer processes, or raise it")
    text = explained([230, 5, 5, 5, 5], static=250)
    assert "Of 5 processes, most is in python 100 (230 MiB)" in text
    assert text.endswith("Import less, or raise it")


def test_a_paused_process_and_other_tenants_are_named():
    assert "Continue that process" in explained([150, 20, 20], paused=140, private=50)
    assert "cgroup's other processes" in explained([20], outside=170, private=20)


def test_nothing_is_blamed_that_was_not_seen_to_fill_the_budget():
    assert "grew between measurements" in explained([20], private=20, paged=170)
    assert explained([]).startswith("No measurement shows")


def test_a_refusal_by_the_limit_on_file_sizes_names_it():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 10, 64 << 10))

    outcome = run_ebbtide("-c", "", preexec_fn=limit_file_size)
    assert outcome.status == 2
    assert "ulimit -f allows files of only 64 KiB" in outcome.stderr


def test_a_refusal_by_the_limit_on_processes_names_it(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (30, 30))
    assert "raise ulimit -u, which is 30, or the cgroup's pids.max" in blame_limit(errno.EAGAIN)
    assert blame_limit(errno.EIO) is None

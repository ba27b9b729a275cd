"""One budget for the whole job, across fork, spawn and exec, under a kernel limit."""

import textwrap

import pytest

from support import MIB, WITHOUT_TRAPS, code, run_ebbtide
from support.parity import run_within

# Each row of a table holds one number, so that a page in the wrong place shows.
TABLES = """
import os, signal, subprocess, sys, threading, time
import numpy as np

def table(mib, first):
    return np.repeat(np.arange(first, first + mib), 1 << 17).reshape(mib, -1)

def holds(rows, first):
    return all(row.min() == row.max() == number for number, row in enumerate(rows, first))

def fork(work):
    if (pid := os.fork()) == 0:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return pid

def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0
"""


def with_tables(source):
    return ["-c", TABLES + textwrap.dedent(source)]


def test_three_generations_write_at_once_and_see_only_their_own_writes():
    program = with_tables("""
        def rewrite(first, step):
            np.add(data, step, out=data)
            return holds(data, first + step)

        def child():
            grandchild = fork(lambda: rewrite(0, 3000))
            return rewrite(0, 2000) and succeeded(grandchild) and holds(data, 2000)

        data = table(300, 0)
        pid = fork(child)
        assert rewrite(0, 1000) and succeeded(pid) and holds(data, 1000)
    """)
    assert run_within(256, *program).stats["processes"] == 3


def test_a_child_keeps_what_its_parent_frees_and_outlives_it():
    program = with_tables("""
        def child():
            os.close(writer)
            os.read(reader, 1)
            print(holds(data, 0), flush=True)

        data = table(300, 0)
        reader, writer = os.pipe()
        fork(child)
        del data
        assert holds(table(300, 5000), 5000)
    """)
    # The launcher ends with the parent, as a shell's wait would.
    assert run_ebbtide(*program).succeeded().stdout == "True\n"


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.Popen(command).pid",
        "os.posix_spawn(command[0], command, {})",
        "fork(lambda: os.execve(command[0], command, {}))",
        "subprocess.Popen(['env', '-i', 'sh', '-c', '\"$@\"', 'sh', *command]).pid",
    ],
    ids=["subprocess", "spawn_without_environment", "exec_without_environment", "env_and_shell"],
)
def test_a_new_program_shares_the_budget(start):
    program = with_tables(f"""
        data = table(200, 0)
        command = [sys.executable, *{with_tables("assert holds(table(200, 7), 7)")!r}]
        assert succeeded({start}) and holds(data, 0)
    """)
    assert run_within(256, *program).stats["peak_live_bytes"] >= 400 * MIB


def test_a_program_that_replaces_itself_leaves_nothing_behind():
    program = with_tables("""
        data = table(300, 0)
        assert holds(data, 0)
        if len(sys.orig_argv) < 6:
            os.execv(sys.executable, [*sys.orig_argv, "again"])
    """)
    stats = run_within(256, *program).stats
    assert stats["processes"] == 4
    assert stats["peak_spill_bytes"] <= 320 * MIB


def test_a_killed_childs_memory_and_disk_come_back():
    program = with_tables("""
        def hoard():
            hoarded = table(400, 0)
            os.kill(os.getpid(), signal.SIGKILL)

        for _ in range(3):
            os.waitid(os.P_PID, fork(hoard), os.WEXITED | os.WNOWAIT)  # it stays a zombie
        data = table(160, 0)
        assert holds(data, 0)
        print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    """)
    outcome = run_ebbtide(*program, cap_mib=256, flags=["--spill-limit=320M"]).succeeded()
    assert int(outcome.stdout) > 160 * MIB
    assert outcome.stats["spill_written_bytes"] > 3 * 144 * MIB


def test_disk_use_stays_bounded_over_200_forks():
    program = with_tables("""
        def child(rows):
            rows += 9000
            return holds(rows, rows[0, 0])

        data = table(200, 0)
        for index in range(200):
            pid = fork(lambda: child(data[index : index + 2]))
            data[index] += 1000
            assert succeeded(pid)
        assert holds(data, 1000)
    """)
    stats = run_within(128, *program).stats
    assert stats["processes"] == 201
    assert stats["peak_spill_bytes"] < 256 * MIB


def test_forking_while_other_threads_page_and_make_system_calls():
    program = with_tables("""
        def sweep():
            while not done.is_set():
                np.add(busy, 1, out=busy)
                sweeps.append(None)

        def copy():
            # A child's end can cut a read of a device short, as docs/safety.md says.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            with open("/dev/zero", "rb", buffering=0) as zeros:
                while not done.is_set():
                    assert zeros.readinto(np.ones(1 << 20)) == 8 << 20

        quiet, busy = table(100, 0), table(200, 0)
        done, sweeps = threading.Event(), []
        threads = [threading.Thread(target=work) for work in (sweep, copy)]
        for thread in threads:
            thread.start()
        try:
            for first in range(0, 100, 4):
                assert succeeded(fork(lambda: holds(quiet[first : first + 4] + 1, first + 1)))
        finally:
            done.set()
        for thread in threads:
            thread.join()
        assert holds(quiet, 0) and holds(busy, len(sweeps))
    """)
    assert "Traceback" not in run_within(256, *program).stderr


def test_a_suspended_child_does_not_hang_its_parent():
    program = with_tables("""
        def child():
            own = table(100, 0)
            os.kill(os.getpid(), signal.SIGSTOP)
            return holds(own, 0)

        pid = fork(child)
        os.waitpid(pid, os.WUNTRACED)
        assert holds(table(300, 9), 9)
        os.kill(pid, signal.SIGCONT)
        assert succeeded(pid)
    """)
    run_within(256, *program)


def test_losing_the_memory_gauge_does_not_end_the_program():
    program = """
        import ctypes, os, time

        block = bytearray(32 << 20)
        libc = ctypes.CDLL("libc.so.6")
        libc.dlvsym.restype = ctypes.c_void_p
        handle = ctypes.c_void_p(libc._handle)
        unhooked = (libc.dlvsym(handle, b"close", b"GLIBC_" + v) for v in (b"2.2.5", b"2.17"))
        close = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(next(filter(None, unhooked)))
        for name in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{name}").endswith("/statm"):
                print(close(int(name)), flush=True)
        time.sleep(0.5)
        print("finished")
    """
    assert run_ebbtide(*code(program), env=WITHOUT_TRAPS).succeeded().stdout == "0\nfinished\n"

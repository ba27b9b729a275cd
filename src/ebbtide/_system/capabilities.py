"""Probes what this machine can do. The launcher stores the result in the ledger for the job."""

import ctypes
import fcntl
import functools
import mmap
import os
import signal
import struct
import time
from collections.abc import Mapping

from ebbtide import _core
from ebbtide._base.procfs import PROC, read_counter
from ebbtide._base.sizes import KIB, MIB
from ebbtide._system.linux import create_memory_file

# The sample must contain an aligned huge page, wherever it is mapped.
_SAMPLE_BYTES = 4 * MIB
_MAX_READS = 200
_SET_SYSCALL_USER_DISPATCH = 59


def is_switched_off(capability: str) -> bool:
    """Tests list capabilities in this variable, to behave as on a machine that lacks them."""
    return capability in os.environ.get("_EBBTIDE_WITHOUT", "").split(",")


def probe_capabilities() -> _core.Capabilities:
    """Call it on the main thread, as `has_growth_timers`."""
    # No counter there could show what a fork copies, so their absence stands for gVisor's way.
    forks_copy_huge_pages = not has_process_counters()
    return _core.Capabilities(_measure_fill_rate(), has_growth_timers(), forks_copy_huge_pages)


def has_growth_timers() -> bool:
    """Call it on the main thread, since it installs a signal handler for a moment."""
    return not is_switched_off("growth_timers") and _timers_spare_system_calls()


def has_byte_locks() -> bool:
    """Whether an open file description can lock one byte of a file. gVisor's cannot."""
    if is_switched_off("byte_locks"):
        return False
    with open(create_memory_file("ebbtide-probe"), "wb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 1, 0))
        except OSError:
            return False
    return True


@functools.cache
def has_process_counters() -> bool:
    """Whether /proc tells a process's own memory from the files that it maps. gVisor's does not."""
    counter = read_counter(PROC / "self/status", "RssAnon")
    return bool(counter) and not is_switched_off("process_counters")


def best_subpage_method() -> _core.SubpageMethod:
    """The first method that a job's processes try. Tests rule out the better ones."""
    return _core.SubpageMethod[os.environ.get("_EBBTIDE_SUBPAGES", "userfaultfd").upper()]


def can_trap_system_calls() -> bool:
    """Whether the preload can use Syscall User Dispatch, which each process tries for itself.

    The probe turns it off, which changes nothing and fails where the kernel lacks it.
    """
    if os.uname().machine != "x86_64":
        return False
    off = [ctypes.c_ulong(0)] * 4
    return bool(ctypes.CDLL(None).prctl(_SET_SYSCALL_USER_DISPATCH, *off) == 0)


def pages_all_memory(environment: Mapping[str, str]) -> bool:
    """Whether a job with this environment has its objects and its allocators' mappings paged."""
    return environment.get("_EBBTIDE_PAGE_ALL") != "off" and can_trap_system_calls()


def _measure_fill_rate() -> int:
    """Returns the bytes per microsecond that all processors together can first touch."""
    # The first round may wait for a hypervisor, or for the kernel to find a huge page.
    nanoseconds = min(_time_to_fill() for _ in range(2))
    return max(1000 * _SAMPLE_BYTES * len(os.sched_getaffinity(0)) // max(nanoseconds, 1), 1)


def _time_to_fill() -> int:
    marks = bytes(_SAMPLE_BYTES // mmap.PAGESIZE)
    with mmap.mmap(-1, _SAMPLE_BYTES, flags=mmap.MAP_PRIVATE) as memory:
        start = time.perf_counter_ns()
        memory[:: mmap.PAGESIZE] = marks
        return time.perf_counter_ns() - start


def _timers_spare_system_calls() -> bool:
    """Whether a timer on processor time waits until the system call under way has returned.

    Reading /dev/zero takes long, and comes up short as soon as a signal is pending.
    """
    buffers = [bytearray(64 * KIB)] * 1024
    fired = []
    former = signal.signal(signal.SIGPROF, lambda *_: fired.append(True))
    try:
        with open("/dev/zero", "rb", buffering=0) as zeros:
            signal.setitimer(signal.ITIMER_PROF, 1e-4)
            for _ in range(_MAX_READS):
                if os.readv(zeros.fileno(), buffers) != len(buffers) * len(buffers[0]):
                    return False
                if fired:
                    return True
    except OSError:
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, former)
    return False

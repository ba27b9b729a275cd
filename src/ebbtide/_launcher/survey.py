"""Measures a whole process tree from outside, as the kernel would charge it."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from ebbtide._base.procfs import PROC, read_counters, read_text
from ebbtide._base.sizes import KIB, MIB
from ebbtide._launcher.sandbox_memory import SandboxMemory
from ebbtide._system.capabilities import has_process_counters

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
# Below this, counting shared memory once for each process errs by too little to matter.
_NOTABLE_SHARED_BYTES = 4 * MIB
# Beside page tables, the kernel holds a stack and a record for each thread, and a few thousand
# mappings for each process.
_KERNEL_BYTES_PER_THREAD = 32 * KIB
_KERNEL_BYTES_PER_PROCESS = 256 * KIB


class TreeMemory(NamedTuple):
    anonymous: int
    shared: int  # only the part that is mapped
    kernel: int


@dataclass(frozen=True)
class _Process:
    name: str
    parent: int
    alive: bool
    forked: bool
    paused: bool
    clock_ticks: int  # of processor time, with that of the children that it has reaped


class ProcessTree:
    """This process's descendants. It must be their subreaper, or orphans leave the tree."""

    def __init__(self) -> None:
        self._root = os.getpid()
        self._unrelated: set[int] = set()
        self._members: dict[int, _Process] = {}
        self.latest: dict[int, TreeMemory] = {}  # of each process, at the last measurement
        self.processor_seconds = 0.0  # of all descendants so far, at the last refresh
        self._sandbox = None if has_process_counters() else SandboxMemory()

    @property
    def is_measurable(self) -> bool:
        return self._sandbox is None or self._sandbox.is_measurable

    def pids(self) -> list[int]:
        """The living descendants at the last refresh."""
        return [pid for pid, process in self._members.items() if process.alive]

    def name_of(self, pid: int) -> str:
        return self._members[pid].name

    def is_paused(self, pid: int) -> bool:
        return self._members[pid].paused

    def refresh(self) -> None:
        listed = {int(name) for name in os.listdir(PROC) if name.isdigit()} - {self._root}
        self._unrelated &= listed
        found = {pid: known for pid in listed - self._unrelated if (known := _describe(pid))}
        self._members = {}
        for pid in found:
            ancestor = pid
            for _ in found:  # bounded, since a reused number can make a loop
                if ancestor in found:
                    ancestor = found[ancestor].parent
            if ancestor == self._root:
                self._members[pid] = found[pid]
            elif ancestor == 0 or ancestor in self._unrelated:
                self._unrelated.add(pid)
        reaped, ticks = os.times(), sum(each.clock_ticks for each in self._members.values())
        self.processor_seconds = (
            reaped.children_user + reaped.children_system + ticks / os.sysconf("SC_CLK_TCK")
        )

    def measure(self) -> TreeMemory:
        """Returns the memory that the kernel cannot reclaim, including this process's own."""
        if self._sandbox is not None:
            return TreeMemory(self._sandbox.job_bytes(), shared=0, kernel=0)
        statuses = {pid: _status(pid) for pid in (self._root, *self.pids())}
        shared = sum(status.get("RssShmem", 0) for status in statuses.values()) * KIB
        overlapping = shared > _NOTABLE_SHARED_BYTES or any(
            process.alive and process.forked for process in self._members.values()
        )
        # Only a walk of the page tables tells shared pages apart, and it is far slower.
        self.latest = {
            pid: _memory_of(status, _proportional_sizes(pid) if overlapping else {})
            for pid, status in statuses.items()
        }
        return TreeMemory(*map(sum, zip(*self.latest.values(), strict=True)))


def _memory_of(status: dict[str, int], shares: dict[str, int]) -> TreeMemory:
    threads = status.get("Threads", 0) * _KERNEL_BYTES_PER_THREAD
    return TreeMemory(
        anonymous=shares.get("Pss_Anon", status.get("RssAnon", 0)) * KIB,
        shared=shares.get("Pss_Shmem", status.get("RssShmem", 0)) * KIB,
        kernel=status.get("VmPTE", 0) * KIB + threads + _KERNEL_BYTES_PER_PROCESS,
    )


def _describe(pid: int) -> _Process | None:
    head, _, tail = read_text(f"{PROC}/{pid}/stat").rpartition(") ")
    fields = tail.split()
    if not fields:
        return None
    state, parent, flags, threads = fields[0], int(fields[1]), int(fields[6]), int(fields[17])
    # A process whose main thread has ended looks like a zombie.
    alive = state not in "ZX" or threads > 1
    return _Process(
        head.partition("(")[2],
        parent,
        alive,
        forked=bool(flags & _FORKED_WITHOUT_EXEC),
        paused=state in "Tt",
        clock_ticks=sum(map(int, fields[11:15])),
    )


def _status(pid: int) -> dict[str, int]:
    return read_counters(f"{PROC}/{pid}/status", "RssAnon", "RssShmem", "VmPTE", "Threads")


def _proportional_sizes(pid: int) -> dict[str, int]:
    return read_counters(f"{PROC}/{pid}/smaps_rollup", "Pss_Anon", "Pss_Shmem")

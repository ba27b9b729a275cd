"""Divides a job's memory by kind and by process, at the moment when most of it cannot be moved."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ebbtide import _core
from ebbtide._base.procfs import PROC, read_text
from ebbtide._base.sizes import KIB
from ebbtide._launcher.meter import JobMeter

# The keys are those of the stats file. Only the first kind can be moved.
KINDS = {
    "paged": "pages that can leave",
    "pinned": "pages that each process needs at once",
    "paused": "a paused process's pages",
    "shared": "shared memory",
    "stacks": "threads' stacks",
    "static": "the static data of libraries",
    "private": "private memory that is not paged",
    "kernel": "the kernel's records",
    "launcher": "ebbtide's launcher",
    "outside": "memory of the cgroup's that is not the job's",
}
_SCANS_PER_BUDGET = 32
# Reading a process's mappings holds up the surveys, so it is done only where it can matter.
_NOTABLE_PARTS_OF_BUDGET = 8
_MAX_MAPPINGS = 4096
_PROCESSES_LISTED = 8
_MAPPING = re.compile(r"^(\w+)-(\w+) (\S+) \w+ \S+ \d+ *(.*)\n(?:.*\n)*?Anonymous: +(\d+)", re.M)
_LARGEST_GUARD = 64 * KIB


@dataclass(frozen=True)
class ProcessShare:
    pid: int
    name: str
    immovable_bytes: int


@dataclass(frozen=True)
class Breakdown:
    kinds: Mapping[str, int] = field(default_factory=dict)
    processes: tuple[ProcessShare, ...] = ()  # those that hold the most, from the largest
    process_count: int = 0

    @property
    def immovable_kinds(self) -> dict[str, int]:
        return {kind: size for kind, size in self.kinds.items() if kind != "paged"}

    @property
    def immovable_bytes(self) -> int:
        return sum(self.immovable_kinds.values())


class BreakdownTaker:
    """Scans the processes while memory grows, since nothing can be read of one that is killed."""

    def __init__(self, ledger: _core.Ledger, meter: JobMeter) -> None:
        self._ledger = ledger
        self._meter = meter
        self._scanned_at_bytes = 0
        self.peak = Breakdown()
        self.libraries: set[str] = set()  # the file names of those that large processes have loaded

    def observe(self, budget: int) -> None:
        rows = range(self._ledger.rows_ever)
        immovable = self._meter.job_bytes - self._ledger.resident_bytes + self._meter.outside_bytes
        immovable += sum(self._ledger.fixed_bytes(row) for row in rows)
        if immovable > self._scanned_at_bytes + budget // _SCANS_PER_BUDGET:
            self._scanned_at_bytes = immovable
            self.take(budget)

    def take(self, budget: int) -> None:
        now = self._scan(budget)
        # A process that has died since the survey has lost its row, but not its place in the tree.
        is_stale = not all((PROC / str(each.pid)).exists() for each in now.processes)
        if now.immovable_bytes >= self.peak.immovable_bytes and not is_stale:
            self.peak = now

    def _scan(self, budget: int) -> Breakdown:
        ledger, tree = self._ledger, self._meter.tree
        rows = {ledger.process_id(row): row for row in range(ledger.rows_ever)}
        memory = {pid: tree.latest[pid] for pid in tree.pids() if pid in tree.latest}
        frames = {pid: ledger.frame_bytes(rows[pid]) if pid in rows else 0 for pid in memory}
        beside_frames = {pid: max(memory[pid].anonymous - frames[pid], 0) for pid in memory}
        # Frames that a fork shares are in no one's row, so they come off all in proportion.
        anonymous_frames = ledger.resident_bytes - ledger.shared_subpage_bytes
        private = max(sum(each.anonymous for each in memory.values()) - anonymous_frames, 0)
        private_share = private / max(sum(beside_frames.values()), 1)

        kinds: collections.Counter[str] = collections.Counter()
        processes = []
        for pid, held in memory.items():
            own = self._divide_private(pid, int(beside_frames[pid] * private_share), budget)
            own["kernel"] = held.kernel
            if tree.is_paused(pid):
                own["paused"] = frames[pid]
            elif pid in rows:
                own["pinned"] = min(ledger.fixed_bytes(rows[pid]), frames[pid])
            kinds += own
            processes.append(ProcessShare(pid, tree.name_of(pid), own.total() + held.shared))
        kinds["paged"] = ledger.resident_bytes - kinds["pinned"] - kinds["paused"]
        kinds["shared"] = self._meter.shared_bytes
        kinds["launcher"] = self._meter.own_bytes
        kinds["outside"] = self._meter.outside_bytes
        processes.sort(key=lambda process: -process.immovable_bytes)
        sizes = {kind: max(kinds[kind], 0) for kind in KINDS}
        return Breakdown(sizes, tuple(processes[:_PROCESSES_LISTED]), len(processes))

    def _divide_private(self, pid: int, size: int, budget: int) -> collections.Counter[str]:
        kinds: collections.Counter[str] = collections.Counter()
        if size * _SCANS_PER_BUDGET >= budget:
            mappings = _first_mappings(pid)
            self.libraries |= {line.rpartition("/")[2] for line in mappings if ".so" in line}
            if size * _NOTABLE_PARTS_OF_BUDGET >= budget and len(mappings) < _MAX_MAPPINGS:
                kinds = _stacks_and_static_data(pid)
        # A forked process shares some of these with others.
        for kind in ("stacks", "static"):
            kinds[kind] = min(kinds[kind], size)
            size -= kinds[kind]
        kinds["private"] = size
        return kinds


def _first_mappings(pid: int) -> list[str]:
    with contextlib.suppress(OSError), open(f"{PROC}/{pid}/maps", "rb") as lines:
        return [os.fsdecode(line).rstrip() for line in itertools.islice(lines, _MAX_MAPPINGS)]
    return []


def _stacks_and_static_data(pid: int) -> collections.Counter[str]:
    kinds: collections.Counter[str] = collections.Counter()
    guard_end = library_end = 0
    for mapping in _MAPPING.finditer(read_text(f"{PROC}/{pid}/smaps")):
        start, end, path = int(mapping[1], 16), int(mapping[2], 16), mapping[4]
        if path == "[stack]" or (start == guard_end and not path):
            kinds["stacks"] += int(mapping[5]) * KIB
        elif ".so" in path or (start == library_end and not path):  # its zeros follow a library
            kinds["static"] += int(mapping[5]) * KIB
        if ".so" in path:
            library_end = end
        elif mapping[3] == "---p" and end - start <= _LARGEST_GUARD:
            guard_end = end
    return kinds

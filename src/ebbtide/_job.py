"""A job's shared state, as its launcher owns it: the ledger, the spill file and the totals."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ebbtide import _core, _geometry
from ebbtide._events import microseconds_now
from ebbtide._limits import CgroupLimit
from ebbtide._procfs import PROC
from ebbtide._sizes import KIB, MIB
from ebbtide._survey import ProcessTree

_SMALLEST_MANAGED = 64 * KIB
_TORTURE_SMALLEST_MANAGED = 2 * KIB
_TORTURE_PAGE_SIZE = max(16 * KIB, os.sysconf("SC_PAGE_SIZE"))
_MOST_PROCESSES = 1024
_SPARE_SHARES = 4096

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_PAUSE_PER_SURVEY_SECOND = 15
_HEADROOM_USED_PER_SECOND = 1280 * MIB
_DISK_CHECK_SECONDS = 0.5
_STEADYING_SECONDS = 1
_FEW_PROCESSES = 2  # the program and the launcher's witness


@dataclass(frozen=True)
class JobStats:
    budget_bytes: int
    budget_held: bool
    headroom_bytes: int
    job_bytes: int
    peak_job_bytes: int
    resident_bytes: int
    unpageable_bytes: int
    peak_unpageable_bytes: int
    peak_live_bytes: int
    spill_read_bytes: int
    spill_written_bytes: int
    peak_spill_bytes: int
    faults: int
    stall_seconds: float
    preloaded: bool
    processes: int


class Job:
    """Raises OSError if the spill file or the ledger cannot be made."""

    def __init__(
        self,
        *,
        budget: int,
        spill_dir: Path,
        spill_limit: int | None,
        torture: bool = False,
        numa_node: int | None = None,
        tracing: bool = False,
        cgroup: CgroupLimit | None = None,
    ) -> None:
        self._budget = budget
        self._headroom = _geometry.headroom_for(budget)
        self.page_size = _TORTURE_PAGE_SIZE if torture else _geometry.page_size_for(budget)
        self._slots = _geometry.slots_for(spill_dir, spill_limit, self.page_size)
        self._cgroup = cgroup
        self._tree = ProcessTree()
        self._spill = tempfile.TemporaryFile(dir=spill_dir, buffering=0)  # noqa: SIM115
        self._journals = os.memfd_create("ebbtide-journals")
        self.journal_count = _geometry.journals_for(_MOST_PROCESSES, _core.JOURNAL_BYTES)
        os.ftruncate(self._journals, self.journal_count * _core.JOURNAL_BYTES)
        self.journals_path = _path_for_children(self._journals)
        piece_size, most_pieces = _geometry.pieces_for(budget, self.page_size)
        self._ledger = _core.Ledger(
            budget=budget,
            headroom=self._headroom,
            page_size=self.page_size,
            rows=_MOST_PROCESSES,
            slots=self._slots,
            shares=_SPARE_SHARES + (0 if torture else 2 * budget // self.page_size),
            numa_node=-1 if numa_node is None else numa_node,
            torture=torture,
            tracing=tracing,
            piece_size=piece_size,
            most_pieces=most_pieces,
            journals_path=os.fsencode(self.journals_path),
            spill_path=os.fsencode(_path_for_children(self._spill.fileno())),
            spill_directory=os.fsencode(spill_dir),
        )
        ledger = self._ledger.fileno()
        smallest = _TORTURE_SMALLEST_MANAGED if torture else _SMALLEST_MANAGED
        self.environment = {
            "EBBTIDE_JOB": f"{os.fstat(ledger).st_ino}:{smallest}:{_path_for_children(ledger)}"
        }
        self._unseen: list[tuple[float, int]] = []
        self._disk_checked = -_DISK_CHECK_SECONDS
        self._own_bytes = self._bytes = self._peak_bytes = self._tree.unreclaimable_bytes()
        self._unpageable = self._peak_unpageable = self._latest_unpageable = self._own_bytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill.close()
        os.close(self._journals)

    @property
    def stopped(self) -> bool:
        """Whether a process has had to stop."""
        return self._ledger.stopped

    @property
    def stop_reason(self) -> str:
        return os.fsdecode(self._ledger.stop_line).removeprefix("ebbtide: stopped: ")

    @property
    def rows(self) -> int:
        """How many rows of the ledger processes have held."""
        return self._ledger.rows_ever

    @property
    def paging_block_bytes(self) -> int:
        return self._ledger.paging_block_bytes

    def is_held(self, row: int) -> bool:
        return self._ledger.is_taken(row)

    def sample(self) -> dict[str, int]:
        """The job's state, for a trace."""
        ledger = self._ledger
        return {
            "microseconds": microseconds_now(),
            "job_bytes": self._bytes,
            "resident_bytes": ledger.resident_bytes,
            "unpageable_bytes": self._unpageable,
            "live_bytes": ledger.live_bytes,
            "spilled_bytes": ledger.slots_claimed * self.page_size,
            "spill_read_bytes": ledger.spill_read_bytes,
            "spill_written_bytes": ledger.spill_written_bytes,
            "stall_microseconds": ledger.stall_nanoseconds // 1000,
        }

    def pids(self) -> list[int]:
        return self._tree.pids()

    def survey(self) -> float:
        """Tells the processes what they cannot see of the job. Returns the pause until the next."""
        started = time.thread_time()
        self._ledger.reap()
        self._check_disk()
        if not self._measure():
            self._measure()
        pause = (time.thread_time() - started) * _PAUSE_PER_SURVEY_SECOND
        # Each survey takes a core from the job, so they come no sooner than the headroom asks.
        pause = max(pause, self._headroom / _HEADROOM_USED_PER_SECOND)
        if 2 * self._bytes < self._budget:
            pause *= 4
        return min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def stats(self) -> JobStats:
        ledger = self._ledger
        peak = max(self._peak_bytes, ledger.peak_counted_bytes + self._own_bytes)
        return JobStats(
            budget_bytes=self._budget,
            budget_held=peak <= self._budget,
            headroom_bytes=self._headroom,
            job_bytes=self._bytes,
            peak_job_bytes=peak,
            resident_bytes=ledger.resident_bytes,
            unpageable_bytes=self._unpageable,
            peak_unpageable_bytes=self._peak_unpageable,
            peak_live_bytes=ledger.peak_live_bytes,
            spill_read_bytes=ledger.spill_read_bytes,
            spill_written_bytes=ledger.spill_written_bytes,
            peak_spill_bytes=ledger.slots_ever * self.page_size,
            faults=ledger.faults,
            stall_seconds=round(ledger.stall_nanoseconds / 1e9, 3),
            preloaded=ledger.preloaded,
            processes=ledger.processes,
        )

    def _check_disk(self) -> None:
        if time.monotonic() - self._disk_checked >= _DISK_CHECK_SECONDS:
            self._disk_checked = time.monotonic()
            most = self._slots * self.page_size
            self._ledger.set_spill_capacity(_geometry.spill_capacity(self._spill.fileno(), most))

    def _measure(self) -> bool:
        """False, with nothing reported, if the processes are no longer those last listed."""
        ledger = self._ledger
        pids = self._tree.pids()
        ledger.begin_survey()
        counted, resident = ledger.counted_bytes, ledger.resident_bytes
        total = self._tree.unreclaimable_bytes()
        charged = total
        if self._cgroup is not None:
            # Files in tmpfs and other tenants of the cgroup come out of the same limit.
            slack = self._cgroup.limit - self._budget
            charged = max(total, self._cgroup.unreclaimable_bytes() - slack)
        counted = (counted + ledger.counted_bytes) // 2
        resident = max(resident, ledger.resident_bytes)
        self._tree.refresh()
        if self._tree.pids() != pids:
            return False  # a fork or an exit has moved memory between the terms of the sum
        ledger.end_survey(self._steadied(max(charged - counted, 0), len(pids)))

        # Processes are read one after another, so only what two surveys agree on is reported.
        self._peak_bytes = max(self._peak_bytes, min(self._bytes, total))
        self._bytes = total
        unpageable = max(total - resident, 0)
        self._unpageable = min(self._latest_unpageable, unpageable)
        self._latest_unpageable = unpageable
        self._peak_unpageable = max(self._peak_unpageable, self._unpageable)
        return True

    def _steadied(self, unseen: int, processes: int) -> int:
        """Frames in transit make each process's count err for a moment, and the errors add up."""
        now = time.monotonic()
        window = _STEADYING_SECONDS if processes > _FEW_PROCESSES else 0
        self._unseen = [(then, size) for then, size in self._unseen if now - then < window]
        self._unseen.append((now, unseen))
        return max(size for _, size in self._unseen)


def _path_for_children(descriptor: int) -> Path:
    """Opens the file in any process of the job, which so needs to inherit no descriptor."""
    return (PROC / "self").resolve() / "fd" / str(descriptor)

"""A job's shared state, as its launcher owns it: the ledger, the spill file and the totals."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ebbtide import _core
from ebbtide._base.procfs import PROC
from ebbtide._base.sizes import KIB
from ebbtide._launcher.breakdown import BreakdownTaker
from ebbtide._launcher.budget import max_budget_for
from ebbtide._launcher.lock_files import LockFiles
from ebbtide._launcher.mapping_census import MappingCensus
from ebbtide._launcher.meter import JobMeter
from ebbtide._launcher.paused import PausedProcesses
from ebbtide._launcher.slowdown import Reading
from ebbtide._system import geometry
from ebbtide._system.capabilities import best_subpage_method, has_byte_locks, probe_capabilities
from ebbtide._system.limits import CgroupLimit
from ebbtide._system.linux import create_memory_file
from ebbtide._system.spill_file import buffers_direct_io, create_spill_file
from ebbtide._system.ulimits import largest_file
from ebbtide._tracing.events import microseconds_now

_TORTURE_PAGE_SIZE = max(16 * KIB, os.sysconf("SC_PAGE_SIZE"))
_MAX_PROCESSES = 1024
_SPARE_SHARES = 4096

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
# Surveys take processor time from the job, so the pause grows with their measured cost.
_PAUSE_PER_SURVEY_SECOND = 50
_MAX_SURVEYS_IN_A_ROW = 4
_DISK_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class JobStats:
    budget_bytes: int
    peak_budget_bytes: int
    budget_held: bool
    headroom_bytes: int
    job_bytes: int
    peak_job_bytes: int
    resident_bytes: int
    unpageable_bytes: int
    peak_unpageable_bytes: int
    live_bytes: int
    peak_live_bytes: int
    spill_read_bytes: int
    spill_written_bytes: int
    compression_saved_bytes: int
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
        compress: bool = True,
        numa_node: int | None = None,
        tracing: bool = False,
        cgroup: CgroupLimit | None = None,
    ) -> None:
        self._budget = budget
        self._headroom = geometry.headroom_for(budget)
        self.page_size = _TORTURE_PAGE_SIZE if torture else geometry.page_size_for(budget)
        self._slots = geometry.slots_for(spill_dir, spill_limit, self.page_size)
        self._spill = create_spill_file(spill_dir)
        self._journals = create_memory_file("ebbtide-journals")
        self.journal_count = geometry.journals_for(_MAX_PROCESSES, _core.JOURNAL_BYTES)
        os.ftruncate(self._journals, self.journal_count * _core.JOURNAL_BYTES)
        self.journals_path = _path_for_children(self._journals)
        settings = _core.JobSettings()
        settings.max_budget = self.max_budget = max_budget_for(budget, self.page_size)
        settings.page_size = self.page_size
        settings.rows = _MAX_PROCESSES
        self._lock_files = None if has_byte_locks() else _use_lock_files(settings)
        settings.slots = self._slots
        settings.shares = _SPARE_SHARES + 2 * self.max_budget // self.page_size
        settings.numa_node = -1 if numa_node is None else numa_node
        settings.tracing = tracing
        settings.mapped_subpage_size, settings.max_mapped_subpages = geometry.mapped_subpages_for(
            budget, self.page_size
        )
        settings.best_subpage_method = best_subpage_method()
        settings.capabilities = probe_capabilities()
        settings.direct_io_is_buffered = buffers_direct_io(spill_dir)
        largest = largest_file()
        settings.file_size_limits_slots = (
            largest is not None and self._slots == largest // self.page_size
        )
        settings.journals_path = os.fsencode(self.journals_path)
        settings.spill_path = os.fsencode(_path_for_children(self._spill.fileno()))
        settings.spill_directory = os.fsencode(spill_dir)
        settings.compression = _choose_compression(compress=compress, torture=torture)
        if torture:
            _apply_torture_settings(settings)
        self._ledger = _core.Ledger(settings)
        self._ledger.set_budget(budget, self._headroom)
        ledger = self._ledger.fileno()
        reference = _core.format_job_reference(
            os.fstat(ledger).st_ino,
            _core.SMALLEST_MEDIUM if torture else _core.SMALLEST_MANAGED,
            os.fsencode(_path_for_children(ledger)),
        )
        self.environment = {_core.JOB_VARIABLE: os.fsdecode(reference)}
        self._meter = JobMeter(self._ledger, budget, self._headroom, cgroup)
        self.breakdowns = BreakdownTaker(self._ledger, self._meter)
        self._census = MappingCensus(self._ledger)
        self._paused = PausedProcesses(self._ledger)
        self._disk_checked = -_DISK_CHECK_SECONDS
        self._next_tree_survey = 0.0
        self._earlier_peak_live_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill.close()
        os.close(self._journals)
        if self._lock_files is not None:
            self._lock_files.close()

    @property
    def stopped(self) -> bool:
        """Whether a process has had to stop."""
        return self._ledger.stopped

    @property
    def stop_reason(self) -> str:
        return os.fsdecode(self._ledger.stop_line).removeprefix(_core.STOPPED_PREFIX)

    @property
    def why_unseen(self) -> str | None:
        """Why the budget cannot be vouched for, if it cannot."""
        if not self._ledger.preloaded:
            return "no process loaded ebbtide"
        if self._ledger.has_outsider:
            return "a process could not join the job"
        return None if self._meter.tree.is_measurable else "/proc gives no figures here"

    @property
    def wants_last_warning(self) -> bool:
        """Whether a process is about to go on over the budget, once the user has been told."""
        return self._ledger.wants_last_warning

    def owe_last_warning(self, *, is_owed: bool) -> None:
        self._ledger.owe_last_warning(is_owed)

    @property
    def rows(self) -> int:
        """How many rows of the ledger have ever been used."""
        return self._ledger.rows_ever

    @property
    def inquiry(self) -> _core.Inquiry:
        return self._ledger.inquiry

    def read_times(self, seconds: float) -> Reading:
        ledger = self._ledger
        return Reading(
            seconds=seconds,
            stall_seconds=ledger.stall_nanoseconds / 1e9,
            waiting_seconds=ledger.waiting_nanoseconds / 1e9,
            working_seconds=self._meter.tree.processor_seconds - ledger.engine_nanoseconds / 1e9,
            moved_bytes=ledger.spill_read_bytes + ledger.spill_written_bytes,
            faults=ledger.faults,
        )

    @property
    def spill_capacity(self) -> int:
        return self._ledger.spill_capacity

    def set_budget(self, budget: int, cgroup: CgroupLimit | None) -> None:
        """`budget` is at most `max_budget`."""
        self._meter.record.change(budget, peak_bytes=self.stats().peak_job_bytes)
        self._budget, self._headroom = budget, geometry.headroom_for(budget)
        self._meter.set_budget(budget, self._headroom, cgroup)
        self._ledger.set_budget(budget, self._headroom)
        self.update_figures()

    def update_figures(self) -> None:
        """A routine survey may leave the figures as they were. A decision needs new ones."""
        self._ledger.reap()
        self._check_disk()
        for _ in range(_MAX_SURVEYS_IN_A_ROW):
            if self._meter.read_tree():
                return

    def take_peak_live_bytes(self) -> int:
        """The peak since the last call."""
        peak = self._ledger.take_peak_live_bytes()
        self._earlier_peak_live_bytes = max(self._earlier_peak_live_bytes, peak)
        return peak

    def is_held(self, row: int) -> bool:
        return self._ledger.is_taken(row)

    def sample(self) -> dict[str, int]:
        """The job's state, for a trace."""
        ledger = self._ledger
        return {
            "microseconds": microseconds_now(),
            "job_bytes": self._meter.job_bytes,
            "resident_bytes": ledger.resident_bytes,
            "unpageable_bytes": self._meter.unpageable_bytes,
            "live_bytes": ledger.live_bytes,
            "spilled_bytes": ledger.slots_claimed * self.page_size,
            "spill_read_bytes": ledger.spill_read_bytes,
            "spill_written_bytes": ledger.spill_written_bytes,
            "stall_microseconds": ledger.stall_nanoseconds // 1000,
        }

    @property
    def ptrace_refusal(self) -> str | None:
        """Why ptrace could not attach to a paused process, if that has happened."""
        return self._paused.refusal

    def list_processes(self) -> list[int]:
        self._meter.tree.refresh()
        return self._meter.tree.pids()

    def survey(self) -> float:
        """Measures the job, and publishes the memory that its processes cannot count themselves.

        Returns the seconds to wait before the next survey.
        """
        self._ledger.reap()
        self._check_disk()
        self._census.take_if_due()
        started = time.thread_time()
        if self._meter.cgroup_suffices and time.monotonic() < self._next_tree_survey:
            self._meter.read_cgroup()
            pause = self._pause_after(time.thread_time() - started)
        else:
            self._meter.read_tree()
            spent = time.thread_time() - started
            self._next_tree_survey = time.monotonic() + spent * _PAUSE_PER_SURVEY_SECOND
            pause = self._pause_after(spent)
        return 0 if self._paused.reclaim_frames() else pause

    def _pause_after(self, seconds_spent: float) -> float:
        pause = seconds_spent * _PAUSE_PER_SURVEY_SECOND
        if 2 * self._meter.job_bytes < self._budget:
            pause *= 4
        return min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def stats(self) -> JobStats:
        ledger = self._ledger
        peak = max(self._meter.peak_job_bytes, ledger.peak_counted_bytes + self._meter.own_bytes)
        return JobStats(
            budget_bytes=self._budget,
            peak_budget_bytes=self._meter.record.highest,
            budget_held=self._meter.record.is_held(peak),
            headroom_bytes=self._headroom,
            job_bytes=self._meter.job_bytes,
            peak_job_bytes=peak,
            resident_bytes=ledger.resident_bytes,
            unpageable_bytes=self._meter.unpageable_bytes,
            peak_unpageable_bytes=self._meter.peak_unpageable_bytes,
            live_bytes=ledger.live_bytes,
            peak_live_bytes=max(ledger.peak_live_bytes, self._earlier_peak_live_bytes),
            spill_read_bytes=ledger.spill_read_bytes,
            spill_written_bytes=ledger.spill_written_bytes,
            compression_saved_bytes=ledger.compression_saved_bytes,
            peak_spill_bytes=ledger.slots_ever * self.page_size,
            faults=ledger.faults,
            stall_seconds=round(ledger.stall_nanoseconds / 1e9, 3),
            preloaded=ledger.preloaded,
            processes=ledger.processes,
        )

    def codec_trials(self) -> list[dict[str, int]]:
        """How samples of the written pages have compressed, by each method."""
        sampled = self._ledger.sampled_bytes
        return [
            {"sampled_bytes": sampled, "packed_bytes": packed, "nanoseconds": nanoseconds}
            for packed, nanoseconds in self._ledger.codec_trials
        ]

    def _check_disk(self) -> None:
        if time.monotonic() - self._disk_checked >= _DISK_CHECK_SECONDS:
            self._disk_checked = time.monotonic()
            limit = self._slots * self.page_size
            self._ledger.set_spill_capacity(geometry.spill_capacity(self._spill.fileno(), limit))


def _use_lock_files(settings: _core.JobSettings) -> LockFiles:
    files = LockFiles(settings.rows)
    settings.rows, settings.first_lock_file = files.rows, files.first
    settings.lock_files_path = os.fsencode(_path_for_children(files.first).parent)
    return files


def _choose_compression(*, compress: bool, torture: bool) -> _core.Compression:
    if not compress:
        return _core.Compression.NEVER
    is_forced = torture or os.environ.get("_EBBTIDE_COMPRESSION") == "always"
    return _core.Compression.ALWAYS if is_forced else _core.Compression.IF_FASTER


def _apply_torture_settings(settings: _core.JobSettings) -> None:
    settings.shares = _SPARE_SHARES
    settings.max_unpinned_frames = 1024
    settings.max_transfer_pin_bytes = 0
    settings.splits_regardless = True
    settings.shortest_round = _core.LONGEST_ROUND_NANOSECONDS // 5
    settings.evicts_at_each_allocation = settings.spills_to_page_cache = True


def _path_for_children(descriptor: int) -> Path:
    """A path by which any process of the job can open the file without inheriting a descriptor."""
    return (PROC / "self").resolve() / "fd" / str(descriptor)

"""Tells the user how the job is doing: warnings while it runs, and a summary at its end."""

import dataclasses
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ebbtide._base.console import Console
from ebbtide._base.sizes import format_size
from ebbtide._launcher.causes import explain
from ebbtide._launcher.job import Job, JobStats
from ebbtide._launcher.slowdown import LossMeter
from ebbtide._launcher.thrashing import ThrashDetector
from ebbtide._system.limits import CgroupLimit, find_own_group

_OOM_CHECK_SECONDS = 0.5
# This is long enough for the loader to finish on a slow network file system.
_PRELOAD_TIMEOUT_SECONDS = 10


class Monitor:
    def __init__(
        self,
        job: Job,
        *,
        spill_dir: Path,
        cgroup: CgroupLimit | None,
        environment: Mapping[str, str],
        console: Console,
    ) -> None:
        self._job = job
        self._spill_dir = spill_dir
        self._cgroup = cgroup
        self._console = console
        self._own_group = find_own_group()
        self._is_killed_with_job = bool(self._own_group and self._own_group.is_killed_together)
        job.owe_last_warning(is_owed=self._is_killed_with_job)
        self._last_warning: str | None = None
        # Returns once the stats file, if there is one, holds a new snapshot.
        self.save_stats: Callable[[], None] = lambda: None
        self._started = self._oom_checked = time.monotonic()
        self._earlier_oom_kills = self._count_oom_kills()
        self._stats = job.stats()
        self._environment = environment
        self._losses = LossMeter(len(os.sched_getaffinity(0)))
        self._thrashing = ThrashDetector(job.inquiry)
        self._exit_status: int | None = None
        self._warned_of_room = self._warned_of_preload = self._reported_oom = False
        self._warned_of_pause = False

    def snapshot(self) -> dict[str, object]:
        """Returns the fields of the stats file. Any thread may call it."""
        return {
            **dataclasses.asdict(self._stats),
            "spill_dir": str(self._spill_dir),
            "elapsed_seconds": round(self._elapsed(), 3),
            "exit_status": self._exit_status,
            "out_of_memory_warning": self._last_warning,
            "breakdown": dataclasses.asdict(self._job.breakdowns.peak),
        }

    def set_cgroup(self, cgroup: CgroupLimit | None) -> None:
        self._check_oom_kills()
        self._cgroup = cgroup
        self._earlier_oom_kills = self._count_oom_kills()

    def observe(self) -> JobStats:
        """Prints the warnings that are due, and returns the job's figures.

        Call it after each survey.
        """
        self._refresh()
        self._job.breakdowns.observe(self._stats.budget_bytes)
        self._check_last_warning()
        self._check_room()
        self._check_paused()
        seconds = self._elapsed()
        loss = self._losses.measure(self._job.read_times(seconds))
        if warning := self._thrashing.observe(seconds, loss, self._stats):
            self._console.warning(warning)
        if self._elapsed() > _PRELOAD_TIMEOUT_SECONDS:
            self._check_preload()
        # A parent may wait for ever on a killed worker, so this cannot be left to the end.
        if time.monotonic() - self._oom_checked > _OOM_CHECK_SECONDS:
            self._check_oom_kills()
        return self._stats

    def finish(self, status: int) -> None:
        """Prints the summary.

        `status` is the job's exit status, or minus the signal that ended it.
        """
        self._exit_status = status if status >= 0 else 128 - status
        self._refresh()
        self._check_oom_kills()
        if status == -signal.SIGKILL and not self._reported_oom:
            self._console.error(
                "the program was killed by SIGKILL, which is how the kernel and job schedulers "
                f"answer a lack of memory. {self._describe_usage()}"
            )
        if status >= 0:  # a signal may have come before the loader ran
            self._check_preload()
        for line in _summary(self._stats, self._job.why_unseen, self._spill_dir, self._elapsed()):
            self._console.notice(line)

    def _refresh(self) -> None:
        stats = self._job.stats()
        # An out-of-memory kill proves a peak that fell between two surveys.
        is_doubtful = self._reported_oom or (self._exit_status is not None and self._job.why_unseen)
        self._stats = dataclasses.replace(stats, budget_held=False) if is_doubtful else stats

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _check_last_warning(self) -> None:
        if not self._is_killed_with_job or self._last_warning is not None:
            return
        if not (self._job.wants_last_warning or _has_no_room(self._stats)):
            return
        self._last_warning = (
            f"the job is outgrowing its budget of {format_size(self._stats.budget_bytes)} with "
            "memory that cannot be paged. If its cgroup runs out, the kernel kills every process "
            "at once (memory.oom.group), and nothing more is said. "
            f"{self._explain('raise the limit')}"
        )
        self._warned_of_room = True
        self._console.warning(self._last_warning)
        self.save_stats()
        self._job.owe_last_warning(is_owed=False)

    def _check_room(self) -> None:
        stats = self._stats
        if self._warned_of_room or not stats.preloaded:
            return
        if _has_no_room(stats):
            self._warned_of_room = True
            self._console.warning(
                f"{format_size(stats.unpageable_bytes)} cannot be paged, which leaves no room in "
                f"the budget of {format_size(stats.budget_bytes)}; the job goes on, but may "
                f"exceed it. {self._explain('raise --budget')}"
            )

    def _check_paused(self) -> None:
        if (refusal := self._job.ptrace_refusal) and not self._warned_of_pause:
            self._warned_of_pause = True
            self._console.warning(
                "a paused process keeps memory that the others need, since ptrace is refused here "
                f"({refusal}). The job may exceed its budget; continue the process, "
                "or raise --budget"
            )

    def _check_preload(self) -> None:
        if not self._stats.preloaded and not self._warned_of_preload:
            self._warned_of_preload = True
            self._console.warning(
                "the preload did not take, so nothing is paged and the budget is not enforced. "
                "The program may be static, set-uid or built for another libc; "
                "use a build that links glibc dynamically"
            )

    def _count_oom_kills(self) -> int:
        group = self._cgroup or self._own_group
        return 0 if group is None else group.oom_kills()

    def _check_oom_kills(self) -> None:
        self._oom_checked = time.monotonic()
        if not self._reported_oom and self._count_oom_kills() > self._earlier_oom_kills:
            self._reported_oom = True
            self._refresh()
            self._console.error(
                "out of memory: the kernel killed a process in the job's cgroup"
                f"{self._describe_limit()}. {self._describe_usage()}"
            )

    def _describe_limit(self) -> str:
        if self._cgroup is not None:
            return f", whose limit is {format_size(self._cgroup.limit)}"
        if self._own_group is not None and self._own_group.has_hidden_ancestors:
            return ". A limit outside this container cannot be seen, so give it as --budget"
        return ", which has no limit but the machine's"

    def _explain(self, last_remedy: str) -> str:
        stats, breakdowns = self._stats, self._job.breakdowns
        breakdowns.take(stats.budget_bytes)
        room = stats.budget_bytes - stats.headroom_bytes
        return explain(breakdowns.peak, room, breakdowns.libraries, self._environment, last_remedy)

    def _describe_usage(self) -> str:
        stats = self._stats
        held = (
            f"As last measured, the job had held up to {format_size(stats.peak_job_bytes)} against "
            f"a budget of {format_size(stats.budget_bytes)}, and up to "
            f"{format_size(stats.peak_unpageable_bytes)} of it could not be paged."
        )
        # Memory that outgrew the limit between two surveys is not in that figure.
        if self._reported_oom or 2 * stats.peak_unpageable_bytes > stats.budget_bytes:
            return f"{held} {self._explain('raise the limit')}"
        return f"{held} If memory ran out, raise the limit, or set --budget further below it"


def _has_no_room(stats: JobStats) -> bool:
    return stats.unpageable_bytes + stats.headroom_bytes >= stats.budget_bytes


def _summarize_memory(stats: JobStats, why_unseen: str | None) -> str:
    peak, budget = format_size(stats.peak_job_bytes), format_size(stats.budget_bytes)
    if why_unseen is not None:
        return f"peak memory at least {peak}; the budget of {budget} was NOT enforced: {why_unseen}"
    cut_short = not stats.budget_held and stats.peak_job_bytes <= stats.budget_bytes
    limit = f"the budget of {budget}"
    if stats.peak_budget_bytes != stats.budget_bytes:
        highest = format_size(stats.peak_budget_bytes)
        limit = f"the budget, which was {highest} at most and {budget} at the end"
    return (
        f"peak memory {'over ' if cut_short else ''}{peak}, "
        f"{'within' if stats.budget_held else 'NOT held to'} {limit}; "
        f"the program had up to {format_size(stats.peak_live_bytes)} in pageable blocks"
    )


def _summary(stats: JobStats, why_unseen: str | None, spill_dir: Path, elapsed: float) -> list[str]:
    memory = _summarize_memory(stats, why_unseen)
    if stats.spill_written_bytes == 0:
        return [memory, f"nothing spilled in {elapsed:.1f} s"]
    traffic = (
        f"spilled {format_size(stats.spill_written_bytes)} to {spill_dir} and read back "
        f"{format_size(stats.spill_read_bytes)}; threads stalled for {stats.stall_seconds:.1f} s "
        f"in a run of {elapsed:.1f} s"
    )
    if saved := stats.compression_saved_bytes:
        traffic += f"; compression saved {format_size(saved)} of the disk's traffic"
    return [memory, traffic]

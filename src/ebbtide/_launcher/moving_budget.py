"""Changes a running job's budget, on request or when its container is resized."""

import dataclasses
import time

from ebbtide._base.console import Console, UsageError
from ebbtide._base.sizes import MIB, format_size
from ebbtide._core import FLOOR_FRAMES
from ebbtide._launcher.budget import SMALLEST_BUDGET, budget_range, default_budget, parse_budget
from ebbtide._launcher.job import Job
from ebbtide._launcher.monitor import Monitor
from ebbtide._system.geometry import headroom_for
from ebbtide._system.limits import CgroupLimit, MemoryLimits, detect_limits
from ebbtide._system.nesting import enclosing_budget

_LIMIT_CHECK_SECONDS = 1


class MovingBudget:
    """Keeps the user's request, so that a default or a percentage can be worked out again."""

    def __init__(
        self,
        job: Job,
        monitor: Monitor,
        request: str | None,
        cgroup: CgroupLimit | None,
        console: Console,
    ) -> None:
        self._job = job
        self._monitor = monitor
        self._request = request
        self._cgroup = cgroup
        self._console = console
        self._limit_checked = time.monotonic()

    def set(self, request: str) -> None:
        """Raises UsageError, and changes nothing, unless the job can have and hold that budget."""
        self._job.update_figures()
        limits = self._limits()
        budget = parse_budget(request, "budget", budget_range(limits).default)
        ceiling, ceiling_name = self._ceiling(limits)
        if budget > ceiling:
            raise UsageError(
                f"{format_size(budget)} is more than {ceiling_name}; give at most {ceiling // MIB}M"
            )
        if budget < self._job.stats().budget_bytes:
            self._require_room(budget)
        self._request = request
        self._apply(budget, limits.cgroup)

    def follow_limit(self) -> None:
        """It may be called at any rate."""
        if time.monotonic() - self._limit_checked < _LIMIT_CHECK_SECONDS:
            return
        self._limit_checked = time.monotonic()
        limits = self._limits()
        if limits.cgroup == self._cgroup:
            return
        wanted, _ = default_budget(limits)
        if self._request is not None:
            try:
                wanted = parse_budget(self._request, "budget", budget_range(limits).default)
            except UsageError:  # a percentage that has become too small
                wanted = SMALLEST_BUDGET
        former, budget = self._job.stats().budget_bytes, min(wanted, self._ceiling(limits)[0])
        self._apply(budget, limits.cgroup)
        if budget != former:
            limit = "gone" if limits.cgroup is None else f"now {format_size(limits.cgroup.limit)}"
            self._console.notice(
                f"budget changed from {format_size(former)} to {format_size(budget)}, "
                f"since the cgroup's memory limit is {limit}"
            )

    def _limits(self) -> MemoryLimits:
        """What the job holds is available to it too."""
        limits = detect_limits()
        return dataclasses.replace(limits, available=limits.available + self._job.stats().job_bytes)

    def _ceiling(self, limits: MemoryLimits) -> tuple[int, str]:
        machine = budget_range(limits)
        ceilings = [
            (machine.ceiling, machine.ceiling_name),
            (self._job.max_budget, "this job can grow to without being started again"),
        ]
        if (outer := enclosing_budget()) is not None:
            ceilings.append((outer, "the budget of the enclosing job"))
        return min(ceilings, key=lambda ceiling: ceiling[0])

    def _require_room(self, budget: int) -> None:
        """A budget that the job cannot shrink to would be broken, or would stop the job."""
        stats, on_disk = self._job.stats(), self._job.spill_capacity
        fewest_frames = FLOOR_FRAMES * self._job.page_size
        left_over = stats.live_bytes - on_disk
        needed = stats.unpageable_bytes + fewest_frames + max(left_over, 0)
        if needed + headroom_for(budget) <= budget:
            return
        cause = f"{format_size(stats.unpageable_bytes)} cannot be paged"
        if left_over > 0:
            cause = (
                f"it has allocated {format_size(stats.live_bytes)}, and the spill directory takes "
                f"{format_size(on_disk)}"
            )
        enough = budget // MIB
        while needed + headroom_for(enough * MIB) > enough * MIB:
            enough += 1
        raise UsageError(
            f"the job does not fit in {format_size(budget)}: {cause}; give more than {enough}M"
        )

    def _apply(self, budget: int, cgroup: CgroupLimit | None) -> None:
        self._cgroup = cgroup
        self._monitor.set_cgroup(cgroup)
        self._job.set_budget(budget, cgroup)

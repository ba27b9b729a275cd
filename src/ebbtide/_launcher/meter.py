"""Measures the whole job, and publishes the memory that its processes cannot count themselves.

The ledger calls that memory *unseen*.
"""

import collections
import time

from ebbtide import _core
from ebbtide._base.procfs import PROC, read_counter
from ebbtide._base.sizes import KIB
from ebbtide._launcher.budget_record import BudgetRecord
from ebbtide._launcher.code_room import CodeRoom
from ebbtide._launcher.memory_files import SharedMemoryTally
from ebbtide._launcher.survey import ProcessTree
from ebbtide._system.limits import CgroupLimit

_SMOOTHING_SECONDS = 1
_LASTING_SECONDS = 2
_FEW_PROCESSES = 2  # the program and the launcher's signal probe


class JobMeter:
    """Adds up the job's processes, and checks the sum against the cgroup's own counter."""

    def __init__(
        self, ledger: _core.Ledger, budget: int, headroom: int, cgroup: CgroupLimit | None
    ) -> None:
        self._ledger = ledger
        self._start_metering(cgroup)
        self.set_budget(budget, headroom, cgroup)
        self.record = BudgetRecord(budget)
        self.tree = ProcessTree()
        self._unseen: list[tuple[float, int]] = []
        self._unseen_in_tree = 0
        own = self.tree.measure()
        self._kernel_bytes = own.kernel
        self.own_bytes = own.anonymous + own.shared + own.kernel
        self.job_bytes = self.peak_job_bytes = self.own_bytes
        self.unpageable_bytes = self.peak_unpageable_bytes = self.own_bytes
        self._latest_unpageable = self.own_bytes
        self._outside: collections.deque[tuple[float, int]] = collections.deque()
        self.shared_bytes = 0  # the program's own, mapped or not
        self.outside_bytes = 0  # what the cgroup holds beyond the job, and at the budget's expense

    def set_budget(self, budget: int, headroom: int, cgroup: CgroupLimit | None) -> None:
        if (cgroup and cgroup.directory) != (self._cgroup and self._cgroup.directory):
            self._start_metering(cgroup)
        self._slack = 0 if cgroup is None else cgroup.limit - budget
        # If the budget is nearly the cgroup's limit, the cgroup's counter alone can enforce it. It
        # is far quicker to read than the process tree.
        self.cgroup_suffices = cgroup is not None and self._slack <= headroom // 8
        self._usable_bytes = budget - headroom

    def _start_metering(self, cgroup: CgroupLimit | None) -> None:
        self._cgroup = cgroup
        self._code_room = (
            None if cgroup is None else CodeRoom(cgroup.cache_misses(), time.monotonic())
        )
        self._shared = SharedMemoryTally(self._metered_shared_bytes())

    def read_cgroup(self) -> None:
        self._ledger.begin_survey()
        self._publish(self._unseen_in_cgroup())

    def read_tree(self) -> bool:
        """Returns whether the figures are new, which they are not just after a fork or an exit."""
        ledger = self._ledger
        pids = self.tree.pids()
        ledger.begin_survey()
        counted, resident = ledger.counted_bytes, ledger.resident_bytes
        total = self._tree_bytes()
        unseen = total - (counted + ledger.counted_bytes) // 2
        resident = max(resident, ledger.resident_bytes)
        self.tree.refresh()
        is_whole = self.tree.pids() == pids
        if is_whole:
            self._unseen_in_tree = unseen
            self._record(total, resident)
        else:
            # A fork or an exit has moved memory between the terms of the sum, which then misses
            # some. It can still show growth.
            self._unseen_in_tree = max(self._unseen_in_tree, unseen)
        if self.cgroup_suffices:
            ledger.begin_survey()
        in_cgroup = self._unseen_in_cgroup()
        if self._cgroup is not None:
            self._record_outside(max(in_cgroup - self._unseen_in_tree, 0))
        self._publish(in_cgroup if self.cgroup_suffices else max(self._unseen_in_tree, in_cgroup))
        return is_whole

    def _record_outside(self, size: int) -> None:
        """Keeps only what lasts: the cgroup counts a dying process for longer than the tree."""
        now, readings = time.monotonic(), self._outside
        readings.append((now, size))
        while len(readings) > 1 and now - readings[1][0] >= _LASTING_SECONDS:
            readings.popleft()
        self.outside_bytes = min(size for _, size in readings)

    def _tree_bytes(self) -> int:
        reported, is_filling = self._ledger.shared_memory_added, self._ledger.has_claims
        subpages = self._ledger.shared_subpage_bytes  # these are not the program's shared memory
        metered = self._metered_shared_bytes() - subpages
        self._shared.update(reported, metered, is_filling=is_filling)
        memory = self.tree.measure()
        self._kernel_bytes = memory.kernel
        self.shared_bytes = max(memory.shared - subpages, self._shared.bytes)
        return memory.anonymous + self.shared_bytes + subpages + memory.kernel

    def _metered_shared_bytes(self) -> int:
        if self._cgroup is not None:
            return self._cgroup.shared_memory_bytes()
        return (read_counter(PROC / "meminfo", "Shmem") or 0) * KIB

    def _unseen_in_cgroup(self) -> int:
        """Includes files in tmpfs and the cgroup's other processes, which share its limit."""
        if self._cgroup is None:
            return 0
        counted = self._ledger.counted_bytes
        # The tree's figure for kernel memory is an estimate, and may predate some forks.
        charged = self._cgroup.unreclaimable_bytes(max_kernel_bytes=4 * self._kernel_bytes)
        return charged - self._slack - (counted + self._ledger.counted_bytes) // 2

    def _room_for_code(self) -> int:
        """Takes at most half of the frames, and none that blocks need because the disk is full."""
        if self._cgroup is None or self._code_room is None:
            return 0
        frames = self._usable_bytes - self.unpageable_bytes + self._slack
        max_bytes = min(frames // 2, self._ledger.spill_capacity - self._ledger.live_bytes)
        misses, mapped = self._cgroup.cache_misses(), self._cgroup.mapped_file_bytes()
        return self._code_room.update(misses, mapped, time.monotonic(), max_bytes)

    def _publish(self, unseen: int) -> None:
        """With several processes, publishes the highest figure of the last second.

        Frames in transit make each process's count wrong for a moment, and the errors add up.
        """
        now = time.monotonic()
        window = _SMOOTHING_SECONDS if len(self.tree.pids()) > _FEW_PROCESSES else 0
        self._unseen = [(then, size) for then, size in self._unseen if now - then < window]
        self._unseen.append((now, max(unseen, 0)))
        self._ledger.set_code_room(max(self._room_for_code() - self._slack, 0))
        self._ledger.end_survey(max(size for _, size in self._unseen))

    def _record(self, total: int, resident: int) -> None:
        """Reports the lower of two consecutive surveys.

        Processes are read one after another, so a single survey can count memory twice.
        """
        self.peak_job_bytes = max(self.peak_job_bytes, min(self.job_bytes, total))
        self.record.observe(total, previous_bytes=self.job_bytes)
        self.job_bytes = total
        unpageable = max(total - resident, 0)
        self.unpageable_bytes = min(self._latest_unpageable, unpageable)
        self._latest_unpageable = unpageable
        self.peak_unpageable_bytes = max(self.peak_unpageable_bytes, self.unpageable_bytes)

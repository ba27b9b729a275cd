"""Estimates the job's shared memory, including files in /dev/shm that no process has mapped."""


class SharedMemoryTally:
    """Attributes changes in the kernel's count of shared memory to the job.

    The kernel counts only by cgroup or by machine, and other programs may use shared memory too.
    Growth is charged to the job as far as its processes report having filled some at about the same
    time. A decrease is credited to the job first, so that others' memory is never charged to it for
    long.
    """

    def __init__(self, metered: int) -> None:
        self.bytes = 0
        self._metered = metered
        self._reported = 0
        self._unmatched_growth = self._unmatched_reports = 0
        self._was_filling = False

    def update(self, reported: int, metered: int, *, is_filling: bool) -> None:
        """`reported` is all that the job has ever filled, and `metered` the kernel's count now."""
        self._unmatched_growth += metered - self._metered
        self._unmatched_reports += reported - self._reported
        is_filling = is_filling or reported != self._reported
        self._metered, self._reported = metered, reported

        matched = min(self._unmatched_growth, self._unmatched_reports)
        self.bytes = max(self.bytes + matched, 0)
        self._unmatched_growth -= matched
        self._unmatched_reports -= max(matched, 0)
        if not is_filling and not self._was_filling:
            self._unmatched_growth = self._unmatched_reports = 0
        self._was_filling = is_filling

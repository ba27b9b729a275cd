"""Measures a job where /proc has no useful figure for a process, as in gVisor.

There a process's size includes mapped files, and 2 MiB around whatever it has touched. But the
sandbox's total is exact, and includes its files in RAM. So the job is charged with all that the
sandbox has gained since the launcher started.
"""

from ebbtide._base.procfs import PROC, read_counter
from ebbtide._base.sizes import KIB, MIB

_LAUNCHER_BYTES = 12 * MIB


class SandboxMemory:
    def __init__(self) -> None:
        total = _total_bytes()
        self.is_measurable = total != 0
        self._others_bytes = max(total - _LAUNCHER_BYTES, 0)

    def job_bytes(self) -> int:
        return max(_total_bytes() - self._others_bytes, 0)


def _total_bytes() -> int:
    return (read_counter(PROC / "meminfo", "AnonPages") or 0) * KIB

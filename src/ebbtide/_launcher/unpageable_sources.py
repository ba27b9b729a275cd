"""Guesses, from what a job has mapped, who holds the memory that cannot be paged."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ebbtide._base.procfs import PROC, read_counter, read_text
from ebbtide._base.sizes import KIB
from ebbtide._system.capabilities import pages_all_memory

_SCANS_PER_BUDGET = 32


class UnpageableSources:
    """Scans the processes while memory grows, since a killed process's mappings cannot be read."""

    def __init__(
        self, pids: Callable[[], Iterable[int]], environment: Mapping[str, str], budget: int
    ) -> None:
        self._pids = pids
        self._arrow_has_own_pool = environment.get("ARROW_DEFAULT_MEMORY_POOL") != "system"
        self._pages_all = pages_all_memory(environment)
        self._budget = budget
        self._scanned_at_bytes = 0
        self._libraries: set[str] = set()
        self._shared_bytes = 0
        self._max_processes = 0

    def observe(self, unpageable_bytes: int) -> None:
        if unpageable_bytes > self._scanned_at_bytes + self._budget // _SCANS_PER_BUDGET:
            self._scanned_at_bytes = unpageable_bytes
            self._scan()
        elif 2 * unpageable_bytes < self._scanned_at_bytes:
            self._scanned_at_bytes = unpageable_bytes

    def likeliest(self) -> str:
        """Describes the likeliest source, and what to do about it."""
        self._scan()
        if 2 * self._shared_bytes > self._scanned_at_bytes > 0:
            return "shared memory, as in /dev/shm; share a file on disk instead"
        if self._pages_all:
            if self._max_processes > 4:
                return f"the stacks and static data of {self._max_processes} processes; start fewer"
            return "stacks, static data, and locked or drivers' memory; use fewer threads"
        if self._mapped("polars"):
            return "polars, which maps its own memory; try its streaming engine"
        if self._mapped("libarrow") and self._arrow_has_own_pool:
            return "Arrow's own memory pool; unset ARROW_DEFAULT_MEMORY_POOL"
        if self._max_processes > 4:
            return f"the objects and small blocks of {self._max_processes} processes; start fewer"
        if self._mapped("jemalloc"):
            return "small blocks, or memory that jemalloc maps for itself; keep bulk data in arrays"
        return "Python objects and other small blocks; keep bulk data in arrays"

    def _scan(self) -> None:
        processes = [PROC / str(pid) for pid in self._pids()]
        self._max_processes = max(self._max_processes, len(processes))
        for process in processes:
            lines = read_text(process / "maps").splitlines()
            paths = {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}
            self._libraries |= {Path(path).name for path in paths}
            shared = (read_counter(process / "status", "RssShmem") or 0) * KIB
            self._shared_bytes = max(self._shared_bytes, shared)

    def _mapped(self, name: str) -> bool:
        return any(name in library for library in self._libraries)

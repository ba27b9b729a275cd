"""Tells each process how many memory mappings it may use for paging.

The kernel limits a process's mappings, and the program's own count against that limit.
"""

import contextlib
import time

from ebbtide import _core
from ebbtide._base.procfs import PROC
from ebbtide._base.sizes import KIB
from ebbtide._system.geometry import mapping_limit

_SHORTEST_PAUSE_SECONDS = 0.5
_PAUSE_PER_SECOND_SPENT = 100


class MappingCensus:
    def __init__(self, ledger: _core.Ledger) -> None:
        self._ledger = ledger
        # The remainder is kept for mappings that the program makes between two counts.
        self._usable = mapping_limit() * 31 // 32
        self._due = 0.0

    def take_if_due(self) -> None:
        if time.monotonic() < self._due:
            return
        started = time.thread_time()
        for row in range(self._ledger.rows_ever):
            if thread := self._ledger.monitor_thread(row):
                ours = self._ledger.mappings(row)
                with contextlib.suppress(OSError):
                    left = self._usable - _count_mappings(thread)
                    self._ledger.limit_mappings(row, max(ours + left, 1))
        pause = (time.thread_time() - started) * _PAUSE_PER_SECOND_SPENT
        self._due = time.monotonic() + max(pause, _SHORTEST_PAUSE_SECONDS)


def _count_mappings(thread: int) -> int:
    with open(f"{PROC}/{thread}/maps", "rb", buffering=0) as maps:
        return sum(part.count(b"\n") for part in iter(lambda: maps.read(64 * KIB), b""))

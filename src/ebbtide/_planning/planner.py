"""Predicts that a program's next period will go as the last did.

Time is counted in *ticks*, which are large allocations. A block that lives for about a period is
named by the tick that allocates it, since its address may differ next time; one that outlives the
periods is named by its address. The engine follows the plan (native/prediction/follower.hpp), and
drops it if it does not come true.

The launcher runs this within the job's budget, so it does without NumPy.
"""

import bisect
import struct
import time
from array import array
from dataclasses import dataclass
from typing import Protocol

from ebbtide._core import MAX_PLANNED_TICKS, MAX_PLANNED_USES, smallest_ticking
from ebbtide._planning.period import PeriodFinder
from ebbtide._tracing.events import EVENT, Kind, kinds_of

PLANNED_USE = struct.Struct("<QiI")
LONG_LIVED = -(1 << 31)

# After planning, `advise_if_due` pauses for this many times the processor time that it took.
_PAUSE_PER_PLANNING_SECOND = 20
_NO_BLOCK = -1
_FREE = 0  # in place of a touch's address


@dataclass(frozen=True)
class Plan:
    first_tick: int
    first_uses: bytes  # for each tick, the index of its first use
    uses: bytes


class Engine(Protocol):
    def drain(self) -> bytes: ...
    def offer(self, first_tick: int, first_uses: bytes, uses: bytes, /) -> bool: ...

    wants_plan: bool


class Planner:
    """Makes the plans of one process. It remembers about `max_uses` page touches."""

    def __init__(self, page_size: int, max_uses: int = MAX_PLANNED_USES) -> None:
        self._smallest_ticking = smallest_ticking(page_size)
        self._max_uses = min(max_uses, MAX_PLANNED_USES)
        self._advice_due = 0.0
        self._restart(0)

    def _restart(self, ticks: int) -> None:
        self._oldest_tick = ticks
        # Each of these has one entry for each tick.
        self._starts = array("Q")
        self._sizes = array("Q")
        self._freed = bytearray()
        self._first_uses = array("Q")
        self._period_finder = PeriodFinder()

        self._oldest_use = 0
        self._addresses = array("Q")
        self._blocks = array("q")

        self._live_starts: list[int] = []
        self._live: dict[int, tuple[int, int]] = {}  # start: tick, size
        self._checked_at = self._planned_at = ticks
        self._period = 0

    @property
    def _ticks(self) -> int:
        return self._oldest_tick + len(self._sizes)

    def read(self, events: bytes) -> None:
        read, write, allocate, free = map(int, (Kind.READ, Kind.WRITE, Kind.ALLOCATE, Kind.FREE))
        for address, size, stamp, _ in EVENT.iter_unpack(events):
            kind = stamp & 0xFF
            if kind in (read, write):
                self._touch(address)
            elif kind == free:
                self._free(address)
            elif kind == allocate and size >= self._smallest_ticking:
                self._allocate(address, size)
            elif kind == Kind.TICKS:
                self._restart(size)
        self._forget_oldest()

    def skip(self, events: bytes) -> None:
        """Counts the ticks in `events` without reading their touches, and forgets the history."""
        kinds = kinds_of(events)
        count = kinds.rfind(Kind.TICKS)
        ticks = self._ticks if count < 0 else EVENT.unpack_from(events, count * EVENT.size)[1]
        place = count
        while (place := kinds.find(Kind.ALLOCATE, place + 1)) >= 0:
            ticks += EVENT.unpack_from(events, place * EVENT.size)[1] >= self._smallest_ticking
        self._restart(ticks)

    def advise(self, engine: Engine) -> None:
        """Offers a new plan if the period has changed, or a quarter of it has passed since the
        last.
        """
        if self._ticks == self._checked_at:
            return
        period = self._find_period()
        is_fresh = period == self._period and 4 * (self._ticks - self._planned_at) < period
        if not is_fresh and (period or self._period):
            plan = self._lay_out(period)
            if not engine.offer(plan.first_tick, plan.first_uses, plan.uses):
                return
            self._period, self._planned_at = period, self._ticks
        self._checked_at = self._ticks

    def advise_if_due(self, engine: Engine) -> None:
        """As `advise`, but seldom enough that planning takes little of a running job's time."""
        if time.monotonic() >= self._advice_due:
            started = time.thread_time()
            self.advise(engine)
            pause = (time.thread_time() - started) * _PAUSE_PER_PLANNING_SECOND
            self._advice_due = time.monotonic() + pause

    def _touch(self, address: int) -> None:
        block = _NO_BLOCK
        if before := bisect.bisect(self._live_starts, address):
            start = self._live_starts[before - 1]
            tick, size = self._live[start]
            if address < start + size:
                block = tick
        self._addresses.append(address)
        self._blocks.append(block)

    def _allocate(self, start: int, size: int) -> None:
        if start not in self._live:  # if it is, the event of its free was lost
            bisect.insort(self._live_starts, start)
        self._live[start] = self._ticks, size
        self._starts.append(start)
        self._sizes.append(size)
        self._freed.append(False)
        self._first_uses.append(self._oldest_use + len(self._addresses))
        self._period_finder.allocated(size)

    def _free(self, start: int) -> None:
        if start not in self._live:
            return
        tick, _ = self._live.pop(start)
        del self._live_starts[bisect.bisect_left(self._live_starts, start)]
        self._period_finder.freed(self._ticks - tick)
        if tick >= self._oldest_tick:
            self._freed[tick - self._oldest_tick] = True
            self._addresses.append(_FREE)
            self._blocks.append(tick)

    def _forget_oldest(self) -> None:
        if len(self._addresses) > self._max_uses:
            uses = len(self._addresses) - self._max_uses * 3 // 4
            del self._addresses[:uses], self._blocks[:uses]
            self._oldest_use += uses
        if len(self._sizes) > MAX_PLANNED_TICKS:
            ticks = len(self._sizes) - MAX_PLANNED_TICKS * 3 // 4
            del self._starts[:ticks], self._sizes[:ticks], self._freed[:ticks]
            del self._first_uses[:ticks]
            self._period_finder.forget_oldest(ticks)
            self._oldest_tick += ticks

    def _find_period(self) -> int:
        """Returns 0 if there is no period, or if its first touches have been forgotten."""
        period = self._period_finder.period(self._period)
        return period if period and self._first_uses[-1 - period] >= self._oldest_use else 0

    def _lay_out(self, period: int) -> Plan:
        """Builds a plan from the `period` ticks before the current one, which is not over yet."""
        if period == 0:
            return Plan(0, b"", b"")
        first = len(self._sizes) - 1 - period
        begin, end = self._first_uses[first], self._first_uses[-1]
        span = slice(begin - self._oldest_use, end - self._oldest_use)
        uses = bytearray()
        for address, tick in zip(self._addresses[span], self._blocks[span], strict=True):
            index = tick - self._oldest_tick
            if address == _FREE:
                uses += PLANNED_USE.pack(0, max(index - first, -MAX_PLANNED_TICKS), True)
            elif index >= first or (index >= 0 and self._freed[index]):
                # The place is a 64-bit fraction of the block. Rounding up lets the engine recover
                # the exact offset.
                place = -(((self._starts[index] - address) << 64) // self._sizes[index])
                uses += PLANNED_USE.pack(place, index - first, False)
            else:
                uses += PLANNED_USE.pack(address, LONG_LIVED, False)
        first_uses = array("I", (use - begin for use in self._first_uses[first:-1]))
        return Plan(self._ticks - 1, first_uses.tobytes(), bytes(uses))

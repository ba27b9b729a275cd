"""Predicts a traced job's disk traffic at any budget, under our engine and under Belady's rule."""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ebbtide import _core
from ebbtide._base.sizes import TIB
from ebbtide._planning.belady import References
from ebbtide._planning.planner import Planner
from ebbtide._system.geometry import headroom_for
from ebbtide._tracing.events import EVENT, Kind, unpack
from ebbtide._tracing.trace_file import Batch, Trace, TraceError

_MAX_PAGES = 1 << 22
_MAX_PAGES_PER_EVENT = 4096  # on average
# A chunk has about as many events as the launcher reads from a journal at once.
_CHUNK_BYTES = 64 * EVENT.size
_WHOLE_RUN = range(1 << 56)


@dataclass(frozen=True)
class Traffic:
    read_bytes: int = 0
    written_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.read_bytes + self.written_bytes

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.read_bytes + other.read_bytes, self.written_bytes + other.written_bytes)

    def __mul__(self, factor: float) -> "Traffic":
        return Traffic(round(self.read_bytes * factor), round(self.written_bytes * factor))


class _Process:
    def __init__(self, events: bytes, page_size: int) -> None:
        self.events = events
        self.page_size = page_size
        self.start = self.size = self.peak_live_bytes = 0
        self.has_writes = False
        first, now = None, 0
        live = covered = 0
        for kind, address, size, now, _ in unpack(events):
            if first is None:
                first = now
            if kind == Kind.WRITE:
                self.has_writes = True
            elif kind == Kind.SPACE:
                self.start, self.size = address, size
            elif kind == Kind.ALLOCATE:
                live += size
                self.peak_live_bytes = max(self.peak_live_bytes, live)
            elif kind == Kind.FREE:
                live = max(live - size, 0)
            if kind in (Kind.ALLOCATE, Kind.RESIZE, Kind.ZERO, Kind.DISCARD, Kind.MAP_FILE):
                covered += size // page_size
        self.lifetime = range(first or 0, now + 1)
        if (
            (self.start | self.size) % page_size
            or self.size > _MAX_PAGES * page_size
            or self.start > 1024 * TIB
            or covered > _MAX_PAGES + _MAX_PAGES_PER_EVENT * len(events) // EVENT.size
        ):
            raise TraceError("the trace holds addresses or sizes that no job could have")

    @functools.cached_property
    def references(self) -> References:
        return References(self.events, self.page_size)

    def run_engine(self, frames_at: Callable[[int], int], during: range) -> Traffic:
        engine = _core.Simulation(self.start, self.size, self.page_size, _core.FLOOR_FRAMES)
        planner = Planner(self.page_size)
        traffic = Traffic()
        next_advice = 0
        for offset in range(0, len(self.events), _CHUNK_BYTES):
            now = EVENT.unpack_from(self.events, offset)[2] >> 8
            read, written = engine.read_bytes, engine.written_bytes
            engine.set_frames(frames_at(now))
            engine.run(self.events[offset : offset + _CHUNK_BYTES])
            if now in during:
                traffic += Traffic(engine.read_bytes - read, engine.written_bytes - written)
            planner.read(engine.drain())
            if engine.wants_plan and offset >= next_advice:
                planner.advise(engine)
                # The launcher also plans less often as its history grows.
                next_advice = offset + min(offset // 256, 64 * _CHUNK_BYTES)
        return traffic

    def run_belady(self, frames_at: Callable[[int], int], during: range) -> Traffic:
        pages = [0, 0]
        for now, is_write in self.references.transfers(frames_at):
            pages[is_write] += now in during
        return Traffic(pages[False] * self.page_size, pages[True] * self.page_size)


class Simulator:
    """Holds the trace's events in memory. Times are microseconds, as the trace has them.

    Each process is simulated alone, with the share of the budget that its peak would get. Pages are
    never split into subpages, and what a child inherits from a fork is left out.
    """

    def __init__(self, trace: Trace) -> None:
        self._page_size: int = trace.header["page_size"]
        self._sample_times: list[int] = []
        self._unpageable: list[int] = []
        events: dict[int, list[bytes]] = {}
        for record in trace.records():
            if isinstance(record, Batch):
                events.setdefault(record.process, []).append(record.events)
                continue
            now, held = record.fields.get("microseconds"), record.fields.get("unpageable_bytes")
            if type(now) is int and type(held) is int:
                self._sample_times.append(now)
                self._unpageable.append(max(held, 0))
        processes = (_Process(b"".join(batches), self._page_size) for batches in events.values())
        self._processes = [each for each in processes if each.size and each.has_writes]

    def ours(self, budget: int, during: range = _WHOLE_RUN) -> Traffic:
        runs = (each.run_engine(frames_at, during) for each, frames_at in self._shares(budget))
        return sum(runs, Traffic())

    def belady(self, budget: int, during: range = _WHOLE_RUN) -> Traffic:
        runs = (each.run_belady(frames_at, during) for each, frames_at in self._shares(budget))
        return sum(runs, Traffic())

    def _shares(self, budget: int) -> Iterator[tuple[_Process, Callable[[int], int]]]:
        for process in self._processes:
            others = [other for other in self._processes if other is not process]
            yield process, functools.partial(self._frames, budget, others)

    def _frames(self, budget: int, others: list[_Process], now: int) -> int:
        frame_budget = budget - headroom_for(budget)
        if self._unpageable:
            frame_budget -= self._unpageable[max(bisect.bisect(self._sample_times, now) - 1, 0)]
        demands = sorted(other.peak_live_bytes for other in others if now in other.lifetime)
        for served, demand in enumerate(demands):
            frame_budget -= min(demand, frame_budget // (len(demands) - served + 1))
        return min(max(frame_budget // self._page_size, _core.FLOOR_FRAMES), _MAX_PAGES)

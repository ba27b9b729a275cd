"""The budget curve: what the job would move, and how much slower it would be, at each budget."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ebbtide._base.sizes import MIB
from ebbtide._launcher.budget import SMALLEST_BUDGET
from ebbtide._planning.simulator import Traffic
from ebbtide._report.packing import Packing
from ebbtide._system.disk_speed import DiskSpeed
from ebbtide._system.geometry import headroom_for

TOLERABLE_SLOWDOWN = 1.1
_GRID_POINTS = 9
_REFINEMENTS = 3
_MIN_PAGES = 16
# With less disk time than this, a run's stalls mostly have other causes.
_MIN_DISK_SECONDS = 0.1
_MIN_WORKING_SHARE = 0.1
_SHORTEST_RUN = 1e-3


@dataclass(frozen=True)
class Point:
    budget_bytes: int
    read_bytes: int
    written_bytes: int
    seconds: float
    slowdown: float


@dataclass(frozen=True)
class TimeModel:
    """Predicts a job's run time from its disk traffic."""

    disk: DiskSpeed
    packing: Packing
    working_seconds: float  # what the job takes when it never waits for the disk
    waiting_share: float  # of the disk's time: below 1 if work hides it, above 1 for small misses
    is_duplex: bool = False  # whether the disk writes at its full rate while it reads

    @classmethod
    def on_same_disk(
        cls, disk: DiskSpeed, packing: Packing, moved: Traffic, seconds: float, stalled: float
    ) -> Self:
        """Fits the model to a run of `seconds`, whose threads stalled for `stalled` of them."""
        if (faster := packing.share * _raw_seconds(disk, moved) / max(seconds, _SHORTEST_RUN)) > 1:
            # The run got more out of the disk than the measurement did.
            read, write = disk.read_bytes_per_second, disk.write_bytes_per_second
            disk = DiskSpeed(round(read * faster), round(write * faster))
        on_disk = _disk_seconds(disk, packing, moved)
        if on_disk <= _MIN_DISK_SECONDS:
            return cls(disk, packing, _working_seconds(seconds, min(stalled, on_disk)), 1)
        working = _working_seconds(seconds, stalled)
        return cls(disk, packing, working, max(seconds - working, 0) / on_disk)

    @classmethod
    def on_another_disk(
        cls, disk: DiskSpeed, packing: Packing, moved: Traffic, seconds: float, stalled: float
    ) -> Self:
        working = _working_seconds(seconds, stalled if moved.total_bytes else 0)
        return cls(disk, packing, working, 1, is_duplex=True)

    def point(self, budget: int, traffic: Traffic) -> Point:
        on_disk = _disk_seconds(self.disk, self.packing, traffic, self.is_duplex)
        seconds = max(self.working_seconds + self.waiting_share * on_disk, on_disk)
        slowdown = round(seconds / self.working_seconds, 3)
        return Point(budget, traffic.read_bytes, traffic.written_bytes, round(seconds, 3), slowdown)


def _working_seconds(seconds: float, waited: float) -> float:
    """Keeps a floor, since stalls add up over threads and so can exceed the run."""
    return max(seconds - waited, _MIN_WORKING_SHARE * seconds, _SHORTEST_RUN)


def _disk_seconds(
    disk: DiskSpeed, packing: Packing, traffic: Traffic, is_duplex: bool = False
) -> float:
    """One page is compressed while another is under way, so only the slower of the two counts."""
    packing_seconds = packing.seconds_per_byte * traffic.total_bytes
    return max(packing.share * _raw_seconds(disk, traffic, is_duplex), packing_seconds)


def _raw_seconds(disk: DiskSpeed, traffic: Traffic, is_duplex: bool = False) -> float:
    reading = traffic.read_bytes / disk.read_bytes_per_second
    writing = traffic.written_bytes / disk.write_bytes_per_second
    return max(reading, writing) if is_duplex else reading + writing


@dataclass(frozen=True)
class Curve:
    points: list[Point]  # by rising budget
    recommended: Point
    smallest_budget: int  # below it, what cannot be paged leaves no room


def draw_curve(
    predict: Callable[[int], Point],
    *,
    unpageable: int,
    peak_physical: int,
    page_size: int,
    also: Iterable[int],
) -> Curve:
    """Takes a fixed number of predictions, whatever the length of the trace."""
    min_page_bytes = _MIN_PAGES * page_size
    smallest = _budget_that_holds(unpageable + min_page_bytes)
    ample = _budget_that_holds(unpageable + min_page_bytes + peak_physical)
    points: dict[int, Point] = {}

    def add(budget: int) -> Point:
        if budget not in points:
            points[budget] = predict(budget)
        return points[budget]

    # Blocks that are never touched can make `ample` far more than the job needs.
    for budget in np.geomspace(smallest, ample, _GRID_POINTS):
        if add(_rounded_up(round(budget))).written_bytes == 0:
            break
    for budget in also:
        add(budget)
    for _ in range(_REFINEMENTS):
        enough = _least_tolerable(points.values(), smallest).budget_bytes
        too_few = max((budget for budget in points if smallest <= budget < enough), default=enough)
        add(min(_rounded_up((too_few + enough) // 2), enough))
    ordered = [points[budget] for budget in sorted(points)]
    return Curve(ordered, _least_tolerable(ordered, smallest), smallest)


def _least_tolerable(points: Iterable[Point], smallest: int) -> Point:
    """Returns the smallest budget from which every larger one is tolerable too."""
    usable = (point for point in points if point.budget_bytes >= smallest)
    falling = sorted(usable, key=lambda point: -point.budget_bytes)
    tolerable = itertools.takewhile(lambda point: point.slowdown <= TOLERABLE_SLOWDOWN, falling)
    return [falling[0], *tolerable][-1]


def _budget_that_holds(size: int) -> int:
    budget = max(size, SMALLEST_BUDGET)
    while budget - headroom_for(budget) < size:
        budget = size + headroom_for(budget)
    return _rounded_up(budget)


def _rounded_up(budget: int) -> int:
    """Rounds up to a figure that people would type, adding at most a sixteenth."""
    step = max(1 << (budget.bit_length() - 5), 8 * MIB)
    return -(-budget // step) * step

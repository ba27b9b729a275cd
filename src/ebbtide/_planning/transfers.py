"""Plans which pages leave memory and when they return, for steps that are known and repeat.

A simulation decides how much of a span stays in memory through each gap between its uses. What
does not stay can leave at the very start of the gap, and return as soon as there is room. What
leaves in a later gap can be saved once it has been written. None of this adds traffic, and all of
it gives the transfers time to hide behind the steps.

All amounts are in pages. Of a span that is partly in memory, the first pages are.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A transfer to or from a home is a copy in memory, unless that home is a mapped file.
_HOME_COST, _SPILL_COST = 1, 8
# Frames that are held back let transfers overlap the steps. They may cost this much traffic.
_OVERLAP_ALLOWANCE = 1.04


@dataclass
class Span:
    """Neighbouring pages that the same steps use."""

    pages: int
    uses: list[int]  # in order
    writes: set[int]
    is_long_lived: bool  # any other has contents only from its first use to its last
    has_home: bool = False
    always_leaves: bool = False  # unless the next step uses it


class Load(NamedTuple):
    step: int  # the one that needs it
    span: int
    kept: int  # the pages after these are to be loaded
    left_after: int  # the step that used it last, or -1 if that was in an earlier run


@dataclass
class Transfers:
    """The plan for one run."""

    # For each step, or -1 for the start: the spans that leave after it, and how much of each stays.
    leaving: dict[int, dict[int, int]] = field(default_factory=dict)
    # Likewise, the spans that a step writes and that leave after a later use.
    saving: dict[int, dict[int, int]] = field(default_factory=dict)
    loads: list[Load] = field(default_factory=list)
    # For each step: what it uses or keeps, and how much of `loads` may have begun while it runs.
    occupied: list[int] = field(default_factory=list)
    loadable: list[int] = field(default_factory=list)


class TransferPlanner:
    """Plans runs of `steps` steps in `frames` pages of memory."""

    def __init__(self, spans: Sequence[Span], steps: int, frames: int) -> None:
        self.frames = frames
        self._spans = spans
        # For each step, the spans that it uses, and in how many steps each is used again, or 0.
        self._uses: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
        for number, span in enumerate(spans):
            after_last = span.uses[0] + steps if span.is_long_lived else span.uses[-1]
            for step, following in itertools.pairwise([*span.uses, after_last]):
                self._uses[step].append((number, following - step))
        self._weighs_costs, self._reserve = False, 0
        self._choose_policy()

    def plan(self, resident: Sequence[int]) -> Transfers:
        """`resident` says how much of each span is in memory at the start."""
        steps = len(self._uses)
        # A gap that starts in this run ends in the next at the latest.
        simulation = self._simulate(resident, 2, self._weighs_costs, self._reserve)
        transfers = Transfers(loads=[load for load in simulation.loads if load.step < steps])
        for (step, number), kept in simulation.kept.items():
            if step < steps:
                transfers.leaving.setdefault(step, {})[number] = kept
        for (step, number), unsaved in simulation.unsaved.items():
            if 0 <= step < steps:
                transfers.saving.setdefault(step, {})[number] = unsaved
        self._count_room(transfers, resident)
        return transfers

    def _choose_policy(self) -> None:
        """Belady's rule makes the fewest loads, but knows nothing of writes or of homes."""
        if (least := self._steady_cost(False, 0)) == 0:
            return
        if (weighed := self._steady_cost(True, 0)) < least:
            least, self._weighs_costs = weighed, True
        # Enough for one step's pages to leave while another's arrive.
        largest_step = max(sum(self._spans[span].pages for span, _ in uses) for uses in self._uses)
        reserve = min(2 * largest_step, self.frames // 2)
        while (
            reserve and self._steady_cost(self._weighs_costs, reserve) > least * _OVERLAP_ALLOWANCE
        ):
            reserve = reserve * 2 // 3
        self._reserve = reserve

    def _steady_cost(self, weighs_costs: bool, reserve: int) -> int:
        simulation = self._simulate([0] * len(self._spans), 1, weighs_costs, reserve)
        simulation.cost = 0
        simulation.run(self._uses)
        return simulation.cost

    def _simulate(
        self, resident: Sequence[int], runs: int, weighs_costs: bool, reserve: int
    ) -> "_Simulation":
        simulation = _Simulation(self._spans, resident, self.frames - reserve, weighs_costs)
        for _ in range(runs):
            simulation.run(self._uses)
        return simulation

    def _count_room(self, transfers: Transfers, resident: Sequence[int]) -> None:
        held = list(resident)
        for number, kept in transfers.leaving.get(-1, {}).items():
            held[number] = kept
        needed = [0] * len(self._uses)
        for load in transfers.loads:
            needed[load.step] += self._spans[load.span].pages - load.kept
        occupied, being_written, limits = sum(held), 0, []
        for step, loaded in enumerate(itertools.accumulate(needed)):
            for number, _ in self._uses[step]:
                occupied += self._spans[number].pages - held[number]
            transfers.occupied.append(occupied)
            # Loading early must not take the frames that spare a step the wait for a write.
            limits.append(loaded + max(self.frames - occupied - being_written, 0))
            being_written = 0
            for number, distance in self._uses[step]:
                span = self._spans[number]
                kept = transfers.leaving.get(step, {}).get(number, span.pages) if distance else 0
                held[number] = kept
                occupied -= span.pages - kept
                if distance and step in span.writes:
                    being_written += span.pages - kept
        transfers.loadable = list(itertools.accumulate(reversed(limits), min))[::-1]


class _Simulation:
    """Evicts what is needed last; or, weighing costs, what frees a frame longest for its cost."""

    def __init__(
        self, spans: Sequence[Span], resident: Sequence[int], frames: int, weighs_costs: bool
    ) -> None:
        self.cost = 0
        self.loads: list[Load] = []
        self.kept: dict[tuple[int, int], int] = {}  # by the time at which a gap starts, and span
        self.unsaved: dict[tuple[int, int], int] = {}  # by the time of a write, and span
        self._spans, self._frames, self._weighs_costs = spans, frames, weighs_costs
        self._now = 0
        self._resident, self._occupied = list(resident), sum(resident)
        self._dirty = [
            pages if span.writes else 0 for span, pages in zip(spans, resident, strict=True)
        ]
        self._last_use, self._last_write = [-1] * len(spans), [-1] * len(spans)
        self._next_use = [span.uses[0] for span in spans]
        # A heap for each cost of evicting a page, furthest use first. Entries may be outdated.
        self._candidates: dict[int, list[tuple[int, int]]] = {}
        for number, pages in enumerate(resident):
            if pages:
                self._add_candidate(number)

    def run(self, uses: list[list[tuple[int, int]]]) -> None:
        for step, used in enumerate(uses):
            for number, _ in used:
                self._bring_in(number, step)
            while self._occupied > self._frames and (victim := self._take_victim()) is not None:
                self._evict(victim)
            for number, distance in used:
                self._put_aside(number, distance)
            self._now += 1

    def _bring_in(self, number: int, step: int) -> None:
        span, kept = self._spans[number], self._resident[number]
        if kept < span.pages and (span.is_long_lived or step != span.uses[0]):
            self.loads.append(Load(self._now, number, kept, self._last_use[number]))
            self.cost += (span.pages - kept) * _transfer_cost(span)
        self._occupied += span.pages - kept
        self._resident[number] = span.pages
        if step in span.writes:
            self._dirty[number], self._last_write[number] = span.pages, self._now

    def _put_aside(self, number: int, distance: int) -> None:
        self._last_use[number], self._next_use[number] = self._now, self._now + distance
        if distance == 0:
            self._occupied -= self._resident[number]
            self._resident[number] = self._dirty[number] = 0
        elif distance > 1 and self._spans[number].always_leaves:
            self._shrink(number, 0)
        elif distance > 1:
            self._add_candidate(number)

    def _add_candidate(self, number: int) -> None:
        cost = 1
        if self._weighs_costs:
            is_dirty = self._dirty[number] == self._resident[number]
            cost = _transfer_cost(self._spans[number]) * (2 if is_dirty else 1)
        heapq.heappush(self._candidates.setdefault(cost, []), (-self._next_use[number], number))

    def _take_victim(self) -> int | None:
        best, best_score = None, 0.0
        for cost, heap in self._candidates.items():
            # An entry is outdated once its use has come, and then so are all the others.
            if heap and (score := (-heap[0][0] - self._now) / cost) > best_score:
                best, best_score = heap, score
        return None if best is None else heapq.heappop(best)[1]

    def _evict(self, number: int) -> None:
        resident, dirty = self._resident[number], self._dirty[number]
        # The clean pages go first, and the dirty ones then compete at their own cost.
        least = dirty if dirty < resident else 0
        self._shrink(number, max(resident - (self._occupied - self._frames), least))
        if self._resident[number]:
            self._add_candidate(number)

    def _shrink(self, number: int, kept: int) -> None:
        span, written = self._spans[number], self._last_write[number]
        if self._dirty[number] > kept and span.is_long_lived and written < self._last_use[number]:
            self.unsaved[written, number] = kept
        self.cost += max(self._dirty[number] - kept, 0) * _transfer_cost(span)
        self._dirty[number] = min(self._dirty[number], kept)
        self._occupied -= self._resident[number] - kept
        self._resident[number] = self.kept[self._last_use[number], number] = kept


def _transfer_cost(span: Span) -> int:
    return _HOME_COST if span.has_home else _SPILL_COST

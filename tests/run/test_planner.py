"""The planner and the policy, judged by the real engine's traffic in simulation."""

import random

import pytest

from ebbtide._base.console import Console
from ebbtide._planning.period import PeriodFinder
from ebbtide._planning.planner import Planner
from ebbtide._planning.simulator import Simulator, Traffic
from ebbtide._system.geometry import headroom_for
from ebbtide._tracing.events import Event, Kind
from ebbtide._tracing.trace_file import Trace, TraceWriter
from support import MIB

PAGE = 2 * MIB
SPACE = 1 << 40


class Program:
    """Writes the events of an imagined program. Sizes are in pages, and no address is reused."""

    def __init__(self):
        self.events = [Event(Kind.START, 1, 0), Event(Kind.SPACE, SPACE, 1 << 38)]
        self.sizes = {}
        self.next = SPACE + PAGE

    @property
    def now(self):
        return len(self.events)

    def emit(self, kind, address, size=0):
        self.events.append(Event(kind, address, size, self.now))

    def compute(self, pages, *inputs):
        """A new block, written while the inputs are read."""
        block, self.sizes[self.next] = self.next, pages
        self.next += pages * PAGE
        self.emit(Kind.ALLOCATE, block, pages * PAGE)
        for page in range(max(self.sizes[each] for each in (block, *inputs))):
            for each in (*inputs, block):
                if page < self.sizes[each]:
                    self.emit(Kind.WRITE if each == block else Kind.READ, each + page * PAGE)
        return block

    def read(self, block):
        for page in range(self.sizes[block]):
            self.emit(Kind.READ, block + page * PAGE)

    def free(self, *blocks):
        for block in blocks:
            self.emit(Kind.FREE, block, self.sizes.pop(block) * PAGE)

    def simulator(self, directory):
        path = directory / "imagined.trace"
        writer = TraceWriter(path, {"page_size": PAGE, "budget_bytes": 1}, Console())
        for event in self.events:
            writer.add_events(0, event.pack())
        writer.close({})
        return Simulator(Trace(path))


def budget_of(frames):
    budget = frames * PAGE
    while budget - headroom_for(budget) < frames * PAGE:
        budget += MIB
    return budget


def train(program, weights, activation_pages):
    saved = [program.compute(activation_pages)]
    for weight in weights:
        hidden = program.compute(2 * activation_pages, saved[-1], weight)
        saved.append(program.compute(activation_pages, hidden))
        program.free(hidden)
    gradient = saved.pop()
    for weight in reversed(weights):
        earlier = program.compute(activation_pages, gradient, weight, saved[-1])
        program.free(gradient, saved.pop())
        gradient = earlier
    program.free(gradient)
    for weight in weights:
        program.free(program.compute(program.sizes[weight], weight))


def test_belady_on_an_example_worked_by_hand(tmp_path):
    program = Program()
    block = program.compute(10)
    program.read(block)
    # Eight frames: pages 7 and 8 make way for 8 and 9, and come back over pages that are done with.
    assert program.simulator(tmp_path).belady(budget_of(8)) == Traffic(2 * PAGE, 4 * PAGE)


@pytest.mark.parametrize(("zeroed", "traffic"), [(False, (2, 4)), (True, (0, 0))])
def test_belady_counts_a_first_write_that_the_trace_missed(tmp_path, zeroed, traffic):
    program = Program()
    block = program.compute(10)
    program.events = [event for event in program.events if event.kind != Kind.WRITE]
    if zeroed:
        program.emit(Kind.ZERO, block, 10 * PAGE)
    program.read(block)
    program.emit(Kind.WRITE, block + 9 * PAGE)  # a process that never writes is left out
    read, written = traffic
    assert program.simulator(tmp_path).belady(budget_of(8)) == Traffic(read * PAGE, written * PAGE)


def test_a_program_that_fits_moves_nothing(tmp_path):
    program = Program()
    for _ in range(20):
        program.free(program.compute(50))
    simulator = program.simulator(tmp_path)
    assert simulator.ours(budget_of(60)) == simulator.belady(budget_of(60)) == Traffic(0, 0)


def test_a_cyclic_scan_keeps_most_of_its_resident_part_without_a_plan(tmp_path):
    program = Program()
    block = program.compute(400)
    program.read(block)
    start = program.now
    for _ in range(10):
        program.read(block)
    traffic = program.simulator(tmp_path).ours(budget_of(300), range(start, program.now))
    assert 10 * 100 <= traffic.read_bytes // PAGE <= 10 * 200  # first-in first-out reads all 400


def test_reading_ahead_stops_at_the_end_of_a_block(tmp_path):
    program = Program()
    block, _neighbour = program.compute(150), program.compute(150)
    program.free(program.compute(1000))
    program.read(block)
    assert program.simulator(tmp_path).ours(budget_of(200)).read_bytes == 150 * PAGE


@pytest.mark.parametrize("batches", [[24] * 6, [24, 22, 26, 23, 25, 24]], ids=["even", "ragged"])
def test_training_comes_close_to_belady_once_learned(tmp_path, batches):
    program = Program()
    weights = [program.compute(40) for _ in range(24)]
    for step, pages in enumerate(batches):
        if step == 3:
            learned = program.now
        train(program, weights, pages)
    simulator, during = program.simulator(tmp_path), range(learned, program.now)
    ours, best = (run(budget_of(500), during) for run in (simulator.ours, simulator.belady))
    assert best.total_bytes <= ours.total_bytes <= 1.2 * best.total_bytes


def test_a_program_that_changes_its_ways_falls_back(tmp_path):
    def traffic_of_scans(after_training):
        program = Program()
        weights = [program.compute(20) for _ in range(20)]
        for _ in range(3 if after_training else 0):
            train(program, weights, 8)
        start = program.now
        for _ in range(20):
            for weight in weights[:6]:
                program.read(weight)
        during = range(start, program.now)
        return program.simulator(tmp_path).ours(budget_of(200), during).read_bytes // PAGE

    assert traffic_of_scans(after_training=True) <= traffic_of_scans(after_training=False) + 120


def finder_of(allocations):
    finder = PeriodFinder()
    for size, freed_age in allocations:
        finder.freed(freed_age)
        finder.allocated(size)
    return finder


@pytest.mark.parametrize("seed", range(20))
def test_the_period_is_the_step_and_not_its_layer(seed):
    rng = random.Random(seed)

    def stretch(length):
        return [(rng.choice([1, 2, 3]) * MIB, rng.randrange(9)) for _ in range(length)]

    step = stretch(5) + stretch(rng.randrange(3, 30)) * rng.randrange(2, 24) + stretch(20)
    history = stretch(rng.randrange(50)) + 2 * step + step[: rng.randrange(len(step))]
    assert finder_of(history).period(0) == len(step)


def test_skipped_events_keep_time_by_large_blocks_alone():
    def allocations(*sizes):
        return b"".join(Event(Kind.ALLOCATE, SPACE, size).pack() for size in sizes)

    planner = Planner(PAGE)
    planner.skip(allocations(PAGE) + Event(Kind.TICKS, 0, 40).pack() + allocations(PAGE, 4096))
    planner.skip(allocations(PAGE // 8 - 1, PAGE // 8) + Event(Kind.FREE, SPACE, PAGE).pack())
    assert planner._ticks == 42


def test_equal_sizes_do_not_hide_the_period():
    step = [(MIB, age) for age in (0, 0, 1, 0, 2, 5, 0, 1, 1, 7)]
    assert finder_of(3 * step).period(1) == len(step)


def test_noise_has_no_period():
    rng = random.Random(0)
    noise = [(rng.randrange(1 << 30), rng.randrange(1000)) for _ in range(500)]
    assert finder_of(noise).period(0) == 0

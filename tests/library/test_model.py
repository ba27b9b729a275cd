"""The public API against a dictionary of bytes, with streams that finish as late as they can."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ebbtide
from support.library import noise

PAGE = 16 << 10
BUDGET = 12 * PAGE
SIZES = st.sampled_from(
    [1, 64, 1000, PAGE - 64, PAGE, PAGE + 1, 2 * PAGE, 3 * PAGE + 100, 5 * PAGE]
)
STREAMS = st.integers(0, 1)
MOVES = ["offload", "prefetch", "write_back"]
PICKS = st.integers(0, 1000)


class Entry:
    def __init__(self, buffer, contents=None, home=None):
        self.buffer, self.contents, self.home = buffer, contents, home
        self.address = buffer.address
        self.last_use = None  # an event


def with_buffers(method):
    return precondition(lambda self: self.entries)(method)


class Machine(RuleBasedStateMachine):
    device = None

    @initialize(cache=st.sampled_from([0, 4 * PAGE]), unit=st.sampled_from([PAGE, "1M"]))
    def open(self, cache, unit):
        self.device = ebbtide.Device(
            budget=BUDGET, page_size=PAGE, host_cache=cache, growth_unit=unit, _strict=True
        )
        self.streams = [self.device.stream(), self.device.stream()]
        self.entries, self.views, self.downloads, self.gates = [], [], [], []
        self.seeds = itertools.count()
        # Queued work runs only when somebody waits, or a rule says so.
        engine, wait = self.device._engine, self.device._engine.wait

        def wait_and_let_run(point):
            if engine.current_worker() is None:
                self.let_streams_run()
            wait(point)

        engine.wait = wait_and_let_run

    def pick(self, number):
        return self.entries[number % len(self.entries)]

    def fresh(self, size):
        return noise(size, next(self.seeds))

    def settle(self, entry):
        if entry.last_use is not None:
            entry.last_use.synchronize()

    def attempt(self, size, request):
        """Only live views may make a request fail."""
        try:
            return request()
        except ebbtide.OutOfMemory:
            assert sum(view.size + 2 * PAGE for view, _, _ in self.views) + size + 2 * PAGE > BUDGET
            return None

    def queue_copy(self, number, entries, target, source):
        stream, gate = self.streams[number], threading.Event()
        self.gates.append(gate)
        stream.submit(gate.wait)
        for entry in entries:
            if entry.last_use is not None:
                stream.wait(entry.last_use)
        size = sum(entry.buffer.size + PAGE for entry in entries)
        if not self.attempt(size, lambda: stream.copy(target, source) or True):
            return False
        for entry in entries:
            entry.last_use = stream.record()
        return True

    def is_viewed(self, entry):
        return any(owner is entry for _, _, owner in self.views)

    @rule()
    def let_streams_run(self):
        while self.gates:
            self.gates.pop().set()

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=2), on=st.none() | STREAMS, keep=st.booleans())
    def allocate(self, sizes, on, keep):
        options = {"stream": None if on is None else self.streams[on], "persistent": keep}
        if len(sizes) == 1:
            buffers = self.attempt(sizes[0], lambda: [self.device.allocate(sizes[0], **options)])
        else:
            buffers = self.attempt(sum(sizes), lambda: self.device.allocate_group(sizes, **options))
        self.entries += map(Entry, buffers or [])
        for index in range(len(buffers or [])):
            if keep:
                self.write(len(self.entries) - 1 - index)

    @rule(size=SIZES, on=STREAMS, owner=st.none() | STREAMS)
    def follow_a_temporary(self, size, on, owner):
        """The new buffer may well get the block that the queued copy has yet to write."""
        stream = None if owner is None else self.streams[owner]
        if temporary := self.attempt(size, lambda: self.device.allocate(size, stream=stream)):
            self.queue_copy(on, [Entry(temporary)], temporary, self.fresh(size))
            temporary.free()
            if self.attempt(size, lambda: temporary.allocate() or True):
                self.entries.append(Entry(temporary))
                self.write(-1)

    @rule(size=SIZES)
    def adopt(self, size):
        home = self.fresh(size)
        self.entries.append(Entry(self.device.adopt(home), home.copy(), home))

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=3))
    def adopt_a_group(self, sizes):
        homes = [self.fresh(size) for size in sizes]
        for buffer, home in zip(self.device.adopt_group(homes), homes, strict=True):
            self.entries.append(Entry(buffer, home.copy(), home))

    @with_buffers
    @rule(pick=PICKS, on=st.none() | STREAMS)
    def refill(self, pick, on):
        entry = self.pick(pick)
        if entry.home is None or self.is_viewed(entry):
            return
        if moved := entry.buffer.offload(None if on is None else self.streams[on]):
            moved.synchronize()
        assert entry.contents is None or np.array_equal(entry.home, entry.contents)
        entry.home[:] = entry.contents = self.fresh(entry.home.size)

    @with_buffers
    @rule(pick=PICKS)
    def write(self, pick):
        entry = self.pick(pick)
        self.settle(entry)
        if self.is_viewed(entry):
            return
        if (view := self.attempt(entry.buffer.size, entry.buffer.view)) is not None:
            view[:] = entry.contents = self.fresh(view.size)

    @with_buffers
    @rule(pick=PICKS, keep=st.booleans())
    def read(self, pick, keep):
        entry = self.pick(pick)
        self.settle(entry)
        view = self.attempt(entry.buffer.size, lambda: entry.buffer.view(writable=False))
        if view is not None and entry.contents is not None:
            assert np.array_equal(view, entry.contents)
            if keep:
                self.views.append((view, entry.contents, entry))

    @rule()
    def drop_views(self):
        self.views.clear()

    @with_buffers
    @rule(pick=PICKS, on=STREAMS)
    def upload(self, pick, on):
        entry = self.pick(pick)
        contents = self.fresh(entry.buffer.size)
        if not self.is_viewed(entry) and self.queue_copy(
            on, [entry], entry.buffer, contents.copy()
        ):
            entry.contents = contents

    @with_buffers
    @rule(pick=PICKS, on=STREAMS)
    def download(self, pick, on):
        entry = self.pick(pick)
        target = np.empty(entry.buffer.size, np.uint8)
        if entry.contents is not None and self.queue_copy(on, [entry], target, entry.buffer):
            self.downloads.append((entry.last_use, target, entry.contents))

    @with_buffers
    @rule(pick=PICKS, on=STREAMS)
    def duplicate(self, pick, on):
        source, stream = self.pick(pick), self.streams[on]
        size = source.buffer.size
        if buffer := self.attempt(size, lambda: self.device.allocate(size, stream=stream)):
            target = Entry(buffer, source.contents)
            if self.queue_copy(on, [target, source], buffer, source.buffer):
                self.entries.append(target)

    @with_buffers
    @rule(pick=PICKS, call=st.sampled_from(MOVES), on=st.none() | STREAMS)
    def move(self, pick, call, on):
        entry = self.pick(pick)
        if call != "write_back" or not self.is_viewed(entry):
            getattr(entry.buffer, call)(None if on is None else self.streams[on])

    @with_buffers
    @rule(pick=PICKS)
    def clear(self, pick):
        entry = self.pick(pick)
        if not self.is_viewed(entry):
            cleared = self.attempt(PAGE, lambda: entry.buffer.clear() or True)
            entry.contents = np.zeros(entry.buffer.size, np.uint8) if cleared else None

    @with_buffers
    @rule(pick=PICKS)
    def free(self, pick):
        entry = self.entries.pop(pick % len(self.entries))
        entry.buffer.free()
        if entry.home is not None and entry.contents is not None and not self.is_viewed(entry):
            assert np.array_equal(entry.home, entry.contents)

    @with_buffers
    @rule(pick=PICKS, start=PICKS)
    def keep_a_part(self, pick, start):
        entry = self.pick(pick)
        if entry.home is not None or self.is_viewed(entry):
            return
        offset = start * 64 % entry.buffer.size // 64 * 64
        size = (entry.buffer.size - offset + 1) // 2
        (entry.buffer,) = entry.buffer.free_except([(offset, size)])
        entry.address += offset
        if entry.contents is not None:
            entry.contents = entry.contents[offset : offset + size]

    @rule(wipe=st.booleans())
    def tidy(self, wipe):
        if wipe:
            self.attempt(PAGE, self.device.zero_idle)
        self.device.trim()

    @invariant()
    def everything_adds_up(self):
        stats = self.device.stats()
        parts = stats.used_bytes, stats.held_bytes, stats.idle_bytes, stats.released_bytes
        assert stats.total_bytes == sum(parts)
        assert stats.resident_bytes <= stats.peak_resident_bytes <= BUDGET
        assert stats.pinned_bytes <= BUDGET
        assert stats.used_bytes >= sum(entry.buffer.size for entry in self.entries)
        assert self.device._engine.check() is None
        end = 0
        for entry in sorted(self.entries, key=lambda entry: entry.address):
            assert end <= entry.address == entry.buffer.address
            end = entry.address + entry.buffer.size
        for view, contents, _ in self.views:
            assert np.array_equal(view, contents)

    def teardown(self):
        if self.device is None:
            return
        self.let_streams_run()
        with self.device:
            self.views.clear()
            self.device.synchronize()
            assert all(np.array_equal(got, wanted) for _, got, wanted in self.downloads)
            while self.entries:
                self.read(0, keep=False)
                self.free(0)
            stats = self.device.stats()
            assert (stats.used_bytes, stats.held_bytes, stats.pinned_bytes) == (0, 0, 0)
        del self.device._engine.wait


@pytest.mark.parametrize("examples", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_the_library_agrees_with_its_model(examples):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=60,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=chosen)

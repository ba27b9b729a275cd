"""A replay moves about as little as Belady's pager would, however its work is queued."""

import itertools
import random
import time

import numpy as np
import pytest

import ebbtide
from ebbtide import Replay, Schedule, Step
from ebbtide._planning.transfers import Span, TransferPlanner
from support import ROOT, run_stock, wait_until
from support.library import PAGE, filled, holds, noise, opened, stalled

WARM_UP, RUNS = 2, 3


def training(layers=12):
    """Every weight is updated in each run, and each activation waits for the way back."""
    sizes, forward, backward = {("x", 0): 4 * PAGE}, [], []
    for n in range(1, layers + 1):
        x, y, w, m, g = ("x", n - 1), ("x", n), ("w", n), ("m", n), ("g", n)
        sizes |= {y: 4 * PAGE, ("d", n): 4 * PAGE} | dict.fromkeys([w, m, g], 2 * PAGE)
        forward.append(Step(read=[x, w], write=[y]))
        backward[:0] = [
            Step(read=[y, ("d", n + 1), w] if n < layers else [y], write=[("d", n)]),
            Step(read=[x, ("d", n)], write=[g]),
            Step(read=[g, m, w], write=[m, w]),
        ]
    return Schedule(sizes, forward + backward)


def scrambled(seed, unit=PAGE):
    choose = random.Random(seed)
    sizes = {key: choose.randint(1, 4 * PAGE // unit) * unit for key in range(40)}
    steps = [Step(read=choose.sample(range(12), 1), write=[12])]
    for key in range(13, 40):
        read = choose.sample(range(key), 2)
        steps.append(Step(read=read, write=[key, *read[: choose.randint(0, 1)]]))
    return Schedule(sizes, steps)


def belady(schedule, frames):
    """The pages read and written in RUNS runs by evicting the page that is needed last."""
    uses = [
        [(key, n) for key in step.read + step.write for n in range(schedule._sizes[key] // PAGE)]
        for step in schedule.steps
    ]
    resident, dirty, moved = set(), set(), 0
    on_disk = {page for pages in uses for page in pages if page[0] in schedule._long_lived}
    for run, (index, step) in itertools.product(range(WARM_UP + RUNS), enumerate(schedule.steps)):

        def wait(page, index=index):
            return min((use - index) % len(uses) for use in schedule._uses[page[0]]), page

        loaded = (set(uses[index]) - resident) & on_disk
        resident.update(uses[index])
        dirty.update(page for page in uses[index] if page[0] in step.write)
        victims = set(sorted(resident, key=wait)[frames:])
        moved += (len(loaded) + len(victims & dirty)) * (run >= WARM_UP)
        dead = {page for page in uses[index] if schedule._lifetime(page[0]).stop == index + 1}
        resident, dirty = resident - victims - dead, dirty - victims - dead
        on_disk = (on_disk | victims) - dead
    return moved


def add_up(seconds, written, *arrays):
    time.sleep(seconds)
    total = sum(int(each[0]) + int(each[-1]) for each in arrays[written:])
    for each in arrays[:written]:
        each[:] = (total + each.size // PAGE + 1) % 251


def traffic(device, schedule, queueing, seed=0):
    """Returns the pages moved in RUNS runs, whose results must equal those of plain arrays."""
    choose = random.Random(seed).choice
    queues = [device.stream() for _ in range(3 if "three" in queueing else 1)]
    streams = [choose(queues) for _ in schedule.steps]
    arrays = {key: np.ones(size, np.uint8) for key, size in schedule._sizes.items()}

    def execute(index):
        step = schedule.steps[index]
        views = [replay[key].view() for key in step.write]
        views += [replay[key].view(writable=False) for key in step.read]
        if queueing == "direct":
            add_up(0, len(step.write), *views)
        else:  # the caller is far faster than the work
            streams[index].submit(add_up, choose([0, 0.001]), len(step.write), *views)
        add_up(0, len(step.write), *(arrays[key] for key in step.write + step.read))

    with Replay(device, schedule) as replay:
        for buffer in replay.values():
            buffer.view()[:] = 1
        stream = {"one stream": queues[0], "three streams": streams}.get(queueing)
        for run in range(WARM_UP + RUNS):
            if run == WARM_UP:
                device.synchronize()
                before = device.stats()
            replay.run(execute, stream=stream)
        device.synchronize()
        after = device.stats()
        assert all(np.array_equal(replay[key].view(writable=False), arrays[key]) for key in replay)
    moved = [each.spill_read_bytes + each.spill_written_bytes for each in (before, after)]
    return (moved[1] - moved[0]) // PAGE


@pytest.mark.parametrize("queueing", ["direct", "one stream", "three streams", "views alone"])
@pytest.mark.parametrize(
    ("schedule", "frames"),
    [(training(), 14), (training(), 30), (scrambled(1), 16), (scrambled(2), 24)],
)
def test_a_replay_moves_little_more_than_beladys_pager(schedule, frames, queueing):
    with opened(frames) as device:
        assert 0 < traffic(device, schedule, queueing) <= 1.1 * belady(schedule, frames)


@pytest.mark.parametrize("queueing", ["one stream", "three streams"])
def test_queued_work_causes_no_traffic_where_the_peak_fits(queueing):
    with opened(training().peak(PAGE) // PAGE) as device:
        assert traffic(device, training(), queueing) == 0


@pytest.mark.parametrize("seed", range(6))
def test_buffers_of_any_size_run_at_the_least_budget_and_need_no_disk_at_the_peak(seed):
    schedule, queueing = scrambled(seed, unit=1000), ["direct", "three streams"][seed % 2]
    with opened(schedule.least_budget(PAGE) // PAGE) as device:
        assert traffic(device, schedule, queueing) > 0
    for spill_limit in 0, "64M":
        with opened(schedule.peak(PAGE) // PAGE, spill_limit=spill_limit) as device:
            assert traffic(device, schedule, "direct") == 0


def test_a_weight_that_leaves_after_its_next_read_is_saved_right_after_its_update():
    steps = [Step(read=["w"], write=["x"]), Step(read=["x"], write=["wide"]), Step(write=["w"])]
    schedule = Schedule({"w": 2 * PAGE, "x": PAGE, "wide": 3 * PAGE}, steps)
    with opened(4) as device, Replay(device, schedule) as replay:

        def execute(index):
            if index == 2:
                written.append(device.stats().spill_written_bytes)
                replay["w"].view()[:] = noise(2 * PAGE, len(written))

        written = []
        for _ in range(3):
            replay.run(execute)
            wait_until(lambda: device.stats().spill_written_bytes == written[-1] + 2 * PAGE)
        assert np.diff(written).tolist() == [2 * PAGE] * 2
        assert replay["w"].resident_bytes == 2 * PAGE
        replay["w"].offload()
        assert np.array_equal(replay["w"].view(writable=False), noise(2 * PAGE, 3))


def test_the_ends_of_large_buffers_share_pages():
    steps = [Step(write=[key]) for key in range(16)] + [Step(read=[key]) for key in range(16)]
    sizes = dict.fromkeys(range(16), 5 * PAGE // 4) | {"wide": 5 * PAGE}
    schedule = Schedule(sizes, [*steps, Step(write=["wide"])])
    assert schedule.peak(PAGE) == 32 * PAGE
    with opened(20) as device:
        assert traffic(device, schedule, "direct") == 0


@pytest.mark.parametrize("is_pinned", [False, True])
def test_other_buffers_take_only_the_room_that_they_pin(is_pinned):
    with opened(40 if is_pinned else 30) as device:
        other = filled(device, 10 * PAGE)
        with device.pin(read=[other] if is_pinned else []):
            assert traffic(device, training(), "direct") <= 1.1 * belady(training(), 30)
        assert holds(other)


def test_pages_with_a_home_leave_before_those_that_need_the_disk():
    steps = [Step(write=["early"]), *[Step(read=[key]) for key in "abab"], Step(read=["early"])]
    schedule = Schedule(dict.fromkeys(["early", "a", "b"], 4 * PAGE), steps)
    homes = dict.fromkeys("ab", bytes(4 * PAGE))
    with opened(8) as device, Replay(device, schedule, homes=homes) as replay:
        for _ in range(RUNS):
            replay.run(bool)
        assert device.stats().spill_written_bytes == 0


def test_small_buffers_share_pages_and_appear_at_their_first_use():
    steps = [Step(write=[key]) for key in range(64)] + [Step(read=[key]) for key in range(64)]
    schedule = Schedule(dict.fromkeys(range(64), PAGE // 16), steps)
    alive = []
    with opened(4) as device, Replay(device, schedule) as replay:
        replay.run(lambda _: alive.append(len(replay)))
        assert (device.stats().spill_written_bytes, device.stats().blocks) == (0, 0)
    assert alive == [*range(1, 65), *range(64, 0, -1)]


def test_the_caller_does_not_wait_for_a_stream_while_there_is_room():
    seen = []
    with opened(200) as device, device.stream() as stream, Replay(device, training(4)) as replay:
        with stalled(stream):
            replay.run(lambda index: stream.submit(seen.append, index), stream=stream)
            assert seen == []
        stream.synchronize()
    assert seen == list(range(16))


def test_mistakes_in_a_list_of_streams_are_named():
    with opened(16) as device, opened() as other, Replay(device, training(1)) as replay:
        stream = device.stream()
        for streams, kind, words in [
            ([stream], ValueError, "4 steps, but stream lists 1"),
            ([stream, stream, None, stream], TypeError, "step 2"),
            ([other.stream()] * 4, ValueError, "another device"),
            ("four", TypeError, "not str"),
        ]:
            with pytest.raises(kind, match=words):
                replay.run(pytest.fail, stream=streams)


def test_a_failed_task_stops_a_replay_that_waits_for_it():
    with opened(14) as device, Replay(device, training()) as replay:
        streams = [device.stream(), device.stream()] * 24
        with pytest.raises(ebbtide.Error, match="ZeroDivisionError"):
            replay.run(lambda index: streams[index].submit(divmod, 1, index - 5), stream=streams)
        for stream in streams[:2]:
            with pytest.raises(ebbtide.Error):
                stream.synchronize()
        replay.run(bool)


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_fits_its_frames_and_loads_what_it_evicted(seed):
    choose, steps = random.Random(seed), 20
    spans = []
    for _ in range(25):
        uses = sorted(choose.sample(range(steps), choose.randint(1, 4)))
        flags = [choose.random() < chance for chance in (0.5, 0.3, 0.1)]
        spans.append(Span(choose.randint(1, 5), uses, {uses[0]}, *flags))
    least = max(sum(span.pages for span in spans if step in span.uses) for step in range(steps))
    frames = least + choose.randint(0, 20)
    held = [choose.randint(0, span.pages) * span.is_long_lived for span in spans]
    plan = TransferPlanner(spans, steps, frames).plan(list(held))
    loaded = 0
    for step in range(steps):
        for number, kept in plan.leaving.get(step - 1, {}).items():
            assert kept < held[number]
            held[number] = kept
        loads = {load.span: load.kept for load in plan.loads if load.step == step}
        for number, span in enumerate(spans):
            if step in span.uses:
                is_new = not span.is_long_lived and step == span.uses[0]
                assert held[number] == (0 if is_new else loads.get(number, span.pages))
                loaded += 0 if is_new else span.pages - held[number]
                held[number] = span.pages
            elif not span.is_long_lived and step > span.uses[-1]:
                held[number] = 0
        assert sum(held) == plan.occupied[step]
        assert sum(held) + plan.loadable[step] - loaded <= frames


def test_the_benchmark_ends_with_the_same_weights_every_way():
    options = ["--quick", "--iterations=1", "--streams", "0", "3"]
    run_stock(ROOT / "benchmarks/schedule.py", "ragged", *options).succeeded()


def test_small_buffers_share_pages_where_the_tiers_have_no_room_for_a_page_each():
    # Lifetimes of such different lengths are not packed together.
    ends = {0: 300, 1: 70, 2: 20, 3: 8}
    steps = [
        Step(write=[index] if index in ends else [], read=[k for k in ends if ends[k] == index])
        for index in range(301)
    ]
    schedule = Schedule(dict.fromkeys(ends, 100), steps)
    with opened(2, spill_limit=0) as device, Replay(device, schedule) as replay:

        def execute(index):
            for key in steps[index].write:
                replay[key].view()[:] = noise(100, key)
            assert all(holds(replay[key], key) for key in steps[index].read)

        replay.run(execute)


def test_a_replay_waits_for_the_tasks_whose_views_hold_its_room(monkeypatch):
    schedule = Schedule({"x": 2 * PAGE}, [Step(write=["x"])])
    with opened(2, spill_limit=0) as device, Replay(device, schedule) as replay:
        stream, wait, done = device.stream(), device._engine.wait, []
        with stalled(stream) as gate:
            monkeypatch.setattr(device._engine, "wait", lambda point: (gate.set(), wait(point)))
            for _ in range(2):
                replay.run(
                    lambda _: stream.submit(lambda x: done.append(x.size), replay["x"].view()),
                    stream=stream,
                )
        stream.synchronize()
    assert done == [2 * PAGE] * 2


def test_a_replay_gives_up_on_a_stalled_stream_that_it_was_not_given():
    steps = [Step(read=[index], write=["y"]) for index in range(6)]
    schedule = Schedule(dict.fromkeys([*range(6), "y"], PAGE), steps, keep=["y"])
    with opened(4) as device, Replay(device, schedule) as replay:
        other, seen = device.stream(), []

        def execute(index):
            if index in (2, 3):
                other.submit(lambda x: seen.append(x.size), replay[index].view(writable=False))

        with stalled(other):
            replay.run(execute)
            assert seen == []
    assert seen == [PAGE] * 2

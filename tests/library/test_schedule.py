"""Declared schedules, with real data. Names like O10 are those of docs/mindspore.md."""

import numpy as np
import pytest

import ebbtide
from ebbtide import Replay, Schedule, Step
from ebbtide._planning.planner import Planner
from support.library import PAGE, noise, opened

AUTOMATIC = [[0, 1], [1, 2, 3], [3, 4, 5], [5, 6], [4, 6, 7], [3, 7, 8], [2, 8, 9], [1, 9]]
CONTIGUOUS = [[0, 2, 6], [1, 7], [0, 1, 2, 3, 4], [1], [0, 7], [2, 6], [3], [4]]


def scenario(uses, inits, sizes=None, **options):
    """A step writes the keys that are new, and updates the first weight if it uses that."""
    steps, seen = [], set(inits)
    for keys in uses:
        written = [key for key in keys if key not in seen or key == inits[0]]
        steps.append(Step(read=[key for key in keys if key in seen], write=written))
        seen.update(keys)
    return Schedule(sizes or dict.fromkeys(seen, PAGE), steps, **options)


def mix(index, inputs, outputs, log):
    value = sum((np.resize(each, PAGE) for each in inputs), noise(PAGE, index))
    log.append(value.tobytes())
    for number, output in enumerate(outputs):
        output[:] = np.resize(value + number, output.size)


def replay_and_compare(device, schedule, inits, *, stream=None, inspect=None):
    sizes = schedule._sizes
    homes = {key: noise(sizes[key], key) for key in inits}
    arrays = {key: noise(size, key) for key, size in sizes.items()}
    log, expected = [], []

    def execute(index):
        step = schedule.steps[index]
        inputs = [replay[key].view(writable=False) for key in step.read]
        outputs = [replay[key].view() for key in step.write]
        if inspect:
            inspect(index, replay)
        if stream:
            count = len(inputs)
            stream.submit(lambda *all: mix(index, all[:count], all[count:], log), *inputs, *outputs)
        else:
            mix(index, inputs, outputs, log)

    with Replay(device, schedule, homes=homes) as replay:
        for _ in range(3):
            replay.run(execute, stream=stream)
            for index, step in enumerate(schedule.steps):
                mix(
                    index,
                    *([arrays[k] for k in keys] for keys in (step.read, step.write)),
                    expected,
                )
    device.synchronize()
    assert log == expected
    assert all(np.array_equal(home, arrays[key]) for key, home in homes.items())
    assert device.stats().used_bytes == 0


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize("pages", [3, 5, 7])
def test_o10_the_automatic_scenario_runs_at_any_budget_from_its_floor(pages, queued):
    schedule = scenario(AUTOMATIC, [0, 2, 4])
    assert (schedule.least_budget(PAGE), schedule.peak(PAGE)) == (3 * PAGE, 7 * PAGE)
    with opened(pages) as device:
        replay_and_compare(device, schedule, [0, 2, 4], stream=device.stream() if queued else None)
        assert device.stats().peak_resident_bytes <= pages * PAGE
        if not queued and pages != 5:
            assert (device.stats().spill_written_bytes == 0) == (pages == 7)


@pytest.mark.parametrize("pages", [5, 16])
def test_the_manual_scenario_offloads_its_choices_whatever_the_budget(pages):
    schedule = scenario(AUTOMATIC, [0, 2, 4], offload=[1, 2, 3])
    with opened(pages) as device:
        replay_and_compare(device, schedule, [0, 2, 4])
        # Keys 1 and 3 go to disk in each of three runs, and 2 has a home.
        written = device.stats().spill_written_bytes
        assert written == 6 * PAGE if pages == 16 else written >= 6 * PAGE


@pytest.mark.parametrize("queued", [False, True])
def test_the_contiguous_scenario_keeps_its_groups_adjacent(queued):
    schedule = scenario(CONTIGUOUS, [0, 2, 6, 7], groups=[[0, 1, 2], [3, 4]])
    assert schedule.least_budget(PAGE) == 5 * PAGE
    gaps = []

    def inspect(index, replay):
        if index == 2:
            gaps.extend(replay[key + 1].address - replay[key].address for key in (0, 1, 3))

    with opened(5) as device:
        stream = device.stream() if queued else None
        replay_and_compare(device, schedule, [0, 2, 6, 7], stream=stream, inspect=inspect)
    assert gaps == [PAGE] * 9


@pytest.mark.parametrize("seed", range(12))
def test_the_least_budget_is_enough_for_any_sizes(seed):
    random = np.random.default_rng(seed)
    choices = [1, 100, PAGE // 3, PAGE - 1, PAGE, PAGE + 1, 5 * PAGE // 2]
    sizes = {key: int(random.choice(choices)) for key in range(10)}
    order = random.permutation(10).tolist()
    schedule = scenario(AUTOMATIC, [0, 2, 4], sizes, groups=[order[:3], order[3:5]])
    with opened(schedule.least_budget(PAGE) // PAGE) as device:
        stream = device.stream() if seed % 2 else None
        replay_and_compare(device, schedule, [0, 2, 4], stream=stream)


def test_o11_the_floor_counts_a_buffer_once_and_is_checked_at_every_run():
    sizes = {"a": 2 * PAGE, "b": PAGE, "unused": 1 << 40}
    schedule = Schedule(sizes, [Step(write=["b"]), Step(read=["a", "a", "b"], write=["a"])])
    assert schedule.least_budget(PAGE) == 3 * PAGE
    with opened(3) as device, Replay(device, schedule) as replay:
        assert not replay["a"].view().any()
        device.budget = 2 * PAGE
        for attempt in lambda: replay.run(print), lambda: Replay(device, schedule):
            with pytest.raises(ebbtide.OutOfMemory, match=r"192 KiB .* for step 1"):
                attempt()


def test_a_failed_step_leaves_the_replay_usable():
    schedule = scenario(AUTOMATIC, [0, 2, 4], offload=[1])
    with opened(3) as device, Replay(device, schedule) as replay:
        with pytest.raises(ZeroDivisionError):
            replay.run(lambda index: 1 / (index - 3))
        assert (sorted(replay), device.stats().pinned_bytes) == ([0, 2, 4], 0)
        with pytest.raises(ebbtide.Error, match="running already"):
            replay.run(lambda _: replay.run(print))
        seen = []
        replay.run(seen.append)
        assert seen == list(range(8))
    with pytest.raises(ebbtide.Closed):
        replay.run(print)


def test_mistakes_in_a_schedule_are_named():
    sizes, steps = {"a": 1, "b": 1, "c": 1}, [Step(read=["a"], write=["b"])]
    for options, words in [
        ({"keep": ["x"]}, "keep names 'x'"),
        ({"groups": [["a", "b"], ["b"]]}, "two groups"),
        ({"groups": [["a", "c"]]}, "no step uses it"),
    ]:
        with pytest.raises(ValueError, match=words):
            Schedule(sizes, steps, **options)
    with pytest.raises(ValueError, match="step 0 names 'a'"):
        Schedule({}, steps)
    with pytest.raises(TypeError, match="not the one key"):
        Step(read="weights")
    with opened() as device:
        for homes, words in ({"b": b"1"}, "not long-lived"), ({"a": b"12"}, "its home has 2"):
            with pytest.raises(ValueError, match=words):
                Replay(device, Schedule(sizes, steps), homes=homes)
        Replay(device, Schedule({}, [])).run(print)


def blocked_product(tiles):
    positions = [(i, j) for i in range(tiles) for j in range(tiles)]
    sizes = {(matrix, *position): 2 * PAGE for matrix in "abc" for position in positions}
    steps = [
        Step(read=[("a", i, k), ("b", k, j), ("c", i, j)], write=[("c", i, j)])
        for i, j in positions
        for k in range(tiles)
    ]
    return Schedule(sizes, steps)


def bytes_read(schedule, *, planned, pages=64):
    """Returns the bytes that three runs read from disk."""
    with opened(pages) as device, Replay(device, schedule) as replay:
        for buffer in replay.values():
            buffer.view()[:] = 1
        for _ in range(3):
            if planned:
                replay.run(
                    lambda index: [
                        replay[k].view(writable=False) for k in schedule.steps[index].read
                    ]
                )
                continue
            for step in schedule.steps:
                device.pin(read=map(replay.get, step.read), write=map(replay.get, step.write))
        return device.stats().spill_read_bytes


def test_a_schedule_moves_fewer_bytes_than_pins_alone():
    schedule = blocked_product(6)
    assert bytes_read(schedule, planned=True) < 0.9 * bytes_read(schedule, planned=False)


def test_a_device_can_learn_its_period():
    with opened(16) as device:
        engine, planner = device._engine, Planner(PAGE)
        engine.learn()
        weights = [device.allocate(2 * PAGE) for _ in range(12)]
        for _ in range(4):
            for layer, weight in enumerate(weights):
                device.pin(write=[weight, device.allocate(PAGE + 64 * layer)]).release()
            planner.read(engine.drain())
            planner.advise(engine)
        assert (engine.wants_plan, planner._period) == (True, len(weights))

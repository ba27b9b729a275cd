"""New contents reach a buffer: as a replay's inputs, or through its home after offload()."""

import itertools
import random
import time

import numpy as np
import pytest

import ebbtide
from ebbtide import Replay, Schedule, Step
from support.library import PAGE, holds, noise, opened

SIZE = 2 * PAGE + 192
ACTIONS = ["view", "drop", "offload", "evict", *["refill", "write"] * 2]
STEPS = [Step(read=["x"], write=["y"]), Step(write=["filler"])]


def schedule_of(*, grouped):
    sizes = {"x": SIZE, "y": SIZE, "filler": 6 * PAGE}
    return Schedule(sizes, STEPS, keep=["y"], groups=[["y", "x"]] if grouped else [])


@pytest.mark.parametrize("feed", ["inputs", "inputs with a home", "offload and refill"])
@pytest.mark.parametrize("work", ["direct", "queued", "queued unpinned", "viewed in the task"])
@pytest.mark.parametrize("grouped", [False, True])
def test_each_run_computes_on_its_own_batch(feed, work, grouped):
    for keeps_view, writable, pages in itertools.product([False, True], [False, True], [6, 32]):
        if not (keeps_view and pages == 6):
            seen = run_batches(feed, work, grouped, keeps_view, writable, pages)
            assert seen == [[2], [4], [6]], (keeps_view, writable, pages)


def run_batches(feed, work, grouped, keeps_view, writable, pages):
    home, batch, seen, kept = np.zeros(SIZE, np.uint8), np.zeros(SIZE, np.uint8), [], []
    homes = {} if feed == "inputs" else {"x": home}
    with (
        opened(pages) as device,
        device.stream() as stream,
        Replay(device, schedule_of(grouped=grouped), homes=homes) as replay,
    ):

        def views():
            source = replay["x"].view(writable=writable)
            kept[:] = [source] if keeps_view else []
            return source, replay["y"].view()

        def kernel(*arrays):
            time.sleep(0.01)  # so that the next batch comes first, unless it waits
            source, out = arrays or views()
            seen.append(np.unique(np.multiply(source, 2, out=out)).tolist())

        def execute(index):
            if index == 0 and work == "direct":
                kernel()
            elif index == 0:
                stream.submit(kernel, *(() if work == "viewed in the task" else views()))

        for value in 1, 2, 3:
            inputs = {}
            if feed == "offload and refill":
                replay["x"].offload()
                home[:] = value
            else:
                batch[:] = value
                inputs["x"] = batch
            is_pinned = work in ("queued", "viewed in the task")
            replay.run(execute, inputs=inputs, stream=stream if is_pinned else None)
            batch[:] = 99
        stream.synchronize()
    kept.clear()
    assert not homes or (home == 3).all()
    return seen


@pytest.mark.parametrize("grouped", [False, True])
def test_a_refilled_home_replaces_what_steps_wrote(grouped):
    home = np.zeros(SIZE, np.uint8)
    with (
        opened() as device,
        Replay(device, schedule_of(grouped=grouped), homes={"y": home}) as replay,
    ):

        def execute(index):
            if index == 0:
                replay["y"].view()[:] += 1

        for start in 0, 10:
            replay.run(execute)
            replay["y"].offload()
            assert (home == start + 1).all()
            home[:] = start + 10
    assert (home == 20).all()


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("dropped", ["before the change", "after the change", "never"])
def test_a_change_to_an_adopted_array_survives_an_older_view(writable, dropped):
    home = noise(SIZE)
    with opened(6) as device:
        buffer = device.adopt(home)
        views = [buffer.view(writable=writable)]
        buffer.offload()
        if dropped == "before the change":
            views.clear()
        home[:] = noise(SIZE, 1)
        if dropped == "after the change":
            views.clear()
        if not views:
            device.allocate(6 * PAGE).view()[:] = 0  # evicts it
        assert holds(buffer, 1)
        assert all(np.array_equal(view, home) for view in views)
        views.clear()
    assert np.array_equal(home, noise(SIZE, 1))


@pytest.mark.parametrize("end", ["use", "drop", "free", "close"])
def test_a_write_through_an_older_view_survives_offload(end):
    home = noise(SIZE)
    with opened() as device:
        buffer = device.adopt(home)
        view = buffer.view()
        buffer.offload()
        view[:] = noise(SIZE, 1)
        if end == "use":
            assert holds(buffer, 1)
        elif end == "free":
            buffer.free()
        elif end == "close":
            device.close()
        view[0] ^= 1
        del view
    home[0] ^= 1
    assert np.array_equal(home, noise(SIZE, 1))


@pytest.mark.parametrize("grouped", [False, True, "adopted"])
@pytest.mark.parametrize("seed", range(10))
def test_the_array_and_its_views_agree_after_any_mix_of_changes(seed, grouped):
    choose = random.Random(seed).choice
    home, truth, views = noise(SIZE), noise(SIZE), []
    homes = {} if grouped == "adopted" else {"x": home}
    changed = None  # between offload() and the next use: the side that has changed each page
    with (
        opened(12) as device,
        Replay(device, schedule_of(grouped=grouped), homes=homes) as replay,
    ):
        buffer = replay["x"] if homes else device.adopt_group([noise(64), home, noise(64)])[1]
        starts = [0, *range(PAGE - buffer.address % PAGE, SIZE, PAGE), SIZE]
        parts = [slice(*ends) for ends in itertools.pairwise(starts)]
        for value in range(250):
            page, action = choose(range(3)), choose(ACTIONS)
            part = parts[page]
            if action == "view":
                window = {"shape": truth[part].size, "offset": part.start}
                views.append((page, buffer.view(writable=choose([False, True]), **window)))
                changed = None
                assert all(np.array_equal(v, truth[parts[p]]) for p, v in views)
                del views[:-3]
            elif action == "drop":
                del views[: choose([1, 3])]
            elif action == "offload" and not (views and "array" in (changed or {}).values()):
                buffer.offload()
                changed = {}
                assert np.array_equal(home, truth)
            elif action == "evict":
                device.allocate(6 * PAGE).view()[:] = 0
                buffer._offload()
            elif action == "refill" and changed is not None:
                if changed.setdefault(page, "array") == "array":
                    home[part][value % 100] = truth[part][value % 100] = value
            elif action == "write":
                at = [v for p, v in views if p == page and v.flags.writeable]
                if at and (changed is None or changed.setdefault(page, "view") == "view"):
                    at[0][value % 100] = truth[part][value % 100] = value
                at.clear()
        del views[: choose([0, 3])]
    views.clear()
    assert np.array_equal(home, truth)


@pytest.mark.filterwarnings("ignore:since the buffer")
def test_changing_a_page_both_ways_raises():
    home = np.zeros(SIZE, np.uint8)
    with opened() as device:
        buffer = device.adopt(home, name="x")
        view = buffer.view()
        buffer.offload()
        home[0], view[1] = 1, 2
        with pytest.raises(ebbtide.Error, match="both its array and a view"):
            buffer.view()
        assert buffer.view()[:2].tolist() == [1, 0]


def test_a_view_that_missed_a_change_is_reported():
    home = np.zeros(SIZE, np.uint8)
    with opened() as device:
        buffer = device.adopt(home)
        view = buffer.view(writable=False)
        buffer.offload()
        buffer.offload()
        home[:] = 1
        with pytest.raises(ebbtide.Error, match="showing the old bytes"):
            buffer.offload()
        assert view.all()


def test_mistakes_in_inputs_are_named_before_any_is_copied():
    home, good = np.zeros(SIZE, np.uint8), np.ones(SIZE, np.uint8)
    schedule = schedule_of(grouped=True)
    with opened() as device:
        for homes, inputs, words in [
            ({}, {"z": good}, "not in the schedule"),
            ({}, {"filler": good}, "not long-lived"),
            ({}, {"x": good[1:]}, f"{SIZE:,} bytes, but its input has {SIZE - 1:,}"),
            ({"x": home}, {"x": home}, "its own home"),
            ({"x": bytes(SIZE)}, {"x": good}, "read-only home"),
        ]:
            with Replay(device, schedule, homes=homes) as replay:
                with pytest.raises(ValueError, match=words):
                    replay.run(print, inputs={"y": good} | inputs)
                assert not replay["y"].view(writable=False).any()


@pytest.mark.parametrize("grouped", [False, True])
def test_a_read_only_home_cannot_be_written_through_its_buffer(grouped):
    with (
        opened() as device,
        Replay(device, schedule_of(grouped=grouped), homes={"x": bytes(SIZE)}) as replay,
        pytest.raises(ValueError, match="read-only"),
    ):
        replay["x"].view()

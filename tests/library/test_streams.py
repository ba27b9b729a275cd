"""Streams and events on the host. Names like P8 are those of docs/mindspore.md."""

import gc
import threading
import weakref

import numpy as np
import pytest

import ebbtide
from support import wait_until
from support.library import PAGE, filled, holds, noise, opened, stalled


@pytest.fixture
def device():
    with opened() as device:
        yield device


def open_later(gate):
    """Whether or not the caller has begun to wait by then, the outcome must be the same."""
    threading.Timer(0.05, gate.set).start()


def test_work_runs_in_order_and_beside_the_caller(device):
    stream, seen = device.stream(), []
    with stalled(stream):
        for number in range(100):
            stream.submit(seen.append, number)
        event = stream.record()
        assert (seen, event.done(), stream.done()) == ([], False, False)
    event.synchronize()
    assert (seen, event.done(), stream.done()) == (list(range(100)), True, True)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_missing_wait_shows_as_stale_bytes(device, ordered):
    producer, consumer = device.stream(), device.stream()
    buffer, result = filled(device, PAGE, 1), np.empty(PAGE, np.uint8)
    with stalled(producer):
        producer.copy(buffer, noise(PAGE, 2))
        if ordered:
            consumer.wait(producer.record())
        consumer.copy(result, buffer)
        if not ordered:
            consumer.synchronize()
    consumer.synchronize()
    assert np.array_equal(result, noise(PAGE, 2 if ordered else 1))


def test_copies_take_ranges_and_refuse_what_does_not_fit(device):
    stream, a, b = device.stream(), filled(device, 1000), device.allocate(100)
    staging = device.allocate_host(10)
    stream.copy(b, a, source_offset=900)
    stream.copy(staging, b, size=10, source_offset=5)
    stream.synchronize()
    assert np.array_equal(staging, noise(1000)[905:915])
    for arguments in {}, {"size": 101}, {"size": 1, "target_offset": 101}, {"source_offset": 901}:
        with pytest.raises(ValueError, match="bytes"):
            stream.copy(b, a, **arguments)
    with pytest.raises(ValueError, match="overlap"):
        stream.copy(a, a, size=10, target_offset=9)
    with pytest.raises(ValueError, match="read-only"):
        stream.copy(bytes(100), b)
    with pytest.raises(TypeError, match="must be a Buffer"):
        stream.copy(bytearray(1), b"x")


def test_o7_a_queued_copy_keeps_both_ends_whatever_is_freed(device):
    stream, result = device.stream(), np.empty(2 * PAGE, np.uint8)
    with stalled(stream):
        source, middle = noise(2 * PAGE), device.allocate(2 * PAGE)
        alive = weakref.ref(source)
        stream.copy(middle, source)
        stream.copy(result, middle)
        middle.offload()
        middle.free()
        del source
        assert device.stats().held_bytes == 2 * PAGE
        others = [filled(device, 2 * PAGE, seed) for seed in range(1, 9)]
    stream.synchronize()
    assert np.array_equal(result, noise(2 * PAGE))
    assert all(holds(other, seed) for seed, other in enumerate(others, 1))
    assert (alive(), device.stats().held_bytes) == (None, 0)


def test_a_stream_reuses_its_own_blocks_at_once_and_no_other_does(device):
    stream, other = device.stream(), device.stream()
    with stalled(stream) as gate:
        first = device.allocate(PAGE, stream=stream)
        address = first.address
        stream.copy(first, noise(PAGE, 1))
        first.free()
        assert device.allocate(PAGE, stream=other).address != address
        second = device.allocate(PAGE, stream=stream)
        assert second.address == address
        open_later(gate)
        second.view()[:] = noise(PAGE, 2)  # waits for the copy into the block's earlier owner
    stream.synchronize()
    assert holds(second, 2)


def test_another_stream_waits_for_a_reused_block(device):
    stream, other = device.stream(), device.stream()
    with stalled(stream):
        stream.copy(device.allocate(PAGE, stream=stream), noise(PAGE, 1))
        second = device.allocate(PAGE, stream=stream)
        other.copy(second, noise(PAGE, 2))
        assert not other.done()
    device.synchronize()
    assert holds(second, 2)


def test_p8_finished_work_is_noticed_before_the_pool_grows():
    with opened(growth_unit=PAGE) as device:
        stream, finished = device.stream(), threading.Event()
        buffer = device.allocate(PAGE)
        address = buffer.address
        with stalled(stream):
            buffer.free(stream=stream)
            assert device.stats().held_bytes == PAGE
            stream.submit(finished.set)
        finished.wait()
        buffer.allocate()
        assert (buffer.address, device.stats().slabs) == (address, 1)


def test_waiting_for_an_event_frees_what_it_held_for_that_stream(device):
    owner, user = device.stream(), device.stream()
    buffer = device.allocate(PAGE, stream=owner)
    address = buffer.address
    with stalled(user) as gate:
        user.copy(buffer, noise(PAGE, 1))
        buffer.free()
        assert device.stats().held_bytes == PAGE
        owner.wait(user.record())
        buffer.allocate()
        assert (buffer.address, device.stats().held_bytes) == (address, 0)
        open_later(gate)
        buffer.view()[:] = noise(PAGE, 2)
    device.synchronize()
    assert holds(buffer, 2)


def test_a_pin_waits_for_streams_that_fill_the_budget(device):
    stream, first = device.stream(), device.allocate(8 * PAGE)
    with stalled(stream) as gate:
        stream.copy(first, noise(8 * PAGE, 1))
        with pytest.raises(ebbtide.OutOfMemory):
            device.allocate(9 * PAGE)
        second = device.allocate(8 * PAGE)
        open_later(gate)
        second.view()[:] = 0
    assert holds(first, 1)
    assert device.stats().peak_resident_bytes == 8 * PAGE


def test_the_caller_can_run_ahead_with_views_as_arguments(device):
    stream, buffers = device.stream(), []
    with stalled(stream) as gate:
        open_later(gate)
        for seed in range(6):
            buffers.append(device.allocate(4 * PAGE))
            stream.submit(np.copyto, buffers[-1].view()[:], src=noise(4 * PAGE, seed))
    stream.synchronize()
    assert all(holds(buffer, seed) for seed, buffer in enumerate(buffers))


@pytest.mark.parametrize("how", ["free", "drop", "close"])
def test_an_adopted_buffer_is_written_back_after_its_queued_work(device, how):
    stream, home = device.stream(), np.zeros(2 * PAGE, np.uint8)
    buffer = device.adopt(home)
    with stalled(stream) as gate:
        stream.copy(buffer, noise(home.size))
        open_later(gate)
        if how == "drop":
            del buffer
            stream.synchronize()
        else:
            getattr(device if how == "close" else buffer, how)()
        assert np.array_equal(home, noise(home.size))


def test_p10_zeroing_idle_memory_waits_for_the_streams(device):
    stream, result = device.stream(), np.empty(PAGE, np.uint8)
    buffer = filled(device, PAGE, stream=stream)
    with stalled(stream) as gate:
        stream.copy(result, buffer)
        buffer.free()
        open_later(gate)
        device.zero_idle()
    assert np.array_equal(result, noise(PAGE))
    buffer.allocate()
    assert not buffer.view().any()


def test_a_failed_task_stops_its_stream_and_those_that_wait_for_it(device):
    stream, waiter, seen = device.stream(), device.stream(), []

    def fail(view):
        raise KeyError("lost")

    with stalled(stream):
        before = stream.record()
        stream.submit(fail, device.allocate(PAGE).view())
        stream.submit(seen.append, "same stream")
        waiter.wait(stream.record())
        waiter.submit(seen.append, "waiter")
    for report in waiter.synchronize, stream.synchronize, lambda: stream.submit(print):
        with pytest.raises(ebbtide.Error, match="lost") as caught:
            report()
    assert isinstance(caught.value.__cause__, KeyError)
    assert (seen, before.done(), device.stats().pinned_bytes) == ([], True, 0)


def test_a_failure_that_nobody_has_seen_is_raised_by_close(device):
    device.stream().submit(int, "x")
    gc.collect()
    wait_until(lambda: not device._engine.workers)
    with pytest.raises(ebbtide.Error, match="invalid literal"):
        device.close()
    assert device.closed


@pytest.mark.parametrize("call", ["synchronize", "close"])
@pytest.mark.parametrize("on_device", [True, False])
def test_a_task_that_would_wait_for_itself_fails_instead(device, call, on_device):
    stream = device.stream()
    stream.submit(getattr(device if on_device else stream, call))
    with pytest.raises(ebbtide.Error, match="waiting for the task"):
        stream.synchronize()


def test_a_task_does_not_wait_for_room(device):
    stream, large, small = device.stream(), device.allocate(8 * PAGE), device.allocate(PAGE)
    with stalled(stream), device.pin(write=[large], stream=stream):
        stream.submit(small.view)
    with pytest.raises(ebbtide.Error, match="no room"):
        stream.synchronize()


def test_r2_events_and_buffers_outlive_their_stream(device):
    with device.stream() as stream:
        buffer = device.allocate(PAGE, stream=stream)
        stream.copy(buffer, noise(PAGE))
        event = stream.record()
    stream.close()
    with pytest.raises(ebbtide.Closed):
        stream.submit(print)
    with stalled(device.stream()):  # which takes the closed one's number
        assert event.done()
        assert holds(buffer)
    device.close()
    assert event.done()


def test_a_dropped_stream_finishes_its_work_and_ends(device):
    seen = []
    device.stream().submit(seen.append, 1)
    wait_until(lambda: not device._engine.workers)
    assert seen == [1]


def test_a_stream_waits_for_another_devices_event(device):
    seen = []
    with opened() as other:
        first, second = other.stream(), device.stream()
        with stalled(first):
            first.submit(seen.append, 1)
            second.wait(first.record())
            second.submit(seen.append, 2)
        second.synchronize()
    assert seen == [1, 2]


def test_a_task_is_refused_a_block_that_work_queued_behind_it_still_uses(device):
    stream = device.stream()
    earlier = device.allocate(PAGE, stream=stream)
    with stalled(stream):
        stream.submit(lambda: device.allocate(PAGE, stream=stream).view().fill(7))
        stream.copy(earlier, noise(PAGE))
        earlier.free()
    with pytest.raises(ebbtide.Error, match="its own stream"):
        stream.synchronize()


def test_two_streams_that_would_wait_for_each_other_stop_with_an_error(device):
    compute, transfers = device.stream(), device.stream()
    buffer = filled(device, PAGE)
    with stalled(compute):
        compute.submit(buffer.clear)
        transfers.wait(compute.record())
        transfers.copy(np.empty(PAGE, np.uint8), buffer)
        ends = compute.record(), transfers.record()
    failures = []
    for end in ends:
        try:
            end.synchronize()
        except ebbtide.Error as error:
            failures.append(str(error))
    assert any("waiting for the task" in failure for failure in failures)


def test_a_failed_stream_still_waits_for_the_events_that_it_was_given(device):
    failing, slow = device.stream(), device.stream()
    with stalled(slow):
        with stalled(failing):
            failing.submit(int, "not a number")
            failing.wait(slow.record())
            end = failing.record()
        wait_until(lambda: failing._worker.awaited is not None)
        assert not device._engine.reached(*end._point, False)
    with pytest.raises(ebbtide.Error, match="not a number"):
        end.synchronize()

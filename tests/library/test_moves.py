"""Offloading, loading and saving in a stream's order. test_on_fakes.py has the accelerators."""

import numpy as np
import pytest

import ebbtide
from support.library import PAGE, filled, holds, noise, opened, stalled


@pytest.fixture
def device():
    with opened() as device:
        yield device


def traffic(device):
    stats = device.stats()
    return stats.spill_written_bytes // PAGE, stats.spill_read_bytes // PAGE


@pytest.mark.parametrize("same_stream", [False, True])
def test_moves_return_at_once_and_come_after_queued_work(device, same_stream):
    compute, buffer = device.stream(), device.allocate(4 * PAGE)
    transfers = compute if same_stream else device.stream()
    with stalled(compute):
        compute.copy(buffer, noise(buffer.size))
        offloaded = buffer.offload(transfers)
        assert (offloaded.done(), traffic(device)) == (False, (0, 0))
    offloaded.synchronize()
    assert (buffer.resident_bytes, traffic(device)) == (0, (4, 0))
    with stalled(transfers):
        loaded = buffer.prefetch(stream=transfers)
        assert (loaded.done(), buffer.resident_bytes) == (False, 0)
    loaded.synchronize()
    assert (buffer.resident_bytes, traffic(device)) == (buffer.size, (4, 4))
    assert holds(buffer)


def test_one_buffers_moves_keep_their_order_across_streams(device):
    first, second, buffer = device.stream(), device.stream(), filled(device, 2 * PAGE)
    with stalled(first):
        buffer.offload(first)
        loaded = buffer.prefetch(second)
        assert not loaded.done()
    loaded.synchronize()
    assert (buffer.resident_bytes, traffic(device)) == (buffer.size, (2, 2))


def test_a_load_pushes_other_buffers_out_and_not_its_own_pages(device):
    stream, buffer = device.stream(), filled(device, 7 * PAGE, 1)
    other = filled(device, 5 * PAGE, 2)
    for each in buffer, other, buffer:
        each.prefetch(stream).synchronize()
        assert each.resident_bytes == each.size
    assert (holds(buffer, 1), holds(other, 2)) == (True, True)


@pytest.mark.parametrize("pinned", [6, 8])
def test_a_load_that_does_not_fit_keeps_the_budget_and_does_not_fail(device, pinned):
    stream, buffer = device.stream(), device.adopt(noise(20 * PAGE))
    with device.pin(write=[device.allocate(pinned * PAGE)]):
        buffer.prefetch(stream).synchronize()
        assert buffer.resident_bytes == (8 - pinned) * PAGE
    assert device.stats().peak_resident_bytes == 8 * PAGE


@pytest.mark.parametrize("queued", [False, True])
def test_a_save_keeps_the_buffer_and_makes_its_offload_free(device, queued):
    stream, buffer = device.stream(), device.allocate(3 * PAGE)
    for seed in 1, 2:
        stream.copy(buffer, noise(buffer.size, seed))
        buffer.write_back(stream).synchronize() if queued else buffer.write_back()
        assert (buffer.resident_bytes, holds(buffer, seed)) == (buffer.size, True)
        assert traffic(device) == (3 * seed, 3 * seed - 3)
        buffer.offload()
        assert holds(buffer, seed)
        assert traffic(device) == (3 * seed, 3 * seed)


def test_a_saved_copy_does_not_outlive_its_buffer_or_a_write(device):
    buffer = filled(device, 2 * PAGE, 1)
    buffer.write_back()
    buffer.view()[:] = noise(buffer.size, 2)
    buffer.offload()
    assert holds(buffer, 2)
    buffer.write_back()
    buffer.free()
    assert device.stats().spilled_bytes == 0


def test_a_save_is_refused_for_the_buffers_own_pins_alone(device):
    buffer, neighbour = device.allocate_group([PAGE + 64, 64])
    view = buffer.view()
    with pytest.raises(ebbtide.Error, match="is pinned"):
        buffer.write_back()
    view = neighbour.view()
    buffer.write_back()
    assert traffic(device) == (1, 0)
    with pytest.raises(ebbtide.Error, match="is borrowed"):
        device.borrow(view).write_back()


@pytest.mark.parametrize("size", [100, 2 * PAGE + 100])
@pytest.mark.parametrize("move", ["offload", "write_back"])
def test_an_array_gets_the_writes_before_its_save_and_none_after(device, size, move):
    stream, home, seen = device.stream(), np.zeros(size, np.uint8), []
    buffer = device.adopt(home)
    with stalled(stream):
        stream.copy(buffer, noise(size, 1))
        saved = getattr(buffer, move)(stream)
        stream.submit(lambda: seen.append(home.copy()))
        assert not home.any()
    stream.copy(buffer, noise(size, 2))
    stream.synchronize()
    assert (saved.done(), np.array_equal(seen[0], noise(size, 1))) == (True, True)
    buffer.offload(stream).synchronize()
    assert np.array_equal(home, noise(size, 2))
    home[:] = noise(size, 3)
    buffer.prefetch(stream).synchronize()
    assert (buffer.resident_bytes, holds(buffer, 3)) == (size, True)


def test_a_buffer_can_be_freed_or_its_device_closed_before_its_move():
    home = np.zeros(PAGE, np.uint8)
    with opened() as device:
        stream, buffer, adopted = device.stream(), filled(device, 2 * PAGE), device.adopt(home)
        adopted.view()[:] = 1
        with stalled(stream):
            moved = buffer.offload(stream)
            buffer.free()
            adopted.offload(stream)
        moved.synchronize()
        assert traffic(device) == (0, 0)
        with pytest.raises(ebbtide.NotAllocated):
            buffer.prefetch(stream)
    assert home.all()


def test_a_move_that_fails_stops_its_stream_and_loses_nothing():
    with opened(spill_limit=0) as device:
        buffer = filled(device, PAGE)
        with pytest.raises(ebbtide.Error, match="raise spill_limit") as caught:
            buffer.offload(device.stream()).synchronize()
        assert isinstance(caught.value.__cause__, ebbtide.OutOfMemory)
        assert holds(buffer)


def test_a_move_needs_an_open_stream_of_the_same_device(device):
    buffer, closed = filled(device, 100), device.stream()
    closed.close()
    with opened() as other:
        for stream, error in (1, TypeError), (other.stream(), ValueError), (closed, ebbtide.Closed):
            for move in buffer.offload, buffer.prefetch, buffer.write_back:
                with pytest.raises(error):
                    move(stream)

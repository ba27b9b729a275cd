"""The three tiers, and adopted memory. Names like O1 are those of docs/mindspore.md."""

import os
import pickle

import numpy as np
import pytest

import ebbtide
from support import wait_until
from support.library import PAGE, filled, holds, noise, opened


@pytest.fixture
def device():
    with opened() as device:
        yield device


@pytest.mark.parametrize("page", [os.sysconf("SC_PAGE_SIZE"), 2 << 20])
def test_o1_o8_buffers_fill_the_bounded_cache_and_then_the_disk(page):
    with opened(4, page_size=page, host_cache=3 * page) as device:
        buffers = [filled(device, 2 * page, seed) for seed in range(3)]
        assert (device.stats().cached_bytes, device.stats().spilled_bytes) == (2 * page, 0)
        buffers += [filled(device, 2 * page, seed) for seed in range(3, 6)]
        assert (device.stats().cached_bytes, device.stats().spilled_bytes) == (3 * page, 5 * page)
        for _ in range(2):
            assert all(holds(buffer, seed) for seed, buffer in enumerate(buffers))
        assert device.stats().peak_resident_bytes == 4 * page


def test_o6_an_impossible_request_evicts_nothing_and_names_the_holders(device):
    weights, other = filled(device, 5 * PAGE, name="weights\x1b"), filled(device, 3 * PAGE)
    large = device.adopt(noise(4 * PAGE))
    with device.pin(read=[weights]):
        for request in lambda: device.allocate(4 * PAGE), large.view:
            with pytest.raises(ebbtide.OutOfMemory) as caught:
                request()
            error = pickle.loads(pickle.dumps(caught.value))
            assert isinstance(error, MemoryError)
            assert isinstance(error, ebbtide.Error)
            numbers = error.requested_bytes, error.budget_bytes, error.pinned_bytes
            assert numbers == (4 * PAGE, 8 * PAGE, 5 * PAGE)
            assert error.holders[0].name == "weights\x1b"
            for words in "256 KiB", "is 512 KiB", "320 KiB pinned", r"'weights\x1b'":
                assert words in str(error)
    assert other.resident_bytes == other.size
    assert (device.stats().spill_written_bytes, device.stats().pinned_bytes) == (0, 0)


def test_o11_a_pin_is_all_or_nothing_and_counts_a_buffer_once(device):
    a, b = filled(device, 5 * PAGE, 1), filled(device, 5 * PAGE, 2)
    with pytest.raises(ebbtide.OutOfMemory) as caught:
        device.pin(read=[a, a], write=[b])
    assert (caught.value.requested_bytes, device.stats().pinned_bytes) == (10 * PAGE, 0)
    with device.pin(read=[a, a], write=[a]) as pin:
        assert device.stats().pinned_bytes == 5 * PAGE
        pin.release()
    assert device.stats().pinned_bytes == 0
    with pytest.raises(ebbtide.Error, match="has been released"), pin:
        pass


@pytest.mark.parametrize("budget", ["4M", "100M", 1 << 20, 3_000_000])
def test_a_buffer_can_fill_the_whole_budget(budget):
    with ebbtide.Device(budget=budget) as device:
        small = filled(device, 100)
        for size in device.budget, device.budget - 64:
            device.pin(write=[device.allocate(size)]).release()
        assert holds(small)


@pytest.mark.parametrize(
    ("tiers", "room"),
    [
        ({"spill_limit": 0}, 8),
        ({"spill_limit": 0, "host_cache": 3 * PAGE}, 10),
        ({"spill_limit": 5 * PAGE}, 12),
        ({"spill_limit": 2 * PAGE, "host_cache": 3 * PAGE}, 12),
    ],
)
def test_full_tiers_refuse_more_and_still_swap(tiers, room):
    with opened(**tiers) as device:
        buffers = [filled(device, PAGE, seed) for seed in range(room)]
        with pytest.raises(ebbtide.OutOfMemory, match="raise spill_limit"):
            device.allocate(PAGE)
        for _ in range(3):
            assert all(holds(buffer, seed) for seed, buffer in enumerate(buffers))
        buffers.pop().free()
        assert holds(filled(device, PAGE))


def test_offloading_with_no_lower_tier_loses_nothing():
    with opened(spill_limit=0) as device:
        buffer = filled(device, 4 * PAGE)
        with pytest.raises(ebbtide.OutOfMemory):
            buffer.offload()
        assert holds(buffer)


def test_offload_and_prefetch_move_a_buffer_and_clean_pages_are_written_once(device):
    buffer = filled(device, 4 * PAGE)
    for _ in range(2):
        buffer.offload()
        assert buffer.resident_bytes == 0
        buffer.prefetch()
        wait_until(lambda: buffer.resident_bytes == buffer.size)
        assert holds(buffer)
    stats = device.stats()
    assert (stats.spill_written_bytes, stats.spill_read_bytes) == (4 * PAGE, 8 * PAGE)


def test_prefetch_makes_room_within_the_budget(device):
    buffers = [filled(device, 4 * PAGE, seed) for seed in range(3)]
    buffers[0].offload()
    filled(device, 4 * PAGE).free()
    assert holds(buffers[1], 1)
    assert holds(buffers[2], 2)
    buffers[0].prefetch()
    wait_until(lambda: buffers[0].resident_bytes == 4 * PAGE)
    assert device.stats().peak_resident_bytes == 8 * PAGE


def test_freed_buffers_are_never_written(device):
    for seed in range(5):
        filled(device, 8 * PAGE, seed, persistent=seed % 2 == 0).free()
    assert device.stats().spill_written_bytes == 0


def test_clearing_needs_no_transfer_for_whole_pages(device):
    before, buffer, after = device.allocate_group([64, 4 * PAGE, 64])
    for seed, each in enumerate([before, buffer, after]):
        each.view()[:] = noise(each.size, seed)
    buffer.offload()
    buffer.clear()
    assert not buffer.view(writable=False).any()
    assert device.stats().spill_read_bytes == 2 * PAGE
    assert holds(before, 0)
    assert holds(after, 2)


def test_a_lower_budget_takes_effect_at_once(device):
    buffers = [filled(device, 2 * PAGE, seed) for seed in range(4)]
    with device.pin(read=buffers[:2]), pytest.raises(ebbtide.OutOfMemory):
        device.budget = 2 * PAGE
    device.budget = 2 * PAGE
    device.reset_peaks()
    assert all(holds(buffer, seed) for seed, buffer in enumerate(buffers))
    assert device.stats().peak_resident_bytes == 2 * PAGE
    device.budget = "100%"
    device.pin(read=buffers).release()
    with pytest.raises(ValueError, match="opened with"):
        device.budget = 9 * PAGE


def test_a_budget_that_cannot_be_reached_is_not_set():
    with opened(spill_limit=0) as device:
        small, large = filled(device, 64, persistent=True), filled(device, 64, 1)
        with pytest.raises(ebbtide.OutOfMemory):
            device.budget = PAGE
        assert (device.budget, holds(small), holds(large, 1)) == (8 * PAGE, True, True)


def test_adopted_memory_is_loaded_on_use_and_dropped_for_free(device):
    home = noise(3 * PAGE + 5)
    buffer = device.adopt(home)
    assert (buffer.resident_bytes, device.stats().resident_bytes) == (0, 0)
    assert holds(buffer)
    home[:] = noise(home.size, 1)
    buffer.offload()  # clean, so the caller's change is not overwritten
    assert holds(buffer, 1)
    assert device.stats().spill_written_bytes == 0


@pytest.mark.parametrize("how", ["offload", "write_back", "free", "close", "drop", "evict"])
def test_o4_dirty_adopted_memory_is_always_written_back(device, how):
    whole = np.zeros(3 * PAGE, np.uint8)
    home = whole[1:-7]
    buffer = device.adopt(home)
    buffer.view()[:] = noise(home.size)
    assert not whole.any()
    if how == "drop":
        del buffer
    elif how == "evict":
        filled(device, 8 * PAGE)
    else:
        getattr(device if how == "close" else buffer, how)()
    assert whole.tolist() == [0, *noise(home.size), *[0] * 7]


@pytest.mark.parametrize("how", ["free", "close"])
def test_the_last_view_of_an_adopted_buffer_writes_it_back(device, how):
    home = bytearray(100)
    buffer = device.adopt(home)
    view = buffer.view()
    with pytest.raises(ebbtide.Error, match="is pinned"):
        buffer.write_back()
    getattr(device if how == "close" else buffer, how)()
    with pytest.raises(BufferError):
        home.clear()
    view[:] = 5
    del view
    assert home == bytes([5] * 100)


def test_mark_dirty_turns_a_read_into_a_write(device):
    home = np.zeros(100, np.uint8)
    buffer = device.adopt(home)
    with device.pin(read=[buffer]):
        buffer.mark_dirty()
        device.borrow(buffer.address, buffer.size).view()[:] = 3
    buffer.offload()
    assert set(home) == {3}


def test_adopted_memory_may_exceed_the_budget_and_be_used_by_windows(device):
    home = noise(40 * PAGE)
    buffer = device.adopt(home)
    for offset in range(0, home.size, 4 * PAGE):
        buffer.view(shape=4 * PAGE, offset=offset)[:] += 1
    buffer.write_back()
    assert np.array_equal(home, noise(home.size) + 1)
    buffer.clear()
    buffer.free()
    assert not home.any()


def test_read_only_memory_is_never_written(device):
    buffer = device.adopt(b"abc")
    for write in buffer.view, buffer.mark_dirty, buffer.clear, lambda: device.pin(write=[buffer]):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(BufferError):
        np.from_dlpack(buffer)
    assert buffer.view(writable=False).tobytes() == b"abc"


def test_what_can_be_adopted(device):
    dates = np.arange(6).astype("datetime64[s]").reshape(2, 3)
    assert np.array_equal(device.adopt(dates).view(dates.dtype, dates.shape), dates)
    assert [device.adopt(each).size for each in (np.array(1.5), np.zeros((0, 3)), b"")] == [8, 0, 0]
    with pytest.raises(ValueError, match="not C-contiguous"):
        device.adopt(np.zeros((4, 4)).T)
    for memory in [1, 2], "text", np.array([None]), device.allocate(1):
        with pytest.raises(TypeError):
            device.adopt(memory)


def test_a_damaged_spill_file_is_an_error_and_never_wrong_bytes():
    before = set(os.listdir("/proc/self/fd"))
    with opened() as device:
        buffer = filled(device, PAGE)
        buffer.offload()
        (spill,) = (
            path
            for path in (f"/proc/self/fd/{n}" for n in set(os.listdir("/proc/self/fd")) - before)
            if os.path.exists(path) and os.readlink(path).startswith(str(device._engine.spill_dir))
        )
        with open(spill, "r+b") as file:
            file.write(b"damage")
        with pytest.raises(ebbtide.Error, match="other bytes than it was given"):
            buffer.view()
        assert device.stats().pinned_bytes == 0

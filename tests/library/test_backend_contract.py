"""What every backend must do: the host, the others on fake drivers, and on hardware if any."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbtide
from support import MIB
from support.accelerators import in_process, require_hardware, with_fake

PAGE = 2 * MIB
BUDGET = 8 * PAGE
NAMES = ["cuda:0", "ascend:0", "gmem"]
CONTRACT = []


def clause(**options):
    """Registers `function(device)`, for a device opened with these options."""

    def register(function):
        CONTRACT.append(pytest.param(function, options, id=function.__name__))
        return function

    return register


def noise(seed, size):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def filled(device, stream, seed, size):
    buffer = device.allocate(size)
    stream.copy(buffer, noise(seed, size))
    return buffer


def read(stream, buffer):
    contents = np.empty(buffer.size, np.uint8)
    stream.copy(contents, buffer)
    stream.synchronize()
    return contents


def holds(stream, buffer, seed):
    return np.array_equal(read(stream, buffer), noise(seed, buffer.size))


def overfill(device, stream):
    """Checks twice the budget in awkward sizes, and returns the stats."""
    sizes = [1, 513, PAGE - 1, PAGE, PAGE + 1, 3 * PAGE + 77] * 3
    buffers = [filled(device, stream, seed, size) for seed, size in enumerate(sizes)]
    addresses = [buffer.address for buffer in buffers]
    assert all(holds(stream, buffer, seed) for seed, buffer in enumerate(buffers))
    assert addresses == [buffer.address for buffer in buffers]
    return device.stats()


@clause(host_cache=0)
def contents_survive_the_disk(device):
    assert overfill(device, device.stream()).spill_read_bytes > 0


@clause(host_cache=32 * PAGE)
def contents_survive_the_host_cache(device):
    stats = overfill(device, device.stream())
    assert stats.cached_bytes > 0
    assert stats.spill_written_bytes == 0


@clause(host_cache=3 * PAGE)
def a_full_host_cache_overflows_to_the_disk(device):
    stats = overfill(device, device.stream())
    assert 0 < stats.cached_bytes <= 3 * PAGE
    assert stats.spill_read_bytes > 0


@clause(page_size=4 * PAGE)
def a_page_may_be_several_granules(device):
    stream = device.stream()
    buffers = [filled(device, stream, seed, 3 * PAGE) for seed in range(5)]
    assert buffers[0].address % (4 * PAGE) == 0
    assert all(holds(stream, buffer, seed) for seed, buffer in enumerate(buffers))


@clause()
def offload_and_prefetch_keep_the_contents(device):
    stream = device.stream()
    buffer = filled(device, stream, 1, 3 * PAGE)
    stream.synchronize()
    buffer.offload()
    assert buffer.resident_bytes == 0
    buffer.prefetch()
    assert holds(stream, buffer, 1)


@clause()
def clean_and_dead_pages_are_not_written(device):
    stream = device.stream()
    kept = filled(device, stream, 1, 2 * PAGE)
    stream.synchronize()
    kept.offload()
    written = device.stats().spill_written_bytes
    for seed in range(6):
        assert holds(stream, kept, 1)
        kept.offload()
        filled(device, stream, seed, 3 * PAGE).free()
        stream.synchronize()
    assert device.stats().spill_written_bytes == written


@clause()
def clearing_gives_zeros_and_spares_the_neighbours(device):
    stream = device.stream()
    before, middle, after = (
        filled(device, stream, seed, size) for seed, size in enumerate([999, 2 * PAGE + 999, 999])
    )
    middle.clear()
    assert not read(stream, middle).any()
    assert holds(stream, before, 0)
    assert holds(stream, after, 2)


@clause()
def adopted_memory_is_loaded_and_written_back(device):
    stream, home = device.stream(), noise(1, PAGE + 100)
    buffer = device.adopt(home)
    assert holds(stream, buffer, 1)
    stream.copy(buffer, noise(2, home.size))
    buffer.write_back()
    assert np.array_equal(home, noise(2, home.size))


@clause()
def adopted_buffers_share_pages(device):
    stream, sizes = device.stream(), [100, 3000, 100, PAGE + 100, 600]
    homes = [noise(seed, size) for seed, size in enumerate(sizes)]
    buffers = [*map(device.adopt, homes[:2]), *device.adopt_group(homes[2:])]
    with device.pin(read=buffers[::2]):
        assert all(holds(stream, buffer, seed) for seed, buffer in enumerate(buffers))
        assert device.stats().resident_bytes == 3 * PAGE
        for seed in 1, 3:
            stream.copy(buffers[seed], noise(10 + seed, sizes[seed]))
            buffers[seed].write_back()
            assert np.array_equal(homes[seed], noise(10 + seed, sizes[seed]))
    stream.copy(buffers[4], noise(14, sizes[4]))
    overfill(device, stream)
    for buffer, home, seed in zip(buffers, homes, [0, 11, 2, 13, 14], strict=True):
        assert holds(stream, buffer, seed)
        buffer.free()
        assert np.array_equal(home, noise(seed, home.size))


@clause()
def moves_follow_their_stream(device):
    stream = device.stream()
    buffer = filled(device, stream, 1, 2 * PAGE)
    buffer.write_back(stream).synchronize()
    written = device.stats().spill_written_bytes
    assert written >= buffer.resident_bytes == buffer.size
    buffer.offload(stream).synchronize()
    assert (buffer.resident_bytes, device.stats().spill_written_bytes) == (0, written)
    buffer.prefetch(stream)
    stream.synchronize()
    assert buffer.resident_bytes == buffer.size
    assert holds(stream, buffer, 1)


@clause()
def an_event_orders_one_stream_after_another(device):
    first, second = device.stream(), device.stream()
    source, target = filled(device, first, 1, PAGE), device.allocate(PAGE)
    event = first.record()
    second.wait(event)
    second.copy(target, source)
    assert holds(second, target, 1)
    assert event.done()


@clause()
def an_event_is_done_only_once_its_work_is(device):
    stream = device.stream()
    buffer = filled(device, stream, 1, PAGE)
    contents = device.allocate_host(PAGE)
    stream.copy(contents, buffer)
    event = stream.record()
    while not event.done():
        pass
    assert np.array_equal(contents, noise(1, PAGE))


@clause()
def memory_freed_in_flight_stays_until_the_work_is_done(device):
    first, second = device.stream(), device.stream()
    buffer = filled(device, first, 1, 3 * PAGE)
    contents = np.empty(buffer.size, np.uint8)
    first.copy(contents, buffer)
    buffer.free()
    device.trim()
    overfill(device, second)
    first.synchronize()
    assert np.array_equal(contents, noise(1, contents.size))


@clause()
def trimming_gives_idle_memory_back(device):
    stream = device.stream()
    kept, dropped = filled(device, stream, 1, 1000), filled(device, stream, 2, 4 * PAGE)
    stream.synchronize()
    dropped.free()
    assert device.trim() >= 4 * PAGE
    assert device.stats().resident_bytes == PAGE
    assert holds(stream, kept, 1)


@clause()
def an_impossible_pin_fails_and_loses_nothing(device):
    stream = device.stream()
    buffers = [filled(device, stream, seed, 3 * PAGE) for seed in range(3)]
    with pytest.raises(ebbtide.OutOfMemory):
        device.pin(read=buffers)
    assert all(holds(stream, buffer, seed) for seed, buffer in enumerate(buffers))


@clause(host_cache=4 * PAGE)
def threads_with_their_own_streams_see_their_own_bytes(device):
    def churn(worker):
        choices, stream, live = random.Random(worker), device.stream(), {}
        for seed in range(100 * worker, 100 * worker + 12):
            live[seed] = filled(device, stream, seed, choices.randrange(1, PAGE))
            chosen = choices.choice(list(live))
            assert holds(stream, live[chosen], chosen)
            choices.choice([live[chosen].offload, live[chosen].prefetch, device.trim])()
            if choices.random() < 0.3:
                live.pop(chosen).free()
        return all(holds(stream, buffer, seed) for seed, buffer in live.items())

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(churn, range(3)))


def check(name, function, options):
    with ebbtide.Device(name, **{"budget": BUDGET, "page_size": PAGE} | options) as device:
        function(device)
        assert device.stats().peak_resident_bytes <= BUDGET


def check_on_fake(fake, name, function, options):
    check(name, function, options)
    assert fake["peak_bytes"] <= BUDGET
    assert fake["objects"] == 0, "the driver was not given everything back"
    assert fake["creations" if name != "gmem" else "released_bytes"] > 0


@pytest.mark.parametrize(("function", "options"), CONTRACT)
class TestContract:
    def test_on_the_host(self, function, options):
        check("host", function, options)

    @pytest.mark.parametrize("name", NAMES)
    def test_on_a_fake_driver(self, name, function, options):
        with_fake(name.partition(":")[0], check_on_fake, name, function, options)

    @pytest.mark.parametrize("name", NAMES)
    def test_on_hardware(self, name, function, options):
        require_hardware(name)
        in_process(check, name, function, options)

"""The allocator plug-ins, called as the frameworks' sources call them, on fake drivers."""

import contextlib
import ctypes
import os
import random
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

import ebbtide.cupy
import ebbtide.mindspore
from support import MIB, wait_until
from support.accelerators import Framework, build_fake, with_fake

PAGE = 2 * MIB
BUDGET = 32 * PAGE
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def address_of(path, symbol):
    return ctypes.cast(getattr(ctypes.CDLL(path), symbol), ctypes.c_void_p).value


def stats(device=0):
    from ebbtide._frameworks.registry import devices

    return devices.stats(device)


@scenario
def memory_is_usable_at_once_and_reused_on_its_stream(fake, framework):
    stream = fake.create_stream()
    first = framework.raw_alloc(3 * MIB, stream)
    fake.launch_fill(stream, first, 3 * MIB, 1)
    framework.raw_delete(first)
    second = framework.raw_alloc(3 * MIB, stream)
    fake.launch_fill(stream, second, 3 * MIB, 2)
    assert second == first
    assert first % 512 == 0
    assert fake.read(stream, second, 3 * MIB) == b"\2" * (3 * MIB)


@scenario
def empty_requests_get_addresses_of_their_own(fake, framework):
    addresses = {framework.raw_alloc(0) for _ in range(3)}
    assert len(addresses - {None}) == 3
    for address in addresses:
        framework.raw_delete(address)
    assert stats().blocks == 0


@scenario
def a_recorded_stream_keeps_the_block_from_its_next_owner(fake, framework):
    side = fake.create_stream()
    for value in range(40):
        block = framework.raw_alloc(MIB)
        fake.launch_fill(None, block, MIB, value)
        assert fake.read(None, block, MIB) == bytes([value]) * MIB
        fake.launch_fill(side, block, MIB, 255)
        framework.record_stream(block, side)
        framework.raw_delete(block)
    framework.empty_cache()
    assert fake["bytes"] == 0


@scenario
def emptying_the_cache_waits_for_kernels_and_keeps_live_blocks(fake, framework):
    kept, dropped = framework.raw_alloc(100), framework.raw_alloc(8 * PAGE)
    fake.launch_fill(None, kept, 100, 7)
    fake.launch_fill(None, dropped, 8 * PAGE, 8)
    framework.raw_delete(dropped)
    framework.empty_cache()
    assert fake["bytes"] == PAGE
    assert fake.read(None, kept, 100) == b"\7" * 100


@scenario
def one_stream_gets_the_memory_that_another_has_freed(fake, framework):
    for value in range(4):
        stream = fake.create_stream()
        block = framework.raw_alloc(BUDGET - PAGE, stream)
        fake.launch_fill(stream, block, BUDGET - PAGE, value)
        framework.raw_delete(block)
    assert fake["creations"] <= BUDGET // PAGE


@scenario
def out_of_memory_is_an_exception_with_the_numbers(fake, framework):
    kept = framework.raw_alloc(40 * MIB)
    fake.launch_fill(None, kept, 100, 7)
    expected = "out of memory. ebbtide cannot provide 30 MiB .* budget is 64 MiB, and 40 MiB"
    with pytest.raises(RuntimeError, match=expected):
        framework.raw_alloc(30 * MIB)
    with pytest.raises(RuntimeError, match="out of memory"):
        framework.raw_alloc((1 << 64) - 1)
    fake["capacity"] = fake["bytes"] + PAGE
    with pytest.raises(RuntimeError, match=r"out of memory.* in lib.* failed with error"):
        framework.raw_alloc(8 * MIB)
    assert stats().blocks == 1
    assert fake.read(None, kept, 100) == b"\7" * 100


@scenario
def each_device_opens_at_its_first_use(fake, framework):
    assert fake["objects"] == 0
    with warnings.catch_warnings(action="ignore"):
        blocks = [framework.raw_alloc(MIB, device=device) for device in (1, 0)]
    fake.launch_fill(None, blocks[0], MIB, 1, device=1)
    framework.raw_delete(blocks[0])
    assert (stats(0).blocks, stats(1).blocks) == (1, 0)
    with pytest.raises(RuntimeError, match="finds 2 device"):
        framework.raw_alloc(MIB, device=2)


@scenario
def threads_allocate_and_free_on_their_own_streams(fake, framework):
    def churn(value):
        choices, stream, live = random.Random(value), fake.create_stream(), []
        for _ in range(100):
            size = choices.randrange(1, 300_000)
            live.append((framework.raw_alloc(size, stream), size))
            fake.launch_fill(stream, *live[-1], value)
            if len(live) > 5:
                block, size = live.pop(choices.randrange(len(live)))
                assert fake.read(stream, block, size) == bytes([value]) * size
                fake.launch_fill(stream, block, size, 0)
                framework.raw_delete(block)
            if choices.random() < 0.05:
                framework.empty_cache()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(1, 5)))
    assert stats().blocks == 20


@scenario
def a_forked_child_may_free_but_not_allocate(fake, framework):
    block = framework.raw_alloc(MIB)
    if (child := os.fork()) == 0:
        try:
            framework.raw_delete(block)
            framework.raw_alloc(MIB)
        except RuntimeError as error:
            os._exit(0 if "forked process" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def plugged(fake, kind, path, function):
    """The C interface alone; test_torch.py goes through ebbtide.torch."""
    from ebbtide._frameworks.registry import ENTRY_POINTS, devices

    library, allocate, free = ENTRY_POINTS
    framework = Framework(path, is_npu=kind == "ascend")
    framework.plug(address_of(library, allocate), address_of(library, free))
    record = "ebbtide_record_unknown_stream" if framework.is_npu else "ebbtide_record_stream"
    framework.set_record_stream_fn(address_of(library, record))
    framework.set_reset_fn(address_of(library, "ebbtide_empty_cache"))
    with pytest.raises(RuntimeError, match="install"):
        framework.raw_alloc(1)
    devices.configure(kind, budget=BUDGET)
    function(fake, framework)
    assert fake["peak_bytes"] <= BUDGET


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
@pytest.mark.parametrize("function", SCENARIOS)
def test_the_c_interface(kind, function):
    with_fake(kind, plugged, kind, build_fake("framework"), function, polls_to_finish=1000)


def peers_reach_old_and_new_blocks(fake, framework):
    blocks = [framework.raw_alloc(3 * PAGE, device=device) for device in (0, 1, 0, 1)]
    for value, block in enumerate(blocks):
        owner, peer = value % 2, 1 - value % 2
        fake.launch_fill(None, block, 3 * PAGE, value, device=peer)
        fake.read(None, block, 1, device=peer)
        assert fake.read(None, block, 3 * PAGE, device=owner) == bytes([value]) * 3 * PAGE


def test_peers_reach_old_and_new_blocks():
    with_fake("cuda", plugged, "cuda", build_fake("framework"), peers_reach_old_and_new_blocks)


def devices_that_are_no_peers_work_apart(fake, framework):
    framework.raw_alloc(MIB)
    with pytest.warns(RuntimeWarning, match=r":1 and \w+:0 cannot reach each other's memory"):
        stats(1)
    for device in 0, 1:
        block = framework.raw_alloc(3 * PAGE, device=device)
        fake.launch_fill(None, block, 3 * PAGE, 1, device=device)


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
def test_devices_that_are_no_peers_work_apart(kind):
    function = devices_that_are_no_peers_work_apart
    with_fake(kind, plugged, kind, build_fake("framework"), function, has_peers=0)


def used_by_an_unknown_stream(fake, framework, size):
    block, side = framework.raw_alloc(size), fake.create_stream()
    fake.launch_fill(side, block, size, 1)
    framework.record_stream(block, side)
    return block


def a_thread_gets_the_blocks_that_another_is_freeing(fake, framework):
    block = used_by_an_unknown_stream(fake, framework, 40 * MIB)
    fake["device_waits_stall"] = 1
    with ThreadPoolExecutor(2) as pool:
        pool.submit(framework.raw_delete, block)
        wait_until(lambda: fake["device_waits"])
        allocation = pool.submit(framework.raw_alloc, 40 * MIB)
        wait([allocation], 0.3)  # a chance to give up
        fake["device_waits_stall"] = 0
        fake.launch_fill(None, allocation.result(), 40 * MIB, 2)
    assert fake.read(None, allocation.result(), 100) == b"\2" * 100


def a_failed_wait_for_the_device_loses_no_block(fake, framework):
    block = used_by_an_unknown_stream(fake, framework, 40 * MIB)
    fake["device_waits_fail"] = 1
    framework.raw_delete(block)
    with pytest.raises(RuntimeError, match="aclrtSynchronizeDevice"):
        framework.raw_alloc(40 * MIB)
    fake["device_waits_fail"] = 0
    framework.raw_alloc(40 * MIB)
    assert stats().blocks == 1


@pytest.mark.parametrize(
    "function",
    [a_thread_gets_the_blocks_that_another_is_freeing, a_failed_wait_for_the_device_loses_no_block],
)
def test_blocks_with_unknown_streams(function):
    with_fake("ascend", plugged, "ascend", build_fake("framework"), function)


def mindspore_pool(fake, path):
    framework = Framework(path)

    @contextlib.contextmanager
    def use_mem_pool(pool):
        framework.plug(*pool.allocator)
        yield

    sys.modules["mindspore"] = mindspore = SimpleNamespace(
        __version__="2.6.0", get_context={"device_id": 1}.get
    )
    with pytest.raises(ebbtide.Error, match=r"MindSpore 2\.6\.0 has no"):
        ebbtide.mindspore.pooled()
    mindspore.runtime = SimpleNamespace(
        PluggableAllocator=lambda path, *names: [address_of(path, name) for name in names],
        MemPool=lambda allocator: SimpleNamespace(allocator=allocator),
        use_mem_pool=use_mem_pool,
        current_stream=lambda: fake.library.aclInit(b"aclinit.json"),
    )
    stream = fake.create_stream(1)
    with ebbtide.mindspore.pooled("8MiB"):
        block = framework.raw_alloc(MIB, stream, device=1)
        with pytest.raises(RuntimeError, match="NPU out of memory"):
            framework.raw_alloc(8 * MIB, stream, device=1)
    fake.launch_fill(stream, block, MIB + 32, 3, device=1)
    assert ebbtide.mindspore.stats(1).used_bytes == MIB + 512
    assert fake["configured"], "MindSpore's aclInit came second"
    with pytest.raises(ebbtide.Error, match="only before a device's first allocation"):
        ebbtide.mindspore.pooled("16MiB")
    framework.raw_delete(block)
    assert ebbtide.mindspore.stats(1).used_bytes == 0


def test_mindspore():
    with_fake("ascend", mindspore_pool, build_fake("framework"))


class CupyStream:
    def __init__(self, ptr, capturing=False):
        self.ptr = ptr
        self.is_capturing = lambda: capturing


def cupy_allocator(fake):
    now = SimpleNamespace(stream=CupyStream(0), device=0)
    sys.modules["cupy"] = SimpleNamespace(
        cuda=SimpleNamespace(
            set_allocator=lambda allocate: setattr(now, "allocate", allocate),
            get_current_stream=lambda: now.stream,
            runtime=SimpleNamespace(getDevice=lambda: now.device),
            UnownedMemory=lambda ptr, size, owner, device_id: (ptr, owner, device_id),
            MemoryPointer=lambda mem, offset: SimpleNamespace(ptr=mem[0] + offset, mem=mem),
        )
    )
    ebbtide.cupy.install("16MiB")
    assert now.allocate(0).ptr == 0
    array = now.allocate(10 * MIB)
    fake.launch_fill(None, array.ptr, 10 * MIB, 1)
    with pytest.raises(MemoryError, match="cannot provide 10 MiB on cuda:0"):
        now.allocate(10 * MIB)
    del array
    ebbtide.cupy.empty_cache()
    assert (ebbtide.cupy.stats().blocks, fake["bytes"]) == (0, 0)

    arrays, streams = [], []
    for number in range(50):
        now.stream = CupyStream(fake.create_stream())
        streams.append(weakref.ref(now.stream))
        arrays.append(now.allocate(100))
        fake.launch_fill(now.stream.ptr, arrays[-1].ptr, 100, number)
        del arrays[1:]
    assert streams[0]() is not None, "its array is still alive"
    assert streams[1]() is None

    for now.stream in CupyStream(2), CupyStream(fake.create_stream(), capturing=True):
        with pytest.raises(ebbtide.Error, match="cannot"):
            now.allocate(100)
    now.stream, now.device = CupyStream(0), 1
    assert now.allocate(100).mem[2] == 1


def test_cupy():
    with_fake("cuda", cupy_allocator)

"""Devices, buffers and the pool. Names like H1 are those of docs/mindspore.md."""

import copy
import gc
import os
import pickle
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from support import MIB, ROOT, code, run_stock
from support.library import PAGE, filled, holds, noise, opened, resident_kib, stalled


@pytest.fixture
def device():
    with opened() as device:
        yield device


def test_importing_the_package_and_the_node_check_loads_nothing_heavy():
    program = code("""
        import sys, ebbtide
        assert [name for name in sys.modules if name.startswith("ebbtide.")] == []
        ebbtide.numa.check_node(ebbtide.numa.nodes()[0].id)
        assert "numpy" not in sys.modules and "ebbtide._device" not in sys.modules
    """)
    run_stock(*program).succeeded()


def test_every_public_name_resolves():
    assert all(hasattr(ebbtide, name) for name in dir(ebbtide))
    assert not hasattr(ebbtide, "Devise")


def test_a_handle_is_allocated_and_freed_once_at_a_time(device):
    buffer = ebbtide.Buffer(device, "1K", name="x")
    for _ in range(2):
        assert not buffer.allocated
        for use in buffer.free, buffer.view, buffer.offload, buffer.clear, lambda: buffer.address:
            with pytest.raises(ebbtide.NotAllocated, match="'x'"):
                use()
        with pytest.raises(ebbtide.NotAllocated):
            device.pin(read=[buffer])
        buffer.allocate()
        address = buffer.address
        with pytest.raises(ebbtide.AlreadyAllocated, match="'x'"):
            buffer.allocate()
        assert (buffer.address, device.stats().used_bytes) == (address, 1024)
        buffer.free()
    assert device.stats().used_bytes == 0


def test_a_dropped_buffer_is_freed_without_the_collector(device):
    gc.disable()
    try:
        filled(device, 1000, stream=device.stream())
        assert device.stats().blocks == 0
    finally:
        gc.enable()


def test_the_arena_splits_and_merges_as_upstream(device):
    a, b, c = (device.allocate(size) for size in (1024, 64, 10240))
    start = a.address
    assert (b.address - start, c.address - start) == (1024, 1088)
    stats = device.stats()
    assert (stats.slabs, stats.total_bytes, stats.used_bytes) == (1, 256 * MIB, 11328)
    a.free()
    assert device.allocate(32).address == start
    b.free()
    assert device.allocate(1088).address == start


def test_h1_h2_empty_requests_stay_aligned_and_huge_ones_do_not_wrap(device):
    buffers = [device.allocate(size) for size in (0, 0, 1, 65)]
    assert [b.address - buffers[0].address for b in buffers] == [0, 64, 128, 192]
    assert buffers[0].view(np.float32).shape == (0,)
    for size in (1 << 64) - 1, 1 << 64, 1 << 100, "99999999999T":
        with pytest.raises(ebbtide.OutOfMemory):
            device.allocate(size)
        with pytest.raises(ebbtide.OutOfMemory):
            device.allocate_group([size] * 4)


def test_h6_reference_counts_never_go_negative(device):
    buffer = device.allocate(64)
    assert buffer.references == 0
    buffer.references = 1
    counts = buffer.add_references(), buffer.add_references(), buffer.subtract_references()
    assert counts == (2, 3, 2)
    for change, count in (buffer.subtract_references, 3), (buffer.add_references, 1 << 32):
        with pytest.raises(ebbtide.Error, match="has 2 references"):
            change(count)
    with pytest.raises(ValueError, match="negative"):
        buffer.references = -1
    assert buffer.subtract_references(2) == 0
    assert buffer.allocated


def test_p2_p11_regions_grow_by_their_own_units_and_leak_nothing():
    with opened(growth_unit=4 * PAGE, persistent_growth_unit=2 * PAGE) as device:
        first = device.allocate(PAGE, persistent=True)
        address = first.address
        first.free()
        again = device.allocate(PAGE, persistent=True)
        assert (again.address, device.stats().used_bytes) == (address, PAGE)
        common = device.allocate(5 * PAGE)
        assert (device.stats().slabs, device.stats().total_bytes) == (2, 10 * PAGE)
        assert not address <= common.address < address + 2 * PAGE


def test_p3_o2_a_group_is_adjacent_before_and_after_offload(device):
    assert device.allocate_group([]) == []
    group = device.allocate_group([PAGE, 0, 100, PAGE], names=["a", "b", "c", "d"])
    offsets = [0, PAGE, PAGE + 64, PAGE + 192]
    for seed, member in enumerate(group):
        member.view()[:] = noise(member.size, seed)
    filled(device, 8 * PAGE)
    assert group[0].resident_bytes == 0
    assert [member.address - group[0].address for member in group] == offsets
    group[2].free()
    assert all(holds(group[index], index) for index in (0, 1, 3))
    with pytest.raises(ValueError, match="2 sizes but 1 names"):
        device.allocate_group([1, 2], names=["a"])


def test_p6_a_partial_free_keeps_its_ranges_or_changes_nothing(device):
    buffer = filled(device, 6 * PAGE, name="whole")
    start = buffer.address
    for keep in [(1, 64)], [(0, 0)], [(0, 128), (64, 64)], [(6 * PAGE - 64, 65)]:
        with pytest.raises(ValueError, match="cannot keep"):
            buffer.free_except(keep)
    with device.pin(read=[buffer]), pytest.raises(ebbtide.Error, match="is pinned"):
        buffer.free_except([(0, 64)])
    buffer.offload()
    late, early = buffer.free_except([(4 * PAGE, PAGE), (64, 100)])
    assert not buffer.allocated
    assert (early.address, late.address, late.name) == (start + 64, start + 4 * PAGE, "whole")
    assert (device.stats().used_bytes, device.stats().spilled_bytes) == (PAGE + 128, 2 * PAGE)
    assert np.array_equal(early.view(), noise(6 * PAGE)[64:164])
    assert np.array_equal(late.view(), noise(6 * PAGE)[4 * PAGE : 5 * PAGE])


def test_p7_peaks_are_true_and_restart_from_the_present(device):
    filled(device, 4 * PAGE).free()
    kept = filled(device, PAGE, persistent=True)
    assert (device.stats().peak_used_bytes, device.stats().peak_resident_bytes) == (4 * PAGE,) * 2
    device.trim()
    device.reset_peaks()
    assert (device.stats().peak_used_bytes, device.stats().peak_resident_bytes) == (kept.size,) * 2


def test_p9_the_workspace_is_shared_zeroed_grows_and_ends_with_its_device():
    with opened() as device:
        filled(device, 8 * PAGE).free()
        small = device.workspace(100)
        assert not small.view().any()
        small.view()[:] = 7
        assert device.workspace(50) is small
        with device.pin(read=[small]), pytest.raises(ebbtide.Error, match="while pinned"):
            device.workspace(2 * PAGE)
        large = device.workspace(2 * PAGE)
        assert large.view().tolist() == [7] * 100 + [0] * (2 * PAGE - 100)
        assert not small.allocated
    with pytest.raises(ebbtide.Closed):
        device.workspace(50)


def test_p10_zeroing_idle_memory_spares_live_buffers(device):
    buffers = [filled(device, size, seed) for seed, size in enumerate([100, 3 * PAGE + 64, 100])]
    hole = buffers[1].address
    buffers[1].free()
    device.zero_idle()
    reused = device.allocate(3 * PAGE + 64)
    assert reused.address == hole
    assert not reused.view().any()
    assert holds(buffers[0], 0)
    assert holds(buffers[2], 2)


def test_trimming_lowers_the_resident_size_and_keeps_the_addresses():
    with ebbtide.Device(budget="128M") as device:
        kept, freed = filled(device, 1000), device.allocate("64M")
        address = freed.address
        freed.view()[:] = 1
        freed.free()
        assert device.stats().idle_bytes == 64 * MIB
        before = resident_kib()
        assert device.trim() == 64 * MIB
        assert before - resident_kib() > 60 << 10
        stats = device.stats()
        assert (stats.idle_bytes, stats.released_bytes) == (0, stats.total_bytes - 1024)
        assert device.allocate("64M").address == address
        assert holds(kept)


def test_only_whole_pages_of_a_free_range_are_released(device):
    first, middle, last = device.allocate_group([256, 3 * PAGE, PAGE - 256])
    device.pin(write=[first, middle, last]).release()
    middle.free()
    assert device.trim() == 2 * PAGE
    assert (first.resident_bytes, last.resident_bytes) == (first.size, last.size)


def test_holders_are_summed_by_name_and_tag(device):
    buffers = [device.allocate(1000, name="grad", tag="weight") for _ in range(3)]
    other = device.allocate(2000, name="out")
    with device.pin(read=buffers[:1]):
        assert device.holders() == [
            ebbtide.Holder(
                name="grad", tag="weight", buffers=3, used_bytes=3000, pinned_bytes=1000
            ),
            ebbtide.Holder(name=other.name, tag="", buffers=1, used_bytes=2000, pinned_bytes=0),
        ]


def test_r3_borrowed_memory_is_never_freed_or_moved(device):
    array = noise(100 * PAGE)
    for buffer in device.borrow(array), device.borrow(array.ctypes.data, array.size):
        assert buffer.address == array.ctypes.data
        buffer.offload()
        assert holds(buffer)
        assert device.stats().resident_bytes == 0
        buffer.free()
        with pytest.raises(ebbtide.NotAllocated):
            buffer.free()
    assert np.array_equal(array, noise(100 * PAGE))
    handle = device.borrow(b"read only")
    handle.free()
    handle.allocate()
    handle.view()[:] = 0
    assert device.stats().blocks == 1


def test_views_have_shapes_and_pin_only_their_window(device):
    buffer = filled(device, 8 * PAGE)
    assert buffer.view("f4", (-1, 4)).shape == (PAGE // 2, 4)
    assert buffer.view("f8", ()).shape == ()
    window = buffer.view(np.uint8, PAGE, offset=PAGE, writable=False)[10:]
    assert device.stats().pinned_bytes == PAGE
    assert np.array_equal(window, noise(8 * PAGE)[PAGE + 10 : 2 * PAGE])
    with pytest.raises(ValueError, match=r"WRITEABLE"):
        window.flags.writeable = True
    del window
    assert device.stats().pinned_bytes == 0


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"dtype": object}, TypeError),
        ({"dtype": [("a", object)]}, TypeError),
        ({"dtype": str}, TypeError),
        ({"dtype": "f8"}, ValueError),
        ({"shape": 101}, ValueError),
        ({"shape": (-1, -1)}, ValueError),
        ({"shape": (-2, -5)}, ValueError),
        ({"shape": (1 << 62, 4)}, ValueError),
        ({"shape": (1 << 70, 0)}, ValueError),
        ({"shape": 1.5}, TypeError),
        ({"offset": 101}, ValueError),
        ({"offset": -1}, ValueError),
        ({"shape": 100, "offset": 1}, ValueError),
    ],
)
def test_a_view_cannot_reach_outside_its_buffer(device, arguments, error):
    with pytest.raises(error):
        device.allocate(100).view(**arguments)


def test_a_view_outlives_free_and_close():
    with opened() as device:
        freed, closed = filled(device, 2 * PAGE, 1), filled(device, 2 * PAGE, 2)
        views = freed.view(), np.from_dlpack(closed)
        freed.free()
        filled(device, 4 * PAGE, 3)
    del device, freed, closed
    gc.collect()
    assert np.array_equal(views[0], noise(2 * PAGE, 1))
    assert np.array_equal(views[1], noise(2 * PAGE, 2))


def test_a_buffer_is_found_by_any_of_its_addresses(device):
    early = device.allocate(1000)
    assert device.find(early.address + 999) is early
    buffers = [
        early,
        *device.allocate_group([0, 65]),
        device.adopt(noise(10)),
        *device.adopt_group([noise(PAGE + 1), noise(1)]),
        *device.allocate(PAGE).free_except([(64, 64), (256, 10)]),
    ]
    for buffer in buffers:
        last = buffer.address + max(buffer.size, 1) - 1
        assert (device.find(buffer.address), device.find(last)) == (buffer, buffer)
        assert device.find(last + 1) is None
    borrowed = device.borrow(early.address, 8)
    assert device.find(borrowed.address) is early
    view, addresses, found = early.view(), [buffer.address for buffer in buffers], []
    early.free()
    watcher = weakref.ref(buffers[1], lambda _: found.append(device.find(addresses[1])))
    del buffer, buffers[:]
    assert (watcher(), found, view.size) == (None, [None], 1000)
    assert {device.find(address) for address in [*addresses, 0, 1 << 70]} == {None}
    with pytest.raises(TypeError):
        device.find("0x10")


def test_the_bytes_available_are_the_most_that_can_be_allocated():
    def check(pages):
        assert device.available_bytes == pages * PAGE
        filled(device, pages * PAGE).free()
        with pytest.raises(ebbtide.OutOfMemory):
            device.allocate(pages * PAGE + 1)

    with opened(spill_limit=5 * PAGE) as device:
        kept = [filled(device, 2 * PAGE)]
        check(8)
        with device.pin(read=kept):
            check(6)
        kept.append(filled(device, 7 * PAGE))
        check(3)


def test_host_memory_is_reused_once_its_array_and_its_copies_are_gone(device):
    stream, buffer = device.stream(), device.allocate(PAGE)
    staging = device.allocate_host(PAGE)
    staging[:], address = noise(PAGE), staging.ctypes.data
    with stalled(stream):
        stream.copy(buffer, staging[:])
        del staging
        other = device.allocate_host(PAGE)
        other[:] = 0
    stream.synchronize()
    assert (holds(buffer), device.allocate_host(PAGE - 1).ctypes.data) == (True, address)
    assert (device.trim(), device.allocate_host(0).size) == (PAGE, 0)
    with pytest.raises(ebbtide.OutOfMemory):
        device.allocate_host(1 << 61)
    device.close()
    assert not other.any()


def test_o8_idle_host_memory_is_bounded(device):
    for pages in range(1, 65):
        device.allocate_host(pages * PAGE)
    assert 64 * PAGE <= device.trim() <= 2 * 64 * PAGE


def test_pytorchs_tensors_are_first_class():
    run_stock(
        ROOT / "tests/library/tensor_scenarios.py", env={"PYTHONPATH": str(ROOT / "tests")}
    ).succeeded()


def test_closing_releases_memory_threads_and_files():
    def usage():
        gc.collect()
        threads = [each for each in threading.enumerate() if each.name == "ebbtide stream"]
        files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        # The thread that watches the machine's memory has the kernel's files open now and then.
        return sum(not file.startswith(("/proc/", "/sys/")) for file in files), len(threads)

    before = usage()
    with ebbtide.Device(budget="32M", host_cache="16M") as device:
        buffers = [device.allocate("16M") for _ in range(5)]
        for buffer in buffers:
            buffer.view()[:] = 1
        stream = device.stream()
        resident = resident_kib()
    assert usage() == before
    assert resident - resident_kib() > 40 << 10
    for use in device.stats, device.stream, buffers[0].view, stream.record, device.pin:
        with pytest.raises(ebbtide.Closed):
            use()
    with pytest.raises(ebbtide.Closed):
        device.allocate(1)
    for harmless in device.close, stream.close, buffers[0].free:
        harmless()


def test_closed_devices_give_their_addresses_back():
    buffers = []
    for _ in range(100):
        with ebbtide.Device(budget="1024G", spill_limit=0) as device:
            buffers.append(device.allocate(1))
    assert not any(buffer.allocated for buffer in buffers)


def test_r1_closing_is_safe_against_other_threads():
    failures = []

    def work(device, seed, started):
        try:
            while True:
                with device.stream() as stream:
                    buffer = filled(device, PAGE, seed, stream=stream)
                    buffer.offload()
                    back = np.empty(PAGE, np.uint8)
                    stream.copy(back, buffer)
                    stream.synchronize()
                    assert np.array_equal(back, noise(PAGE, seed))
                started.set()
        except ebbtide.Closed:
            pass
        except BaseException as error:
            failures.append(error)
        started.set()

    for _ in range(15):
        with opened() as device:
            started = threading.Event()
            threads = [threading.Thread(target=work, args=(device, n, started)) for n in range(3)]
            for thread in threads:
                thread.start()
            started.wait()
            threads.append(threading.Thread(target=device.close))
            threads[-1].start()
            device.close()
        for thread in threads:
            thread.join()
    assert failures == []


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"name": "tpu"}, ebbtide.Error, "no device 'tpu'"),
        ({"name": "cuda:-1"}, ebbtide.Error, "no device"),
        ({"name": 0}, TypeError, "str"),
        ({"budget": 0}, ValueError, "less than a page"),
        ({"budget": -1}, ValueError, "negative"),
        ({"budget": 1e9}, TypeError, "not float"),
        ({"budget": "lots"}, ValueError, "budget: 'lots' is not a size"),
        ({"page_size": 5000}, ValueError, "power of two"),
        ({"budget": "512G", "page_size": "64K"}, ValueError, "power of two from"),
        ({"growth_unit": 0}, ValueError, "must not be 0"),
        ({"spill_dir": "/nonexistent"}, ebbtide.Error, "spill_dir: /nonexistent does not exist"),
        ({"host_cache": 1 << 61}, ebbtide.Error, "cannot open 'host'"),
    ],
)
def test_bad_devices_are_refused_in_words(arguments, error, words):
    with pytest.raises(error, match=words):
        ebbtide.Device(**{"budget": "8M"} | arguments)


def test_bad_requests_are_refused_in_words(device):
    for size, error in (-1, ValueError), (1.0, TypeError), (True, TypeError), ("5%", ValueError):
        with pytest.raises(error, match="size"):
            device.allocate(size)
    assert device.allocate(np.int32(5)).size == 5
    with pytest.raises(TypeError, match="name must be a str"):
        device.allocate(1, name=None)
    with pytest.raises(TypeError, match="only buffers"):
        device.pin(read=[np.zeros(3)])
    with opened() as other:
        with pytest.raises(ValueError, match="another device"):
            device.pin(read=[other.allocate(1)])
        with pytest.raises(ValueError, match="another device"):
            device.allocate(1, stream=other.stream())
    for thing in device, device.allocate(1), device.stream(), device.pin():
        for duplicate in copy.copy, pickle.dumps:
            with pytest.raises(TypeError):
                duplicate(thing)


def test_o3_o4_o5_a_key_has_one_buffer_and_its_life_can_end(device):
    tensors = ebbtide.BufferMap(device)
    home = noise(PAGE)
    tensors.adopt("weight", home)
    tensors.allocate(("layer", 1), PAGE).view()[:] = 1
    with pytest.raises(ebbtide.AlreadyAllocated, match="layer"):
        tensors.allocate(("layer", 1), 2 * PAGE)
    with pytest.raises(ebbtide.AlreadyAllocated):
        tensors.allocate_group({"new": 64, "weight": 64})
    assert (list(tensors), device.stats().blocks) == (["weight", ("layer", 1)], 2)
    tensors["layer", 1].offload()
    del tensors["layer", 1]
    assert device.stats().spilled_bytes == 0
    with pytest.raises(KeyError):
        tensors.pin(read=[("layer", 1)])
    with tensors.pin(write=["weight"]):
        tensors["weight"].view()[:] = 9
    tensors.clear()
    assert (len(tensors), device.stats().blocks, set(home)) == (0, 0, {9})

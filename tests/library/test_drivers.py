"""The vendors' drivers: declarations, absence and refusals, and the rules that fakes enforce."""

import ctypes
import importlib.util
import os
import warnings
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest

import ebbtide
from support import MIB, ROOT, run
from support.accelerators import FAKES, SONAMES, compiled, cuda_headers, in_process, with_fake

PAGE = 2 * MIB
each_vendor = pytest.mark.parametrize("kind", ["cuda", "ascend"])


def ascend_headers():
    places = [Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))]
    if package := importlib.util.find_spec("torch_npu"):
        places.append(Path(package.origin).parent)
    for place in places:
        if (place / "include/acl/acl.h").exists():
            return place / "include"
    pytest.skip("acl.h comes with CANN or torch_npu, and neither is installed")


@pytest.mark.parametrize(
    ("vendor", "headers"), [("CUDA", cuda_headers), ("ASCEND", ascend_headers)]
)
def test_the_declarations_match_the_vendors_header(vendor, headers):
    sources = FAKES / "abi_check.cpp", ROOT / "native/backend/accelerator/driver_library.cpp"
    flags = f"-D{vendor}", "-isystem", headers(), "-I", ROOT / "native"
    assert run([compiled("abi_check", *flags, *sources, "-ldl")]).succeeded().stdout == ""


def opening(name, **options):
    """Opens the device, and returns the error or the warning as text."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            with ebbtide.Device(name, **{"budget": 4 * PAGE} | options) as device:
                assert round_trip(device)
        except ebbtide.Error as error:
            return f"error: {error}"
    return "".join(f"warning: {each.message}" for each in warned)


def opening_on(fake, name):
    return opening(name)


def opening_after(library, name):
    ctypes.CDLL(str(library))
    return opening(name)


def round_trip(device):
    stream, pattern = device.stream(), np.arange(PAGE // 4, dtype=np.int32)
    buffer, contents = device.allocate(PAGE), np.empty_like(pattern)
    stream.copy(buffer, pattern)
    stream.synchronize()
    buffer.offload()
    stream.copy(contents, buffer)
    stream.synchronize()
    return np.array_equal(contents, pattern)


@pytest.mark.parametrize("kind", SONAMES)
def test_a_missing_library_is_named(kind):
    said = in_process(opening, kind)
    if "cannot load" not in said:
        pytest.skip(f"{SONAMES[kind]} is installed here")
    assert said.startswith("warning" if kind == "gmem" else "error")
    assert f"cannot load {SONAMES[kind]}" in said


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cuda", "error: cannot open 'cuda:0': libcuda.so.1 is too old: it has no cuInit"),
        ("ascend", "error: cannot open 'ascend:0': libascendcl.so is too old: it has no aclInit"),
        ("gmem", "warning: libgmem.so is too old: it has no gmemFreeEager; using ordinary host"),
    ],
)
def test_a_missing_symbol_is_named(kind, expected):
    empty = compiled("empty.so", "-shared", f"-Wl,-soname,{SONAMES[kind]}", "-xc++", os.devnull)
    assert in_process(opening_after, empty, kind).startswith(expected)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("cuda:0", {"devices": 0}, "cuInit in libcuda.so.1 failed with error 100 (CUDA_ERROR_NO_"),
        ("cuda:2", {}, "libcuda.so.1 finds 2 device(s)"),
        ("cuda:0", {"virtual_memory": 0}, "libcuda.so.1 offers no virtual memory"),
        ("cuda:0", {"granularity": 3 * MIB}, "3145728 bytes, which is not a power of two"),
        ("ascend:0", {"devices": 0}, "libascendcl.so finds 0 device(s)"),
        ("ascend:2", {}, "libascendcl.so finds 2 device(s)"),
        ("ascend:0", {"virtual_memory": 0}, "libascendcl.so failed with error 207000"),
    ],
)
def test_an_unusable_device_is_an_error(name, settings, expected):
    said = with_fake(name.partition(":")[0], opening_on, name, **settings)
    assert said.startswith(f"error: cannot open {name!r}")
    assert expected in said


def test_gmem_without_the_kernels_support_falls_back():
    said = with_fake("gmem", opening_on, "gmem", virtual_memory=0)
    assert said.startswith("warning: gmemFreeEager in libgmem.so failed with error -1")


def test_gmem_that_only_claims_to_release_falls_back(tmp_path):
    source = tmp_path / "stub.cpp"
    source.write_text('extern "C" int gmemFreeEager() { return 0; }')
    stub = compiled("stub.so", "-shared", "-Wl,-soname,libgmem.so", source)
    assert "releases nothing; using ordinary host" in in_process(opening_after, stub, "gmem")


def test_gmem_with_support_says_nothing():
    assert with_fake("gmem", opening_on, "gmem") == ""


def test_ascend_needs_no_granularity_query():
    assert with_fake("ascend", opening_on, "ascend:0", flags=("-DOLD_RELEASE",)) == ""


def geometry(fake, kind):
    with ebbtide.Device(kind) as device:
        assert round_trip(device)
        return device.page_size, device.budget


@each_vendor
def test_pages_and_the_default_budget_come_from_the_driver(kind):
    assert with_fake(kind, geometry, kind, granularity=8 * MIB, capacity=512 * MIB) == (
        8 * MIB,
        480 * MIB,
    )


def two_devices(fake, kind):
    with (
        ebbtide.Device(f"{kind}:0", budget=PAGE * 2) as first,
        ebbtide.Device(f"{kind}:1", budget=PAGE * 2) as second,
    ):
        callers = fake.library.fake_current_device()
        for device in first, second, first:
            assert round_trip(device)
            assert fake.library.fake_current_device() == callers
    assert fake["objects"] == 0


@each_vendor
def test_two_devices_leave_the_callers_context_alone(kind):
    with_fake(kind, two_devices, kind)


def cycling(fake, kind):
    with ebbtide.Device(kind, budget=4 * PAGE, host_cache=4 * PAGE) as device:
        buffers = [device.allocate(PAGE - 512) for _ in range(12)]
        for buffer in buffers * 3:
            device.pin(write=[buffer]).release()
        stats = device.stats()
        assert stats.cached_bytes > 0
        assert stats.spill_read_bytes > 0
    return fake["creations"], fake["pageable_copies"]


@each_vendor
def test_paging_reuses_its_handles_and_copies_through_page_locked_memory(kind):
    assert with_fake(kind, cycling, kind) == (4, 0)


def calls_for_a_large_pin(fake):
    with ebbtide.Device("cuda", budget=16 * PAGE, page_size=PAGE) as device:
        first, second = device.allocate(16 * PAGE), device.allocate(16 * PAGE)
        device.pin(write=[first]).release()
        calls = [(fake["maps"], fake["grants"], fake["unmaps"])]
        first.free()
        device.pin(write=[second]).release()
        calls.append((fake["maps"], fake["grants"], fake["unmaps"]))
        second.offload()
        return calls, fake["unmaps"]


def test_neighbouring_pages_get_access_and_are_unmapped_in_one_call():
    assert with_fake("cuda", calls_for_a_large_pin) == ([(16, 1, 0), (32, 2, 1)], 2)


def maps_in_each_step(fake, kind):
    """The two blocks never need memory together, but lie at different addresses."""
    with ebbtide.Device(kind, budget=16 * PAGE, page_size=PAGE) as device:
        maps = []
        for _ in range(3):
            for buffer in [device.allocate(4 * PAGE - 512) for _ in range(2)]:
                device.pin(write=[buffer]).release()
                buffer.free()
            maps.append(fake["maps"] - sum(maps))
        return maps


@each_vendor
def test_a_repeating_program_that_fits_its_budget_stops_mapping(kind):
    assert with_fake(kind, maps_in_each_step, kind) == [8, 0, 0]


def on_a_full_device(fake, kind):
    with ebbtide.Device(kind, budget=8 * PAGE) as device:
        fake["capacity"] = 3 * PAGE
        buffers = [device.allocate(PAGE - 512) for _ in range(6)]
        for buffer in buffers:
            device.pin(write=[buffer]).release()
        with pytest.raises(ebbtide.OutOfMemory, match=SONAMES[kind]):
            device.pin(read=buffers)
        assert round_trip(device)


@each_vendor
def test_memory_that_another_process_took_makes_a_smaller_budget(kind):
    with_fake(kind, on_a_full_device, kind)


def sweep(fake, kind, sticks):
    """Refuses the first call, then the second, and so on. Returns how many there were."""
    page = fake["granularity"]
    patterns = [np.full(page - 512, value, np.uint8) for value in range(1, 6)]

    def retried(step, *arguments, **options):
        try:
            return step(*arguments, **options)
        except ebbtide.Error as error:
            said = str(error)
        assert SONAMES[kind] in said
        fake["calls_until_failure"] = 0
        return step(*arguments, **options)

    for call in range(1, 1000):
        fake["failures"], fake["failure_sticks"], fake["calls_until_failure"] = 0, sticks, call
        options = {"budget": 2 * page, "page_size": page, "host_cache": 2 * page}
        with retried(ebbtide.Device, kind, **options) as device:
            stream = retried(device.stream)
            buffers = [device.allocate(pattern.size) for pattern in patterns]
            contents = [np.zeros_like(pattern) for pattern in patterns]
            for buffer, pattern in zip(buffers, patterns, strict=True):
                retried(stream.copy, buffer, pattern)
            for buffer, read in zip(buffers, contents, strict=True):
                retried(stream.copy, read, buffer)
            retried(stream.synchronize)
            assert np.array_equal(contents, patterns), f"after refusing call {call}"
            fake["calls_until_failure"] = 0
        del device, stream, buffers, buffer
        assert fake["objects"] == 0, f"after refusing call {call}"
        if fake["failures"] == 0:
            return call
    raise AssertionError("the sweep never ended")


@each_vendor
@pytest.mark.parametrize("sticks", [False, True])
def test_any_refused_call_loses_and_leaks_nothing(kind, sticks):
    assert with_fake(kind, sweep, kind, sticks, granularity=64 * 1024) > 40


def test_a_refused_release_on_gmem_loses_nothing():
    assert with_fake("gmem", refused_release)


def refused_release(fake):
    with ebbtide.Device("gmem", budget=2 * PAGE) as device:
        buffers = [device.allocate(PAGE - 512) for _ in range(3)]
        for value, buffer in enumerate(buffers[:2]):
            buffer.view()[:] = value
        fake["calls_until_failure"] = 1
        with pytest.raises(ebbtide.Error, match=r"gmemFreeEager in libgmem\.so"):
            buffers[2].view()
        buffers[2].view()[:] = 2
        return all((buffer.view() == value).all() for value, buffer in enumerate(buffers))


def misuse(fake, kind, how):
    device = ebbtide.Device(kind, budget=4 * PAGE)
    buffer, stream = device.allocate(100), fake.create_stream()
    pin = device.pin(write=[buffer])
    fake.launch_fill(stream, buffer.address, 100, 1)
    if how == "race":
        fake.read(fake.create_stream(), buffer.address, 100)
    if how == "touch unmapped":
        fake.read(stream, buffer.address + PAGE, 100)
    pin.release()  # not on the stream
    buffer.offload()


@each_vendor
@pytest.mark.parametrize("how", ["race", "touch unmapped", "unmap in flight"])
def test_the_fakes_end_a_program_that_breaks_a_rule(kind, how):
    with pytest.raises(BrokenProcessPool):
        with_fake(kind, misuse, kind, how)

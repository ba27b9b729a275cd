"""Adopted buffers that share pages: small ones, and the members of a group."""

import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ebbtide
from support import MIB
from support.library import PAGE, filled, holds, noise, opened

GROUP = [100, 2 * PAGE + 5, 0, 64, PAGE, 3000]


@pytest.fixture
def device():
    with opened() as device:
        yield device


def evict_everything(device):
    filled(device, device.budget).free()


def test_a_models_biases_fit_in_one_page():
    biases = [np.full(768, seed, np.float32) for seed in range(148)]
    with ebbtide.Device(budget="256MiB", spill_limit=0) as device:
        buffers = [device.adopt(bias) for bias in biases]
        with device.pin(write=buffers):
            assert (device.stats().pinned_bytes, device.stats().blocks) == (2 * MIB, 148)
            for buffer in buffers:
                buffer.view(np.float32)[:] += 1
    assert all((bias == seed + 1).all() for seed, bias in enumerate(biases))


def test_a_small_buffer_never_straddles_pages_and_the_last_takes_its_page_along(device):
    buffers = [device.adopt(noise(PAGE // 3, seed)) for seed in range(7)]
    assert all(b.address // PAGE == (b.address + b.size - 1) // PAGE for b in buffers)
    assert all(holds(buffer, seed) for seed, buffer in enumerate(buffers))
    assert device.stats().resident_bytes == 4 * PAGE
    buffers.clear()
    assert (device.stats().blocks, device.stats().used_bytes, device.trim()) == (0, 0, 4 * PAGE)


def test_a_neighbours_write_leaves_the_callers_memory_alone(device, tmp_path):
    (tmp_path / "weights").write_bytes(noise(100, 1))
    with open(tmp_path / "weights", "rb") as file:
        read_only = device.adopt(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    homes = [noise(100, 2), noise(100, 3), noise(100, 4)]
    lent, unused, written = map(device.adopt, homes)
    assert read_only.address // PAGE == written.address // PAGE
    assert (holds(read_only, 1), holds(lent, 2)) == (True, True)
    lent.offload()
    for _ in range(2):
        written.view()[:] = 7
        homes[0][:], homes[1][:] = noise(100, 5), noise(100, 6)
        evict_everything(device)
    assert (holds(read_only, 1), holds(lent, 5), holds(unused, 6)) == (True, True, True)
    assert set(homes[2]) == {7}


@pytest.mark.parametrize("how", ["offload", "write_back", "free", "drop"])
@pytest.mark.parametrize("writable", [False, True])
def test_a_pinned_neighbour_does_not_hold_a_buffer_up(device, how, writable):
    view = device.adopt(noise(100, 1)).view(writable=writable)
    home = noise(100, 2)
    buffer = device.adopt(home)
    assert holds(buffer, 2)
    buffer.view()[:] = 9
    if how == "drop":
        del buffer
    else:
        getattr(buffer, how)()
    assert set(home) == {9}
    if how == "offload":
        assert buffer.resident_bytes == 0
        home[:] = noise(100, 3)
        assert holds(buffer, 3)
    assert np.array_equal(view, noise(100, 1))


def test_a_page_leaves_with_the_last_of_its_buffers(device):
    first, second = device.adopt(noise(100, 1)), device.adopt(noise(100, 2))
    device.pin(read=[first, second]).release()
    first.offload()
    assert (first.resident_bytes, second.resident_bytes, device.trim()) == (0, 100, 0)
    second.offload()
    assert device.trim() == PAGE


def test_each_has_its_own_count_of_references(device):
    first, second = device.adopt(noise(10)), device.adopt(noise(10))
    first.references = 3
    assert (first.add_references(), second.references, first.subtract_references(4)) == (4, 0, 0)
    with pytest.raises(ebbtide.Error, match="between 0 and"):
        second.subtract_references()


def test_a_group_lies_back_to_back_and_its_members_go_alone():
    homes = [noise(size, seed) for seed, size in enumerate(GROUP)]
    with opened(spill_limit=0) as device:
        group = device.adopt_group(homes, names=["a", "b", "c", "d", "e", "f"], tag="bucket")
        like = device.allocate_group(GROUP)
        assert [b.address - group[0].address for b in group] == [
            b.address - like[0].address for b in like
        ]
        like.clear()
        assert ([b.name for b in group], device.stats().blocks) == (list("abcdef"), 6)
        with device.pin(write=group):  # as one kernel over the whole group would
            span = group[-1].address + group[-1].size - group[0].address
            device.borrow(group[0].address, span).view()[:] += 1
        evict_everything(device)
        assert all(np.array_equal(h, noise(h.size, seed) + 1) for seed, h in enumerate(homes))
        for seed in 1, 3, 0, 5, 4, 2:
            group[seed].clear()
            group[seed].free()
            assert not homes[seed].any()
            filled(device, 100, seed).free()
            left = [(b, home) for b, home in zip(group, homes, strict=True) if b.allocated]
            assert all(np.array_equal(b.view(writable=False), home) for b, home in left)
        assert (device.stats().blocks, device.stats().used_bytes) == (0, 0)


def test_a_group_by_key_and_mistakes_in_one(device):
    tensors = ebbtide.BufferMap(device)
    tensors.adopt_group({"q": noise(64, 1), "k": b"abc"})
    assert (tensors["k"].address, holds(tensors["q"], 1)) == (tensors["q"].address + 64, True)
    with pytest.raises(ValueError, match="read-only"):
        tensors["k"].view()
    with pytest.raises(ebbtide.AlreadyAllocated):
        tensors.adopt_group({"v": b"", "k": b""})
    with pytest.raises(ValueError, match="1 memories but 2 names"):
        device.adopt_group([b""], names=["a", "b"])
    for memories in np.zeros((2, 2)), "text", [b"", 3]:
        with pytest.raises(TypeError):
            device.adopt_group(memories)
    assert (device.adopt_group([]), device.stats().blocks) == ([], 2)


def test_threads_whose_buffers_share_pages_see_their_own_bytes():
    def churn(seed):
        choose = random.Random(seed).choice
        home = np.zeros(choose([10, 500, 9000]), np.uint8)
        buffer = device.adopt(home)
        for value in range(1, 250):
            action = choose(["write", "write", "refill", "save", "evict", "again", "prefetch"])
            if action == "refill":
                buffer.offload()
                assert (home == value - 1).all()
                home[:] = value
                continue
            buffer.view()[:] += 1
            if action == "save":
                buffer.write_back()
            elif action == "again":
                buffer = buffer.free() or device.adopt(home)
            elif action == "evict":
                device.allocate(PAGE).view()[:] = 0
            elif action == "prefetch":
                buffer.prefetch()
            assert action not in ("save", "again") or (home == value).all()
        return buffer.view(writable=False).min() == 249

    with opened(4) as device, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, range(8)))
        assert device.stats().peak_resident_bytes <= 4 * PAGE

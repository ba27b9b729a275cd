"""The library's composite operations on memory that the host cannot address."""

import threading

import numpy as np
import pytest

import ebbtide
from ebbtide import Replay, Schedule, Step
from ebbtide._library.views import AcceleratorWindow
from support import MIB
from support.accelerators import with_fake

PAGE = 2 * MIB


def contents(stream, buffer):
    array = np.empty(buffer.size, np.uint8)
    stream.copy(array, buffer)
    stream.synchronize()
    return array


def zeroing(fake, kind):
    with ebbtide.Device(kind, budget=4 * PAGE) as device, device.stream() as stream:
        small = device.workspace(512)
        stream.copy(small, bytes([7] * 512))
        grown = contents(stream, device.workspace(PAGE + 1))
        assert grown[:512].all()
        assert not grown[512:].any()

        whole = device.allocate(2 * PAGE)
        stream.copy(whole, np.full(whole.size, 5, np.uint8))
        first, last = whole.free_except([(0, 512), (2 * PAGE - 1024, 1024)])
        device.zero_idle()
        assert not contents(stream, device.allocate(PAGE // 2)).any()
        first.clear()
        assert (set(contents(stream, first)), set(contents(stream, last))) == ({0}, {5})


def replaying(fake, kind):
    sizes = {"a": PAGE, "b": 1000, "c": PAGE, "d": 2 * PAGE, "e": PAGE}
    steps = [Step(read=["a"], write=[key]) for key in "bcde"] + [Step(read=["b", "c"])]
    schedule = Schedule(sizes, steps, keep=["c", "e"], groups=[["b", "c"]])
    homes = {key: np.zeros(PAGE, np.uint8) for key in "ace"}
    with ebbtide.Device(kind, budget=schedule.least_budget() + 2 * PAGE) as device:
        with device.stream() as stream, Replay(device, schedule, homes=homes) as replay:

            def execute(index):
                for key in steps[index].write:
                    fake.launch_fill(stream.handle, replay[key].address, sizes[key], index)

            for _ in range(2):
                replay.run(execute, stream=stream)
        assert [set(np.unique(homes[key])) for key in "ace"] == [{0}, {1}, {3}]


def feeding(fake, kind):
    """Copies of earlier batches are still queued when the next batch comes."""
    sizes = {"alone": PAGE + 1024, "grouped": 1024, "neighbour": 1024, "homeless": PAGE}
    schedule = Schedule(sizes, [Step(read=list(sizes))], groups=[["grouped", "neighbour"]])
    homes = {key: np.zeros(sizes[key], np.uint8) for key in ("alone", "grouped")}
    seen = []
    with (
        ebbtide.Device(kind, budget=8 * PAGE) as device,
        device.stream() as stream,
        Replay(device, schedule, homes=homes) as replay,
    ):

        def execute(_):
            for key, size in sizes.items():
                seen.append(np.empty(size, np.uint8))
                stream.copy(seen[-1], replay[key])

        for batch in 1, 2, 3, 4:
            inputs = {key: np.full(size, batch, np.uint8) for key, size in sizes.items()}
            for key in homes if batch % 2 else ():
                replay[key].offload()
                homes[key][:] = inputs.pop(key)
            replay.run(execute, inputs=inputs, stream=stream)
    assert [np.unique(each).tolist() for each in seen] == [[n] for n in (1, 2, 3, 4) for _ in sizes]


def moving(fake, kind):
    """The fake ends the process if a page leaves while a kernel still uses it."""
    with ebbtide.Device(kind, budget=4 * PAGE) as device:
        compute = device.stream(handle=fake.create_stream())
        transfers, third, buffer = device.stream(), device.stream(), device.allocate(PAGE)
        gate = threading.Event()
        transfers._start_mover().add(gate.wait)
        with device.pin(write=[buffer], stream=compute):
            fake.launch_fill(compute.handle, buffer.address, buffer.size, 7)
        offloaded = buffer.offload(transfers)
        third.wait(offloaded)
        later = third.record()
        assert not any(each.done() for each in [offloaded, later, transfers] * 5)
        gate.set()
        later.synchronize()
        assert (offloaded.done(), buffer.resident_bytes) == (True, 0)
        buffer.prefetch(compute)
        compute.close()
        assert (buffer.resident_bytes, set(contents(third, buffer)[::999])) == (PAGE, {7})

        # A copy from an array comes after the save that writes it.
        home = np.zeros(PAGE, np.uint8)
        adopted = device.adopt(home)
        third.copy(adopted, np.full(PAGE, 8, np.uint8))
        gate.clear()
        third._start_mover().add(gate.wait)
        adopted.write_back(third)
        threading.Timer(0.05, gate.set).start()
        third.copy(buffer, home)
        assert set(contents(third, buffer)[::999]) == {8}


def failing_to_move(fake, kind):
    with ebbtide.Device(kind, budget=4 * PAGE, spill_limit=0) as device:
        stream, buffer = device.stream(), device.allocate(100)
        stream.copy(buffer, bytes([3] * 100))
        buffer.offload(stream)
        with pytest.raises(ebbtide.Error, match="raise spill_limit"):
            stream.close()
        assert set(contents(device.stream(), buffer)) == {3}


def staging(fake, kind):
    with ebbtide.Device(kind, budget=4 * PAGE) as device:
        before = fake["objects"]
        assert len({device.allocate_host(PAGE).ctypes.data for _ in range(5)}) == 1
        assert (fake["objects"], device.trim(), fake["objects"]) == (before + 1, PAGE, before)
        device.pin(write=[device.allocate(device.available_bytes)]).release()


def reading_through_dlpack(fake):
    with ebbtide.Device("cuda", budget=4 * PAGE) as device:
        buffer = device.adopt(bytes(2 * PAGE))
        capsule = AcceleratorWindow(buffer, PAGE, 100, write=False).__dlpack__()
        assert (buffer._pinned_pages(), capsule is not None) == ([(PAGE, False)], True)


def test_an_accelerators_tensor_can_pin_a_window_for_reading():
    with_fake("cuda", reading_through_dlpack)


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
@pytest.mark.parametrize(
    "scenario", [zeroing, replaying, feeding, moving, failing_to_move, staging]
)
def test_on_a_fake_driver(scenario, kind):
    with_fake(kind, scenario, kind)

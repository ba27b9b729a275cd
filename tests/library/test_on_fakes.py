"""The library's composite operations on memory that the host cannot address."""

import numpy as np
import pytest

import ebbtide
from ebbtide import Replay, Schedule, Step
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


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
@pytest.mark.parametrize("scenario", [zeroing, replaying, feeding])
def test_on_a_fake_driver(scenario, kind):
    with_fake(kind, scenario, kind)

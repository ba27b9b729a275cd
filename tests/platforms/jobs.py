"""Small jobs that several rows run, and the checks of their outcomes."""

import json

from wheel_installs import stock_output

from support import MIB
from support.parity import assert_paged

# Holds 144 MiB that no codec shrinks, changes it, and checks it. It needs no NumPy.
SMALL_JOB = """
import random
pattern = random.Random(0).randbytes(1 << 20)
blocks = [bytearray(pattern * 4) for _ in range(36)]
for index, block in enumerate(blocks):
    block[:: 1 << 20] = [index] * 4
for index, block in enumerate(blocks):
    assert block == (bytes([index]) + pattern[1:]) * 4
print("intact")
"""

# Prints how much it read back from the disk.
DEVICE_JOB = """
import os
import ebbtide

with ebbtide.Device(budget="32MiB") as device:
    buffers = [device.allocate(8 << 20) for _ in range(12)]
    for index, buffer in enumerate(buffers):
        buffer.view("u1")[:] = index
    for index, buffer in enumerate(buffers):
        assert (buffer.view("u1", writable=False) == index).all()
    if os.fork() == 0:
        try:
            device.allocate(1)
        except ebbtide.Error:
            os._exit(0)
        os._exit(1)
    assert os.wait()[1] == 0, "a forked child could use the device"
    print(device.stats().spill_read_bytes)
"""


def assert_intact(outcome, budget_mib):
    """For SMALL_JOB."""
    assert outcome.succeeded().stdout == "intact\n"
    assert outcome.stats["budget_bytes"] == budget_mib * MIB
    assert_paged(outcome)


def assert_like_stock(outcome, case):
    assert outcome.succeeded().stdout == stock_output(case) != ""
    assert_paged(outcome)


def findings_of(doctor):
    """By topic, from `doctor --json`, which must have passed."""
    return {found["topic"]: found for found in json.loads(doctor.succeeded().stdout)["findings"]}

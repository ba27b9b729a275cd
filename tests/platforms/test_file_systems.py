"""Spill directories on XFS, btrfs and other file systems, under a kernel limit."""

import shlex

import pytest
from guest import SPARE_DISK, ebbtide_run
from jobs import SMALL_JOB, assert_intact, assert_like_stock

from support import MIB

pytestmark = [pytest.mark.platform, pytest.mark.timeout(3600)]

SPILL = "/mnt/spill"
SET_UPS = {
    "xfs": f"mkfs.xfs -qf {SPARE_DISK}; mount {SPARE_DISK} /mnt; mkdir {SPILL}",
    "btrfs": f"""mkfs.btrfs -qf {SPARE_DISK}; mount -o compress-force=zstd {SPARE_DISK} /mnt
                 btrfs subvolume create {SPILL}""",
    # It accepts O_DIRECT, and goes through the page cache.
    "journalled ext4": f"""mke2fs -qF -t ext4 {SPARE_DISK}; mount -o data=journal {SPARE_DISK} /mnt
                           mkdir {SPILL}""",
    "overlay in RAM": f"""mount -t tmpfs none /mnt; mkdir /mnt/upper /mnt/work {SPILL}
        mount -t overlay -o lowerdir=/usr,upperdir=/mnt/upper,workdir=/mnt/work none {SPILL}""",
}

# Takes all of the disk that the spill file has not, once every block has a place there.
FILLS_THE_DISK = f"""
import contextlib, os, random
pattern = random.Random(0).randbytes(1 << 20)
blocks = [bytearray(pattern * 4) for _ in range(36)]
assert all(block == pattern * 4 for block in blocks)
filler, size = os.open("{SPILL}/filler", os.O_CREAT | os.O_WRONLY), 1 << 30
while size >= 4096:
    try:
        os.posix_fallocate(filler, os.fstat(filler).st_size, size)
    except OSError:
        size //= 2
for index, block in enumerate(blocks):
    block[:: 1 << 20] = [index] * 4
for index, block in enumerate(blocks):
    assert block[0] == index and memoryview(block)[1 : 1 << 20] == pattern[1:]
print("intact")
"""


def checks_cache(holder):
    """Code that asserts that the spill file of the process `holder` is not in the page cache."""
    return f"""
import glob, os, subprocess
files = glob.glob("/proc/%d/fd/*" % {holder})
(spill,) = (path for path in files if os.path.realpath(path).startswith("/mnt/"))
cached = subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", spill])
assert int(cached) <= 16 << 20, cached
"""


@pytest.fixture
def disk(guest, request):
    guest.run(f"wipefs -qa {SPARE_DISK}\n{SET_UPS[request.param]}").succeeded()
    yield request.param
    guest.run("umount --recursive /mnt").succeeded()


def on(*names):
    return pytest.mark.parametrize("disk", names, indirect=True)


@on("xfs", "btrfs", "journalled ext4")
def test_doctor_names_the_file_system_and_sees_through_its_direct_io(guest, disk):
    checks = f"""
import pathlib, ebbtide._doctor.disk as disk
for check in (disk.check_kind, disk.check_speed):
    print(check(pathlib.Path("{SPILL}")).detail)
"""
    kind, speed = guest.run(f"python3 -c {shlex.quote(checks)}").succeeded().stdout.splitlines()
    assert kind.endswith(f"{disk.split()[-1]} on {SPARE_DISK}")
    assert ("page cache" in speed) == (disk == "journalled ext4")


@on("xfs", "btrfs")
def test_a_case_gives_stocks_digest(guest, disk):
    command = ebbtide_run("/payload/cases/alloc_zeros_resize.py", spill_dir=SPILL)
    assert_like_stock(guest.run_limited(256, command), "alloc_zeros_resize")


@on("btrfs", "journalled ext4")
def test_spilled_pages_stay_out_of_the_page_cache(guest, disk):
    program = SMALL_JOB + checks_cache(holder="os.getppid()")
    assert_intact(guest.run(ebbtide_run("--budget=128M", "-c", program, spill_dir=SPILL)), 128)


@on("btrfs", "journalled ext4")
def test_a_devices_spilled_pages_stay_out_of_the_page_cache(guest, disk):
    program = f"""
import ebbtide
device = ebbtide.Device(budget="16M", spill_dir="{SPILL}")
buffers = [device.allocate("8M") for _ in range(10)]
for index, buffer in enumerate(buffers):
    buffer.view("u1")[:] = index + 1
for index, buffer in enumerate(buffers):
    assert buffer.view("u1", writable=False)[:: 1 << 20].tolist() == [index + 1] * 8
print(device.stats().spill_written_bytes)
"""
    outcome = guest.run(f"python3 -c {shlex.quote(program + checks_cache(holder='os.getpid()'))}")
    assert int(outcome.succeeded().stdout) >= 64 * MIB


@on("xfs", "btrfs")
def test_a_disk_that_is_too_small_gives_a_memory_error(guest, disk):
    program = "blocks = [bytearray(b'x') * (64 << 20) for _ in range(32)]"
    guest.run(f"fallocate -l 750M {SPILL}/filler").succeeded()
    outcome = guest.run_limited(128, ebbtide_run("-c", program, spill_dir=SPILL))
    assert outcome.status == 1
    assert "MemoryError" in outcome.stderr
    assert f"in the spill directory {SPILL}" in outcome.stderr


@on("xfs", "btrfs")
def test_a_disk_that_fills_up_leaves_the_job_the_slots_that_it_has(guest, disk):
    assert_intact(guest.run_limited(128, ebbtide_run("-c", FILLS_THE_DISK, spill_dir=SPILL)), 128)


@on("overlay in RAM")
def test_an_overlay_in_ram_is_refused(guest, disk):
    outcome = guest.run(ebbtide_run("-c", "pass", spill_dir=SPILL))
    assert outcome.status == 2
    assert "is in RAM (an overlay on tmpfs)" in outcome.stderr

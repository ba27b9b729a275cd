"""Checks of the spill directory."""

import shutil
from pathlib import Path

from ebbtide._base.procfs import read_mounts
from ebbtide._base.sizes import GIB, MIB, format_size
from ebbtide._doctor.finding import Finding
from ebbtide._system.disk_speed import DiskSpeed, measure_disk
from ebbtide._system.spill_dir import is_remote, mount_of
from ebbtide._system.ulimits import blame_limit

_SLOW_BYTES_PER_SECOND = 200 * MIB
_LOW_FREE_BYTES = GIB
_REMEDY = "point --spill-dir at a local SSD"


def check_kind(directory: Path) -> Finding:
    mount = mount_of(directory, read_mounts())
    if mount is None:
        return Finding.ok("spill directory", str(directory))
    detail = f"{directory}, {mount.filesystem} on {mount.source}"
    if is_remote(mount):
        return Finding.warning("spill directory", f"{detail}, across a network", _REMEDY)
    return Finding.ok("spill directory", detail)


def check_space(directory: Path, spill_limit: int | None) -> Finding:
    free = shutil.disk_usage(directory).free
    detail = f"{format_size(free)} free"
    if spill_limit is not None:
        detail += f"; the limit is {format_size(spill_limit)}"
    if free < (spill_limit or _LOW_FREE_BYTES):
        return Finding.warning(
            "spill space",
            f"{detail}, and a job can exceed its budget by no more than what is free",
            "free some space, or point --spill-dir at a larger disk",
        )
    return Finding.ok("spill space", detail)


def check_speed(directory: Path) -> Finding:
    try:
        return judge_speed(measure_disk(directory))
    except OSError as error:
        detail = f"cannot write a page to {directory}: {error.strerror}"
        remedy = blame_limit(error.errno) or "point --spill-dir at another disk"
        return Finding.error("spill speed", detail, remedy)


def judge_speed(speed: DiskSpeed) -> Finding:
    read, write = speed.read_bytes_per_second, speed.write_bytes_per_second
    detail = f"writes {format_size(write)}/s, reads {format_size(read)}/s"
    if not speed.direct:
        cause = "it has no direct I/O, so pages pass through the page cache"
        return Finding.warning("spill speed", f"{detail}; {cause}", _REMEDY)
    if min(read, write) < _SLOW_BYTES_PER_SECOND:
        cause = f"each GiB that goes out and back costs {GIB / read + GIB / write:.0f} s"
        return Finding.warning("spill speed", f"{detail}; {cause}", _REMEDY)
    return Finding.ok("spill speed", detail)


def check_compression(versions: dict[str, str | None]) -> Finding:
    """`versions` is by the name of the library, with None for one that is missing."""
    found = ", ".join(
        f"{library} is {version or 'missing'}" for library, version in versions.items()
    )
    if any(versions.values()):
        return Finding.ok("compression", found)
    remedy = "on a slow disk, install ebbtide from a wheel, or lz4 and zstd with glibc 2.34"
    return Finding.warning("compression", found, remedy)

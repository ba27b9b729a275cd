"""Chooses where pages go when they leave memory, and how much of that disk they may take."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ebbtide._base.console import UsageError
from ebbtide._base.procfs import Mount, read_mounts
from ebbtide._base.sizes import GIB, format_size, parse_size
from ebbtide._core import HUGE_PAGE
from ebbtide._system.spill_file import keeps_files_in_ram

_RAM_FILESYSTEMS = {"devtmpfs", "hugetlbfs", "ramfs", "rootfs", "tmpfs"}
_RAM_DEVICES = ("/dev/ram", "/dev/zram")
_NETWORK_FILESYSTEMS = {"9p", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "nfs4", "smb3"}
_AMPLE_FREE_BYTES = GIB
_REMEDY = "point --spill-dir at a directory on a real disk that you can write to"

# In gVisor each probe takes two seconds.
_is_overlay_in_ram: dict[Mount, bool] = {}


def choose_spill_dir(request: str | None, option: str) -> Path:
    """`option` is the flag or variable that `request` came from."""
    mounts = read_mounts()
    if request is None:
        return best_spill_dir(_default_candidates(), mounts)
    directory = Path(os.path.expanduser(request))
    if problem := _why_unusable(directory, mounts):
        raise UsageError(f"{option}: {directory} {problem}; {_REMEDY}")
    return directory.resolve()


def best_spill_dir(candidates: Iterable[Path], mounts: Sequence[Mount]) -> Path:
    """Returns the first usable candidate, preferring those with free space, and then local ones."""
    problems = {directory: _why_unusable(directory, mounts) for directory in candidates}
    usable = [directory for directory, problem in problems.items() if problem is None]
    if not usable:
        tried = ", ".join(f"{directory} {why}" for directory, why in problems.items())
        raise UsageError(f"found no place to spill to: {tried}; {_REMEDY}")

    def drawbacks(directory: Path) -> tuple[bool, bool]:
        mount = mount_of(directory, mounts)
        remote = mount is not None and is_remote(mount)
        return shutil.disk_usage(directory).free < _AMPLE_FREE_BYTES, remote

    return min(usable, key=drawbacks).resolve()


def choose_spill_limit(request: str | None, option: str, directory: Path) -> int | None:
    if request is None:
        return None
    try:
        limit = parse_size(request, whole=shutil.disk_usage(directory).free)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if limit < HUGE_PAGE:
        raise UsageError(
            f"{option}: {request!r} is too small: it is {format_size(limit)}, and one page is "
            f"{format_size(HUGE_PAGE)}; give a larger size, like 20G"
        )
    return limit


def mount_of(directory: Path, mounts: Sequence[Mount]) -> Mount | None:
    device = directory.stat().st_dev
    if found := next((mount for mount in mounts if mount.device == device), None):
        return found
    # Each subvolume of btrfs has a device number that no mount has.
    above = [mount for mount in reversed(mounts) if directory.resolve().is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=None)


def is_remote(mount: Mount) -> bool:
    # gVisor shows its host's disks as 9p, over a descriptor.
    return mount.filesystem in _NETWORK_FILESYSTEMS and "trans=fd" not in mount.options


def _default_candidates() -> list[Path]:
    places = (
        os.environ.get("SLURM_TMPDIR"),
        os.environ.get("TMPDIR"),
        "/var/tmp",
        "/tmp",
        os.environ.get("XDG_CACHE_HOME") or "~/.cache",
        "~",
        ".",
    )
    return [Path(os.path.expanduser(place)) for place in places if place]


def _why_unusable(directory: Path, mounts: Sequence[Mount]) -> str | None:
    try:
        mount = mount_of(directory, mounts)
        if not directory.is_dir():
            return "is not a directory"
        if mount is not None and (medium := _ram_medium(directory, mount)):
            return f"is in RAM ({medium}), so spilling there would free no memory"
        tempfile.TemporaryFile(dir=directory).close()
    except FileNotFoundError:
        return "cannot be written to" if os.path.isdir(directory) else "does not exist"
    except OSError as error:
        return f"cannot be written to ({error.strerror})"
    return None


def _ram_medium(directory: Path, mount: Mount) -> str | None:
    if mount.filesystem == "overlay":
        if mount not in _is_overlay_in_ram:
            _is_overlay_in_ram[mount] = keeps_files_in_ram(directory)
        return "an overlay on tmpfs" if _is_overlay_in_ram[mount] else None
    if mount.filesystem in _RAM_FILESYSTEMS:
        return mount.filesystem
    return mount.source if mount.source.startswith(_RAM_DEVICES) else None

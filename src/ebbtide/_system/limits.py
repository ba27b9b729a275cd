"""How much memory the kernel will let the job have."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ebbtide._base.procfs import (
    PROC,
    Mount,
    read_counter,
    read_counters,
    read_meminfo,
    read_mounts,
    read_text,
)

_PROGRAM_MEMORY = ("anon", "shmem", "sock")
_KERNEL_PARTS = ("kernel_stack", "pagetables", "sec_pagetables", "percpu", "slab_unreclaimable")


@dataclass(frozen=True)
class CacheMisses:
    """Running totals for a cgroup's page cache."""

    major_faults: int
    reread_bytes: int  # of pages that the kernel had dropped


@dataclass(frozen=True)
class CgroupLimit:
    limit: int
    directory: Path
    version: int

    def unreclaimable_bytes(self, max_kernel_bytes: int = 0) -> int:
        """What counts against the limit and cannot be dropped, for every process in the cgroup.

        Version 1 does not tell the kernel's own memory from its caches of names and inodes, so no
        more than `max_kernel_bytes` of the two is counted there.
        """
        if self.version == 2:
            return _unreclaimable_in_version_2(self.directory / "memory.stat")
        counters = read_counters(self.directory / "memory.stat", "total_rss", "total_shmem")
        kernel = read_text(self.directory / "memory.kmem.usage_in_bytes").strip()
        return sum(counters.values()) + min(int(kernel or 0), max_kernel_bytes)

    def shared_memory_bytes(self) -> int:
        name = "shmem" if self.version == 2 else "total_shmem"
        return read_counter(self.directory / "memory.stat", name) or 0

    def mapped_file_bytes(self) -> int:
        name = "file_mapped" if self.version == 2 else "total_mapped_file"
        return read_counter(self.directory / "memory.stat", name) or 0

    def cache_misses(self) -> CacheMisses:
        prefix = "" if self.version == 2 else "total_"
        # Before Linux 5.9 the count of refaults has the shorter name, and version 1 has none.
        names = ("pgmajfault", "workingset_refault_file", "workingset_refault")
        counters = read_counters(self.directory / "memory.stat", *(prefix + name for name in names))
        major_faults = counters.pop(prefix + names[0], 0)
        return CacheMisses(major_faults, sum(counters.values()) * os.sysconf("SC_PAGE_SIZE"))

    def oom_kills(self) -> int:
        """How many processes the kernel has killed for memory, in this cgroup and below it."""
        if self.version == 2:
            return read_counter(self.directory / "memory.events", "oom_kill") or 0
        # Version 1 counts a kill only in the victim's own group.
        return sum(
            read_counter(Path(group, "memory.oom_control"), "oom_kill") or 0
            for group, _, _ in os.walk(self.directory)
        )


@dataclass(frozen=True)
class MemoryLimits:
    installed: int
    available: int
    cgroup: CgroupLimit | None  # the tightest, unless the installed memory is tighter


@dataclass(frozen=True)
class OwnGroup:
    """This process's cgroup of version 2, whether or not it has a limit."""

    directory: Path
    is_killed_together: bool  # the kernel then kills the launcher along with the job
    has_hidden_ancestors: bool  # a cgroup namespace hides them, and their limits

    def oom_kills(self) -> int:
        return read_counter(self.directory / "memory.events", "oom_kill") or 0


def find_own_group(proc: Path = PROC) -> OwnGroup | None:
    unified = [mount for mount in read_mounts(proc) if mount.filesystem == "cgroup2"]
    _, found, path = f"\n{read_text(proc / 'self/cgroup')}".partition("\n0::")
    ancestry = _ancestry(Path(path.partition("\n")[0]), unified) if found else []
    # The hierarchy's true root has none of the memory controller's settings.
    controlled = [group for group in ancestry if (group / "memory.max").exists()]
    if not controlled:
        return None
    together = any(read_text(group / "memory.oom.group").strip() == "1" for group in controlled)
    return OwnGroup(controlled[-1], together, has_hidden_ancestors=controlled[0] == ancestry[0])


def detect_limits(proc: Path = PROC) -> MemoryLimits:
    memory = read_meminfo(proc)
    # Inside a container, meminfo may report the container's own limit as the total.
    binding = [found for found in _cgroup_limits(proc) if found.limit <= memory.total]
    return MemoryLimits(
        installed=memory.total,
        available=memory.available,
        cgroup=min(binding, key=lambda found: found.limit, default=None),
    )


def _unreclaimable_in_version_2(stat: Path) -> int:
    counters = read_counters(stat, *_PROGRAM_MEMORY, *_KERNEL_PARTS, "kernel", "slab_reclaimable")
    program, parts = (
        sum(counters.get(name, 0) for name in names) for names in (_PROGRAM_MEMORY, _KERNEL_PARTS)
    )
    # Linux 5.18 added the total, which alone includes the likes of pipes' buffers.
    return program + max(parts, counters.get("kernel", 0) - counters.get("slab_reclaimable", 0))


def _cgroup_limits(proc: Path) -> Iterator[CgroupLimit]:
    """Yields the outermost first.

    Of two equal limits the outer is the tighter, since more memory is charged to it.
    """
    mounts = read_mounts(proc)
    for line in read_text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            unified = [mount for mount in mounts if mount.filesystem == "cgroup2"]
            for group in _ancestry(Path(path), unified):
                # Without swap, a job above memory.high is throttled almost to a halt.
                yield from _limits_in(group, 2, "memory.max", "memory.high")
        elif "memory" in controllers.split(","):
            memory = [m for m in mounts if m.filesystem == "cgroup" and "memory" in m.options]
            ancestry = _ancestry(Path(path), memory)
            for group in ancestry:
                yield from _limits_in(group, 1, "memory.limit_in_bytes")
            if ancestry:
                yield from _hidden_ancestors_limit(ancestry[0])


def _ancestry(group: Path, mounts: list[Mount]) -> list[Path]:
    """The directories of `group` and its visible ancestors, outermost first."""
    longest: list[Path] = []
    for mount in mounts:
        below = _path_below(mount, group)
        if below is not None and (mount.point / below).is_dir():
            ancestry = [mount.point / step for step in (*reversed(below.parents), below)]
            longest = max(longest, ancestry, key=len)
    return longest


def _path_below(mount: Mount, group: Path) -> Path | None:
    if group.is_relative_to(mount.root):
        below = group.relative_to(mount.root)
        return None if ".." in below.parts else below
    if set(mount.root.parts[1:]) != {".."}:
        return None
    # The hierarchy is mounted from above our cgroup namespace, which hides the names in between.
    for namespace_root in mount.point.glob("*/" * mount.root.parts.count("..")):
        candidate = namespace_root / group.relative_to("/")
        if str(os.getpid()) in read_text(candidate / "cgroup.procs").split():
            return candidate.relative_to(mount.point)
    return None


def _limits_in(group: Path, version: int, *names: str) -> Iterator[CgroupLimit]:
    for name in names:
        text = read_text(group / name).strip()
        if text.isdigit():
            yield CgroupLimit(int(text), group, version)


def _hidden_ancestors_limit(outermost: Path) -> Iterator[CgroupLimit]:
    limit = read_counter(outermost / "memory.stat", "hierarchical_memory_limit")
    if limit is not None:
        yield CgroupLimit(limit, outermost, 1)

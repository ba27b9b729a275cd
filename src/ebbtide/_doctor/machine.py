"""Checks of the kernel's settings and of the program's surroundings."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import ebbtide
from ebbtide import _core
from ebbtide._base.console import UsageError
from ebbtide._base.procfs import PROC, read_counter, read_text
from ebbtide._base.sizes import format_size
from ebbtide._doctor.finding import Finding
from ebbtide._launcher.preload import find_preload_library
from ebbtide._system.capabilities import best_subpage_method, pages_all_memory
from ebbtide._system.limits import MemoryLimits, OwnGroup
from ebbtide._system.numa_nodes import Node

_HUGE_PAGE_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_SYSTEM_PRELOAD = Path("/etc/ld.so.preload")
_COMPATIBLE_ALLOCATORS = re.compile("jemalloc|tcmalloc|mimalloc")
_SUBPAGE_METHODS = {
    _core.SubpageMethod.USERFAULTFD: "by userfaultfd",
    _core.SubpageMethod.GUARDS: "by guard markers, since userfaultfd is not available",
    _core.SubpageMethod.MAPPINGS: "by mappings, since no better method is available",
}
_MALLOC_TOOLS = re.compile(r"lib[ahlt]san|libhwasan|heaptrack|memray|tbbmalloc_proxy|hugetlbfs")


def check_installation() -> Finding:
    try:
        find_preload_library()
    except UsageError as error:
        return Finding.refusal("installation", error)
    return Finding.ok(
        "installation",
        f"ebbtide {ebbtide.__version__}, Python {platform.python_version()}, "
        f"{' '.join(platform.libc_ver())}, Linux {platform.release()} on {platform.machine()}",
    )


def check_limit(limits: MemoryLimits) -> Finding:
    if (cgroup := limits.cgroup) is None:
        return Finding.ok(
            "memory limit",
            f"no cgroup limit; {format_size(limits.available)} of the machine's "
            f"{format_size(limits.installed)} is available",
        )
    source = f"{format_size(cgroup.limit)}, from cgroup v{cgroup.version} {cgroup.directory}"
    if 2 * (taken := cgroup.unreclaimable_bytes()) > cgroup.limit:
        return Finding.warning(
            "memory limit",
            f"{source}, of which {format_size(taken)} is taken already",
            "end the cgroup's other processes, or delete its files in /dev/shm",
        )
    return Finding.ok("memory limit", source)


def check_cgroup(group: OwnGroup, limits: MemoryLimits, *, has_budget: bool) -> Finding:
    victims = "every process at once" if group.is_killed_together else "one process at a time"
    detail = f"out of memory, the kernel kills {victims}"
    if group.has_hidden_ancestors and limits.cgroup is None and not has_budget:
        return Finding.warning(
            "cgroup",
            f"a limit outside this container could not be seen from here; {detail}",
            "if the task or pod has a memory limit, give it as --budget",
        )
    return Finding.ok("cgroup", detail)


def check_process_locks(*, has_byte_locks: bool) -> Finding:
    how = (
        "on bytes of the ledger" if has_byte_locks else "on a file each, as bytes cannot be locked"
    )
    return Finding.ok("process locks", how)


def check_measurement(*, has_process_counters: bool, has_growth_timers: bool) -> Finding:
    if not has_process_counters:
        return Finding.warning(
            "measurement",
            "only the whole sandbox can be measured, so what its other processes gain counts "
            "against the budget; gVisor's own memory cannot be seen",
            "run one job in a sandbox, with a --budget at least 64 MiB below its limit",
        )
    if not has_growth_timers:
        return Finding.warning(
            "measurement",
            "timers would interrupt system calls, so a mapping that is filled late is seen late",
            "keep --budget below the memory limit if the job fills large shared mappings",
        )
    return Finding.ok("measurement", "by each process's counters, with a timer on each thread")


def check_huge_pages(mode_file: Path = _HUGE_PAGE_MODE, proc: Path = PROC) -> Finding:
    mode = re.search(r"\[(always|madvise)]", read_text(mode_file))
    if mode is None:
        remedy = f"as root on the host: echo madvise > {_HUGE_PAGE_MODE}"
    elif read_counter(proc / "self/status", "THP_enabled") == 0:
        remedy = "start the job from a shell or service that has not set PR_SET_THP_DISABLE"
    else:
        return Finding.ok("huge pages", f"on ({mode[1]})")
    return Finding.warning("huge pages", "off, so moving a page takes longer", remedy)


def check_subpages() -> Finding:
    method = _core.find_subpage_method(best_subpage_method())
    return Finding.ok("subpages", _SUBPAGE_METHODS[method])


def check_overcommit(proc: Path = PROC) -> Finding:
    if read_text(proc / "sys/vm/overcommit_memory").strip() != "2":
        return Finding.ok("overcommit", "allowed")
    return Finding.warning(
        "overcommit",
        "the kernel accounts strictly, and may refuse a mapping before the budget is reached",
        "keep --budget below CommitLimit in /proc/meminfo, or set vm.overcommit_memory to 0",
    )


def check_system_calls(*, are_trapped: bool) -> Finding:
    if are_trapped:
        return Finding.ok("system calls", "all can be seen, so small objects are paged too")
    return Finding.warning(
        "system calls",
        "not all can be seen, so Python's objects and other allocators' memory are not paged",
        "use x86-64 with Linux 5.11 or later, and no sandbox that refuses Syscall User Dispatch",
    )


def check_numa(nodes: Sequence[Node], chosen: int | None) -> Finding:
    listing = ", ".join(
        f"node {node.id} has {len(node.cpus)} CPUs and {format_size(node.total_bytes)}"
        for node in nodes
    )
    if chosen is not None:
        return Finding.ok("NUMA", f"{listing}; pages are bound to node {chosen}")
    hint = "; --numa NODE keeps the job's pages on one" if nodes[1:] else ""
    return Finding.ok("NUMA", listing + hint)


def check_allocators(
    environment: Mapping[str, str] = os.environ, system_preload: Path = _SYSTEM_PRELOAD
) -> list[Finding]:
    findings = []
    sources = {"LD_PRELOAD": environment.get("LD_PRELOAD", "")}
    sources[str(system_preload)] = read_text(system_preload)
    for source, entries in sources.items():
        for name in (Path(entry).name for entry in entries.replace(":", " ").split()):
            if _COMPATIBLE_ALLOCATORS.search(name):
                detail = f"{name} in {source} will serve the small blocks, and ebbtide the large"
                findings.append(Finding.ok("allocators", detail))
            elif _MALLOC_TOOLS.search(name):
                detail = f"{name} in {source} expects to see every allocation, and will not"
                findings.append(Finding.warning("allocators", detail, f"take it out of {source}"))
    pool = environment.get("ARROW_DEFAULT_MEMORY_POOL", "system")
    if pool != "system" and not pages_all_memory(environment):
        detail = f"Arrow is set to its own pool ({pool}), which cannot be paged"
        findings.append(Finding.warning("allocators", detail, "unset ARROW_DEFAULT_MEMORY_POOL"))
    return findings or [Finding.ok("allocators", "none competes")]

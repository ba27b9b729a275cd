"""Runs the checks in order, on the options that `run` would get."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ebbtide import _core
from ebbtide._base.console import Console, UsageError
from ebbtide._base.sizes import format_size
from ebbtide._doctor import disk, machine
from ebbtide._doctor.drivers import check_drivers
from ebbtide._doctor.finding import Finding
from ebbtide._doctor.round_trip import check_round_trip
from ebbtide._launcher.budget import choose_budget
from ebbtide._system import capabilities
from ebbtide._system.geometry import headroom_for
from ebbtide._system.limits import MemoryLimits, detect_limits, find_own_group
from ebbtide._system.numa_nodes import choose_numa_node, nodes
from ebbtide._system.spill_dir import choose_spill_dir, choose_spill_limit


@dataclass(frozen=True)
class Request:
    budget: str | None
    spill_dir: str | None
    spill_limit: str | None
    numa: int | None
    origin: Callable[[str], str]  # from an option's name to the flag or variable that set it


def run_checks(request: Request) -> Iterator[Finding]:
    yield machine.check_installation()
    limits = detect_limits()
    yield machine.check_limit(limits)
    if (group := find_own_group()) is not None:
        yield machine.check_cgroup(group, limits, has_budget=request.budget is not None)
    yield _check_budget(request, limits)
    yield machine.check_huge_pages()
    yield machine.check_overcommit()
    yield machine.check_system_calls(are_trapped=capabilities.can_trap_system_calls())
    yield machine.check_process_locks(has_byte_locks=capabilities.has_byte_locks())
    yield machine.check_measurement(
        has_process_counters=capabilities.has_process_counters(),
        has_growth_timers=capabilities.has_growth_timers(),
    )
    node = None
    try:
        node = choose_numa_node(request.numa, request.origin("numa"))
        yield machine.check_numa(nodes(), node)
    except UsageError as error:
        yield Finding.refusal("NUMA", error)
    yield from check_drivers()
    yield from machine.check_allocators()
    try:
        directory = choose_spill_dir(request.spill_dir, request.origin("spill_dir"))
        limit = choose_spill_limit(request.spill_limit, request.origin("spill_limit"), directory)
    except UsageError as error:
        yield Finding.refusal("spill directory", error)
        return
    yield disk.check_kind(directory)
    yield disk.check_space(directory, limit)
    yield disk.check_speed(directory)
    yield disk.check_compression(_core.codec_versions())
    yield machine.check_subpages()
    yield check_round_trip(directory, node)


def _check_budget(request: Request, limits: MemoryLimits) -> Finding:
    try:
        budget = choose_budget(request.budget, request.origin("budget"), limits, Console())
    except UsageError as error:
        return Finding.refusal("budget", error)
    source = "by default" if request.budget is None else f"from {request.origin('budget')}"
    headroom = format_size(headroom_for(budget))
    return Finding.ok("budget", f"{format_size(budget)}, {source}; {headroom} of it is headroom")

"""Turns what the user asked for into the job's budget."""

import resource
from typing import NamedTuple

from ebbtide._base.console import Console, UsageError
from ebbtide._base.procfs import PROC, read_meminfo, read_text
from ebbtide._base.sizes import MIB, format_size, parse_size
from ebbtide._system.geometry import max_frames
from ebbtide._system.limits import MemoryLimits
from ebbtide._system.nesting import enclosing_budget
from ebbtide._system.slurm import tasks_on_this_node

SMALLEST_BUDGET = 64 * MIB

_SPACE_LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)
_STRICT_OVERCOMMIT = "2"


class BudgetRange(NamedTuple):
    default: int  # a percentage is of this
    default_name: str
    ceiling: int
    ceiling_name: str


def budget_range(limits: MemoryLimits) -> BudgetRange:
    if limits.cgroup is not None:
        default = ceiling = limits.cgroup.limit
        default_name = ceiling_name = f"the memory limit of cgroup {limits.cgroup.directory}"
    else:
        default, default_name = limits.available, "the available memory"
        ceiling, ceiling_name = limits.installed, "the machine's memory"
    return BudgetRange(enclosing_budget() or default, default_name, ceiling, ceiling_name)


def default_budget(limits: MemoryLimits) -> tuple[int, str]:
    """The budget of a job that asks for none, and its name."""
    whole, name, _, _ = budget_range(limits)
    if enclosing_budget() is None and (tasks := tasks_on_this_node()) > 1:
        return whole // tasks, f"a part of {name} for each of Slurm's {tasks} tasks"
    return whole, name


def choose_budget(request: str | None, option: str, limits: MemoryLimits, console: Console) -> int:
    """`option` is the flag or variable that `request` came from."""
    if request is None:
        default, default_name = default_budget(limits)
        _require_room(default, default_name)
        return default
    default, _, ceiling, ceiling_name = budget_range(limits)
    budget = parse_budget(request, option, default)
    if budget <= ceiling:
        return budget
    _require_room(ceiling, ceiling_name)
    console.notice(
        f"budget lowered from {format_size(budget)} to {format_size(ceiling)}, {ceiling_name}"
    )
    return ceiling


def max_budget_for(budget: int, page_size: int) -> int:
    """How far a job that starts with this budget can be raised.

    The engine's tables are sized for it. They take no memory until they are used, but they do take
    addresses and file length, so a job whose use of those is limited gets none to spare.
    """
    limits = {resource.getrlimit(kind)[0] for kind in _SPACE_LIMITS}
    overcommit = read_text(PROC / "sys/vm/overcommit_memory").strip()
    if limits != {resource.RLIM_INFINITY} or overcommit == _STRICT_OVERCOMMIT:
        return budget
    return max(budget, min(read_meminfo().total, max_frames() * page_size))


def parse_budget(request: str, option: str, whole: int) -> int:
    try:
        budget = parse_size(request, whole=whole)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if budget < SMALLEST_BUDGET:
        remedy = f"give at least {SMALLEST_BUDGET // MIB}M"
        if request.strip().isdigit() and SMALLEST_BUDGET <= budget * MIB <= whole:
            remedy = f"a number without a unit is bytes, so did you mean {budget}M?"
        raise UsageError(
            f"{option}: {request!r} is too small: it is {format_size(budget)}, and the smallest "
            f"budget is {format_size(SMALLEST_BUDGET)}; {remedy}"
        )
    return budget


def _require_room(size: int, name: str) -> None:
    if size < SMALLEST_BUDGET:
        raise UsageError(
            f"{name} is {format_size(size)}, and the smallest budget is "
            f"{format_size(SMALLEST_BUDGET)}; give the job more memory"
        )

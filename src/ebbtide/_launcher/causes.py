"""Puts a breakdown of a job's memory into words, with a remedy for its largest part."""

from collections.abc import Mapping, Set

from ebbtide._base.sizes import MIB, format_size
from ebbtide._launcher.breakdown import KINDS, Breakdown, ProcessShare
from ebbtide._system.capabilities import pages_all_memory

_PROCESSES_NAMED = 3
_REMEDIES = {
    "paused": "continue that process",
    "shared": "share a file on disk, not one in /dev/shm",
    "stacks": "use fewer threads, or shallower recursion",
    "static": "import less",
    "outside": "stop the cgroup's other processes or empty its tmpfs",
}
_OWN_ALLOCATORS = {"polars": "polars", "duckdb": "DuckDB", "jemalloc": "jemalloc"}


def notable_kinds(breakdown: Breakdown) -> dict[str, int]:
    """From the largest. It leaves out those that can be moved, or are too small to matter."""
    least = max(MIB, breakdown.immovable_bytes // 16)
    falling = sorted(breakdown.immovable_kinds.items(), key=lambda item: -item[1])
    return {kind: size for kind, size in falling if size >= least}


def notable_processes(breakdown: Breakdown) -> list[ProcessShare]:
    return [each for each in breakdown.processes if each.immovable_bytes >= MIB]


def explain(
    breakdown: Breakdown, room: int, libraries: Set[str], environment: Mapping[str, str], last: str
) -> str:
    """`room` is what the job may hold, and `last` the remedy that works for any cause."""
    if not (kinds := notable_kinds(breakdown)) or not breakdown.processes:
        return f"No measurement shows what holds it; {last}"
    sizes = (f"{KINDS[kind]} ({format_size(size)})" for kind, size in kinds.items())
    text = f"What cannot be moved: {', '.join(sizes)}. "
    named = notable_processes(breakdown)[:_PROCESSES_NAMED]
    if len(named) > 1:
        shares = (f"{each.name} {each.pid} ({format_size(each.immovable_bytes)})" for each in named)
        text += f"Of {breakdown.process_count} processes, most is in {', '.join(shares)}. "
    is_explained = 2 * breakdown.immovable_bytes >= room
    if not is_explained:
        text += "That does not fill the budget, so memory grew between measurements. "
    largest = next(iter(kinds))
    remedy = _REMEDIES.get(largest)
    if (largest == "private" or not is_explained) and not pages_all_memory(environment):
        source, remedy = _unpaged_source(libraries, environment)
        text += f"This machine cannot page {source}. "
    if largest not in ("paused", "shared", "outside") and _fewer_would_fit(breakdown, room):
        remedy = "start fewer processes"
    advice = f"{remedy}, or {last}" if remedy and is_explained else last
    return f"{text}{advice[0].upper()}{advice[1:]}"


def _fewer_would_fit(breakdown: Breakdown, room: int) -> bool:
    """Whether a parent and one worker leave a quarter of the room for pages."""
    common = sum(breakdown.kinds[kind] for kind in ("launcher", "outside"))
    two = sum(each.immovable_bytes for each in breakdown.processes[:2])
    return len(notable_processes(breakdown)) > 2 and 4 * (common + two) <= 3 * room


def _unpaged_source(libraries: Set[str], environment: Mapping[str, str]) -> tuple[str, str | None]:
    """Their memory looks alike from outside, so this names every candidate that is loaded."""
    owners = [name for part, name in _OWN_ALLOCATORS.items() if _is_loaded(part, libraries)]
    remedy = None if owners else "keep bulk data in arrays"
    arrow_pool = environment.get("ARROW_DEFAULT_MEMORY_POOL")
    if _is_loaded("libarrow", libraries) and arrow_pool != "system":
        owners.append("Arrow")
        remedy = "unset ARROW_DEFAULT_MEMORY_POOL"
    own_memory = f", or the memory that {' or '.join(owners)} maps for itself" if owners else ""
    return f"Python's objects{own_memory}", remedy


def _is_loaded(part: str, libraries: Set[str]) -> bool:
    return any(part in library for library in libraries)

"""Turns a device's arguments into the sizes of its pages and tiers, and opens it."""

import os
import re
import shutil
from pathlib import Path

from ebbtide._base.console import UsageError
from ebbtide._base.errors import Error
from ebbtide._base.sizes import GIB, format_size
from ebbtide._core import HUGE_PAGE
from ebbtide._library.arguments import Size, to_bytes
from ebbtide._library.engine import Engine
from ebbtide._library.pressure import available_bytes
from ebbtide._system import geometry, numa_nodes
from ebbtide._system.nesting import enclosing_budget
from ebbtide._system.spill_dir import choose_spill_dir
from ebbtide._system.spill_file import buffers_direct_io, create_spill_file

_NAME = re.compile(r"(host|gmem)|(cuda|ascend)(?::([0-9]{1,6}))?")
_MIN_PAGES = 32
_LARGEST_PAGE = GIB
_DEFAULT_SPILL_LIMIT = 256 * GIB  # a device reserves addresses for twice what it can hold
_SPILL_DIR_VARIABLE = "EBBTIDE_SPILL_DIR"


def connect(name: str) -> Engine:
    if not isinstance(name, str):
        raise TypeError(f"a device's name must be a str like 'host', not {type(name).__name__}")
    match = _NAME.fullmatch(name)
    if match is None:
        raise Error(
            f"there is no device {name!r}; the names are 'host', 'gmem', 'cuda:N', 'ascend:N'"
        )
    if match[1]:
        return Engine(name, name, 0)
    index = int(match[3] or 0)
    return Engine(f"{match[2]}:{index}", match[2], index)


def open_engine(
    engine: Engine,
    *,
    budget: Size | None,
    host_cache: Size,
    spill_dir: str | os.PathLike[str] | None,
    spill_limit: Size | None,
    node: int | None,
    page_size: Size | None,
    growth_unit: Size,
    persistent_growth_unit: Size | None,
    strict: bool,
) -> None:
    node = numa_nodes.ANY_NODE if node is None else node
    if node != numa_nodes.ANY_NODE and not engine.host_addressable:
        raise ValueError(f"numa applies to host memory, not to {engine.name!r}")
    bound = numa_nodes.check_node(node)
    budget = _budget(engine, budget, bound)
    engine.page_size = page = _page_size(engine, page_size, budget)
    units = [
        to_bytes(growth_unit if unit is None else unit, "a growth unit")
        for unit in (growth_unit, persistent_growth_unit)
    ]
    if 0 in units:
        raise ValueError("a growth unit must not be 0")
    cache = to_bytes(host_cache, "host_cache", whole=available_bytes())
    slots = _spill_slots(engine, spill_dir, spill_limit)
    is_buffered = engine.spill_dir is not None and buffers_direct_io(engine.spill_dir)
    try:
        with create_spill_file(engine.spill_dir) if slots else open(os.devnull, "rb") as spill:
            engine.open(
                budget=budget,
                page_size=page,
                host_cache=cache,
                spill_bytes=slots * page,
                spill_path=f"/proc/self/fd/{spill.fileno()}",
                direct_io_is_buffered=is_buffered,
                growth_unit=units[0],
                persistent_growth_unit=units[1],
                numa_node=bound,
                strict=strict,
            )
    except OSError as error:
        raise Error(f"cannot make a spill file in {str(engine.spill_dir)!r}: {error}") from None
    engine.is_open = True


def _budget(engine: Engine, request: Size | None, node: int) -> int:
    available = available_bytes() if engine.host_addressable else engine.free_bytes
    if engine.host_addressable and (job := enclosing_budget()):
        available = min(available, job // 2)  # the job cannot page what a device holds
    if node >= 0:
        available = min(available, next(n.total_bytes for n in numa_nodes.nodes() if n.id == node))
    if request is None:
        return available * 15 // 16
    budget = to_bytes(request, "budget", whole=available)
    if budget > engine.installed_bytes and not engine.host_addressable:
        raise Error(
            f"the budget is {format_size(budget)}, but {engine.name!r} has only "
            f"{format_size(engine.installed_bytes)}, with {format_size(available)} free"
        )
    return min(budget, max(engine.installed_bytes, 1024 * GIB))


def _page_size(engine: Engine, request: Size | None, budget: int) -> int:
    smallest = engine.smallest_page_size
    if engine.host_addressable:
        # The kernel limits the number of mappings, and so of frames.
        scale = max(HUGE_PAGE // smallest, 1)
        smallest = geometry.page_size_for(budget * scale) // scale
    if request is None:
        page = max(engine.page_size, smallest)
        while page > smallest and budget // page < _MIN_PAGES:
            page //= 2
    else:
        page = to_bytes(request, "page_size")
        if page.bit_count() != 1 or not smallest <= page <= _LARGEST_PAGE:
            raise ValueError(
                f"page_size must be a power of two from {format_size(smallest)} to 1 GiB for this "
                f"device and budget, and is {page:,}"
            )
    if budget < page:
        raise ValueError(f"the budget is {budget:,} bytes, less than a page of {format_size(page)}")
    return page


def _spill_slots(engine: Engine, request: str | os.PathLike[str] | None, limit: Size | None) -> int:
    if limit is not None and to_bytes(limit, "spill_limit", whole=GIB) == 0:
        return 0
    option, path = "spill_dir", None if request is None else os.fspath(request)
    if path is None and os.environ.get(_SPILL_DIR_VARIABLE):
        option, path = _SPILL_DIR_VARIABLE, os.environ[_SPILL_DIR_VARIABLE]
    try:
        engine.spill_dir = choose_spill_dir(path, option)
    except UsageError as error:
        why = str(error).replace("--spill-dir", "spill_dir")
        if path is not None or limit is not None:
            raise Error(why) from None
        # A device that fits in its budget has no need of a disk.
        engine.spill_remedy = f"give it a disk ({why})"
        return 0
    return _slots_in(engine.spill_dir, limit, engine.page_size)


def _slots_in(directory: Path, limit: Size | None, page: int) -> int:
    disk = shutil.disk_usage(directory)
    if limit is not None:
        max_bytes = to_bytes(limit, "spill_limit", whole=disk.free)
    else:  # some network file systems do not know their size
        max_bytes = min(disk.free, _DEFAULT_SPILL_LIMIT) if disk.total else _DEFAULT_SPILL_LIMIT
    return geometry.slots_for(directory, max_bytes, page)

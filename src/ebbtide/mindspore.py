"""MindSpore on Ascend: ebbtide as the source of a memory pool."""

import importlib
from contextlib import AbstractContextManager

from ebbtide._base.errors import Error
from ebbtide._base.totals import Stats
from ebbtide._frameworks.registry import ENTRY_POINTS, devices
from ebbtide._library.arguments import Size

__all__ = ["pooled", "stats"]


def pooled(budget: Size | None = None) -> AbstractContextManager[None]:
    """A block in which MindSpore takes new device memory from ebbtide. Nothing is offloaded."""
    mindspore = importlib.import_module("mindspore")
    runtime = getattr(mindspore, "runtime", None)
    if runtime is None or not hasattr(runtime, "PluggableAllocator"):
        raise Error(
            f"MindSpore {mindspore.__version__} has no mindspore.runtime.PluggableAllocator; "
            "use 2.7.1 or later"
        )
    devices.configure("ascend", budget=budget)
    # This makes MindSpore start the driver, since only the first to do so can configure it.
    runtime.current_stream()
    # Now, since MindSpore allocates on threads of its own, and under its locks.
    devices.open(mindspore.get_context("device_id"))
    pool = runtime.MemPool(runtime.PluggableAllocator(*ENTRY_POINTS))
    block: AbstractContextManager[None] = runtime.use_mem_pool(pool)
    return block


def stats(device: int = 0) -> Stats:
    return devices.stats(device)

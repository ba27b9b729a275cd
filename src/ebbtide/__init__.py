"""A tensor memory manager: a program runs in the memory it has, not the memory it asks for.

PYTEST_DONT_REWRITE
"""
# That word keeps pytest from warning if this package was imported before it loads the plug-in.

__version__ = "0.1.0"

# Names load on first use: the launcher imports this package, and its memory counts against the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebbtide import cupy as cupy
    from ebbtide import export as export
    from ebbtide import job as job
    from ebbtide import mindspore as mindspore
    from ebbtide import numa as numa
    from ebbtide import numpy as numpy
    from ebbtide import torch as torch
    from ebbtide._base.errors import AlreadyAllocated, Closed, Error, NotAllocated, OutOfMemory
    from ebbtide._base.totals import Holder, Stats
    from ebbtide._library.buffer import Buffer
    from ebbtide._library.buffer_map import BufferMap
    from ebbtide._library.c_api import c_api_dir
    from ebbtide._library.device import Device, Pin
    from ebbtide._library.schedule import Schedule, Step
    from ebbtide._library.schedule_replay import Replay
    from ebbtide._library.streams import Event, Stream
    from ebbtide._restart.ensure import ensure

__all__ = [
    "AlreadyAllocated",
    "Buffer",
    "BufferMap",
    "Closed",
    "Device",
    "Error",
    "Event",
    "Holder",
    "NotAllocated",
    "OutOfMemory",
    "Pin",
    "Replay",
    "Schedule",
    "Stats",
    "Step",
    "Stream",
    "__version__",
    "c_api_dir",
    "ensure",
]

_DEFINING_MODULES = {
    "AlreadyAllocated": "_base.errors",
    "Buffer": "_library.buffer",
    "BufferMap": "_library.buffer_map",
    "Closed": "_base.errors",
    "Device": "_library.device",
    "Error": "_base.errors",
    "Event": "_library.streams",
    "Holder": "_base.totals",
    "NotAllocated": "_base.errors",
    "OutOfMemory": "_base.errors",
    "Pin": "_library.device",
    "Replay": "_library.schedule_replay",
    "Schedule": "_library.schedule",
    "Stats": "_base.totals",
    "Step": "_library.schedule",
    "Stream": "_library.streams",
    "c_api_dir": "_library.c_api",
    "ensure": "_restart.ensure",
    "load_ipython_extension": "_notebook.magic",  # for `%load_ext ebbtide`
}
_PUBLIC_MODULES = ("cupy", "export", "job", "mindspore", "numa", "numpy", "torch")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _PUBLIC_MODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _DEFINING_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(
            import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        # Tools load each name that is listed, so the modules that need a framework are left out.
        return [*__all__, "job", "numa", "numpy"]


del TYPE_CHECKING

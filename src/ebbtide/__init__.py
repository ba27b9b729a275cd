"""A tensor memory manager: a program runs in the memory it has, not the memory it asks for."""

__version__ = "0.1.0"

# Names load on first use: the launcher imports this package, and its memory counts against the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ebbtide import cupy as cupy
    from ebbtide import export as export
    from ebbtide import mindspore as mindspore
    from ebbtide import numa as numa
    from ebbtide import numpy as numpy
    from ebbtide import torch as torch
    from ebbtide._buffer import Buffer
    from ebbtide._buffer_map import BufferMap
    from ebbtide._errors import AlreadyAllocated, Closed, Error, NotAllocated, OutOfMemory
    from ebbtide._manager import Device, Pin
    from ebbtide._schedule import Schedule, Step
    from ebbtide._schedule_replay import Replay
    from ebbtide._streams import Event, Stream
    from ebbtide._totals import Holder, Stats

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
]

_HOMES = {
    "AlreadyAllocated": "_errors",
    "Buffer": "_buffer",
    "BufferMap": "_buffer_map",
    "Closed": "_errors",
    "Device": "_manager",
    "Error": "_errors",
    "Event": "_streams",
    "Holder": "_totals",
    "NotAllocated": "_errors",
    "OutOfMemory": "_errors",
    "Pin": "_manager",
    "Replay": "_schedule_replay",
    "Schedule": "_schedule",
    "Stats": "_totals",
    "Step": "_schedule",
    "Stream": "_streams",
}
_SUBMODULES = ("cupy", "export", "mindspore", "numa", "numpy", "torch")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [
            *__all__,
            "numa",
            "numpy",
        ]  # tools load what is listed, and the rest need frameworks


del TYPE_CHECKING

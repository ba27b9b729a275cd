"""PyTorch on CUDA or Ascend: ebbtide as its allocator, and automatic offload."""

import contextlib
import gc
import os
import warnings
from collections.abc import Iterator

import torch

from ebbtide._base.errors import Error
from ebbtide._base.sizes import GIB, TIB
from ebbtide._base.totals import Stats
from ebbtide._frameworks.registry import devices
from ebbtide._frameworks.torch.mode import PinningMode
from ebbtide._frameworks.torch.operators import add_storages
from ebbtide._frameworks.torch.runtime import runtime
from ebbtide._library.arguments import Size, to_bytes
from ebbtide._library.pressure import available_bytes

__all__ = ["install", "offload", "stats"]

_LARGEST_DEFAULT_CACHE = 16 * GIB

# The mode and its guards. They outlast a block whose tensors do not all fit on their devices.
_pinning: contextlib.ExitStack | None = None
_is_in_block = False


def install(budget: Size | None = None) -> None:
    """Makes ebbtide the allocator of every device, for the rest of the process.

    Call it before the first use of a device. `budget` is for each one; the default is nearly all
    that it has free. Nothing is offloaded outside `offload`.
    """
    devices.configure(runtime().kind, budget=budget)
    runtime().plug_in()


@contextlib.contextmanager
def offload(
    budget: Size,
    *,
    host_cache: Size | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    page_size: Size | None = None,
) -> Iterator[None]:
    """Keeps each device's tensors within `budget`, by offloading those that no operator is using.

    They go to `host_cache` bytes of page-locked host memory, and then to a file in `spill_dir`.
    They move in pages of `page_size` bytes; by default a larger budget gets larger pages.
    Enter it before the first use of a device, unless `install` or another block has come first.
    When the block ends, the tensors that are still alive return to their devices.
    """
    global _is_in_block
    if _is_in_block:
        raise Error("ebbtide.torch.offload() is active already, and blocks cannot be nested")
    if to_bytes(budget, "budget", whole=TIB) == 0:
        raise ValueError("budget must not be 0")
    if page_size is not None and to_bytes(page_size, "page_size").bit_count() != 1:
        raise ValueError(f"page_size must be a power of two, and is {page_size!r}")
    if host_cache is None and not devices.is_chosen("host_cache"):
        host_cache = min(available_bytes() // 4, _LARGEST_DEFAULT_CACHE)
    devices.configure(
        runtime().kind, host_cache=host_cache, spill_dir=spill_dir, page_size=page_size
    )
    runtime().plug_in()
    _is_in_block = True
    try:
        _start_pinning()
        devices.start_offloading(budget, _live_storages() if devices.opened else [])
        yield
    finally:
        _is_in_block = False
        _stop_pinning()


def stats(device: int = 0) -> Stats:
    """What `torch.cuda.memory_stats` cannot say: how much is resident, and where the rest is."""
    if not devices.opened:
        runtime().start()
    return devices.stats(device)


def _start_pinning() -> None:
    global _pinning
    from ebbtide._frameworks.torch.guards import guarded  # takes seconds to load

    if _pinning is None:
        mode = PinningMode(devices, runtime().current_stream)
        with contextlib.ExitStack() as stack:
            stack.enter_context(guarded(mode))
            stack.enter_context(mode)
            _pinning = stack.pop_all()


def _stop_pinning() -> None:
    global _pinning
    if not devices.stop_offloading():
        warnings.warn(
            "the live tensors do not fit on their device, so ebbtide goes on offloading them "
            "after the block, with the whole device as its budget",
            RuntimeWarning,
            stacklevel=4,
        )
    elif _pinning is not None:
        _pinning.close()
        _pinning = None


def _live_storages() -> list[int]:
    addresses: list[int] = []
    for candidate in gc.get_objects():
        if type(candidate) in (torch.Tensor, torch.nn.Parameter):
            add_storages([candidate, candidate.grad if candidate.is_leaf else None], addresses)
    return addresses

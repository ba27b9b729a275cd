"""Answers PyTorch's questions about device memory.

With an allocator other than its own, PyTorch for CUDA raises an error when it is asked for
statistics, and torch_npu returns an undefined value. Both count memory as free that is outside the
budget. Loaders such as transformers' ask these questions to decide where a model goes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ebbtide._frameworks.registry import devices

_POOLS = ("all", "small_pool", "large_pool")
_POOLED_FIGURES = (
    *("allocated_bytes", "requested_bytes", "active_bytes", "reserved_bytes"),
    *("inactive_split_bytes", "allocation", "active", "segment", "inactive_split"),
)
_PLAIN_FIGURES = ("oversize_allocations", "oversize_segments")
_COUNTERS = (
    *("num_alloc_retries", "num_ooms", "max_split_size"),
    *("num_sync_all_streams", "num_device_alloc", "num_device_free"),
)


def answer_memory_queries(module: Any, native: Any, prefix: str) -> None:
    """`module` is like `torch.cuda`, and calls functions in `native` that start with `prefix`."""
    setattr(native, f"{prefix}memoryStats", _statistics)
    setattr(native, f"{prefix}resetPeakMemoryStats", _reset_peaks)
    setattr(native, f"{prefix}resetAccumulatedMemoryStats", lambda index: None)
    module.mem_get_info = module.memory.mem_get_info = _within_budget(module.mem_get_info, module)

    # torch.accelerator has the same questions, in newer releases.
    generic = vars(torch._C)
    if "_accelerator_getDeviceStats" in generic:
        generic["_accelerator_getDeviceStats"] = _statistics
        generic["_accelerator_resetPeakStats"] = _reset_peaks
        generic["_accelerator_resetAccumulatedStats"] = lambda index: None
    if original := generic.get("_accelerator_getMemoryInfo"):
        generic["_accelerator_getMemoryInfo"] = _within_budget(original, module)


def _statistics(index: int) -> dict[str, Any]:
    """Has every key of PyTorch's, with 0 for what ebbtide does not count."""
    figures: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
    figures |= {name: _figure() for name in _PLAIN_FIGURES}
    figures |= {name: {pool: _figure() for pool in _POOLS} for name in _POOLED_FIGURES}
    if (entry := devices.find(index)) is None:
        return figures
    stats = entry.device.stats()
    for name in "allocated_bytes", "requested_bytes", "active_bytes":
        figures[name]["all"] = _figure(stats.used_bytes, stats.peak_used_bytes)
    # Callers subtract the allocated bytes from these, so offloaded tensors count in both.
    figures["reserved_bytes"]["all"] = _figure(
        max(stats.resident_bytes, stats.used_bytes),
        max(stats.peak_resident_bytes, stats.peak_used_bytes),
    )
    for name in "allocation", "active":
        figures[name]["all"] = _figure(stats.blocks)
    return figures


def _figure(current: int = 0, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": 0, "freed": 0}


def _reset_peaks(index: int) -> None:
    if (entry := devices.find(index)) is not None:
        entry.device.reset_peaks()


def _within_budget(
    original: Callable[[Any], tuple[int, int]], module: Any
) -> Callable[[Any], tuple[int, int]]:
    @functools.wraps(original)
    def free_and_total(device: Any = None) -> tuple[int, int]:
        free, total = original(device)
        entry = devices.open(_index_of(device, module))
        stats = entry.device.stats()
        reserved = max(stats.resident_bytes, stats.used_bytes)
        if devices.offload_budget is None:
            return max(min(free, stats.budget_bytes - reserved), 0), total
        room = stats.budget_bytes + entry.host_cache_bytes
        return max(room - reserved, 0), max(total, room)

    return free_and_total


def _index_of(device: Any, module: Any) -> int:
    if isinstance(device, (str, torch.device)):
        device = torch.device(device).index
    index: int = module.current_device() if device is None else getattr(device, "idx", device)
    return index

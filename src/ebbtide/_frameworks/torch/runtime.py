"""Where PyTorch for CUDA and torch_npu differ, and how each takes an allocator."""

import ctypes
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ebbtide import _plugins
from ebbtide._base.errors import Error
from ebbtide._frameworks.registry import ENTRY_POINTS
from ebbtide._frameworks.torch.memory_queries import answer_memory_queries


class Runtime:
    def __init__(self, kind: str, module: Any) -> None:
        self.kind = kind
        self._module = module
        self._allocator: object = None
        self.current_stream: Callable[[int], int]
        if kind == "cuda":
            self.current_stream = torch._C._cuda_getCurrentRawStream
            self._pluggable, self._graph = module.memory.CUDAPluggableAllocator, module.CUDAGraph
            self._record_stream = "ebbtide_record_stream"
            self._native, self._prefix = torch._C, "_cuda_"
        else:
            self.current_stream = lambda index: module.current_stream(index).npu_stream
            self._pluggable = module.memory.NPUPluggableAllocator
            self._graph = getattr(module, "NPUGraph", None)
            self._record_stream = "ebbtide_record_unknown_stream"
            self._native, self._prefix = importlib.import_module("torch_npu")._C, "_npu_"

    def start(self) -> None:
        """Call this before opening a device: only the first to start a driver can configure it."""
        if self._allocator is not None:
            self._module.init()

    def plug_in(self) -> None:
        if self._allocator is not None:
            return
        allocator = self._pluggable(*ENTRY_POINTS)
        hooks = allocator.allocator()
        hooks.set_record_stream_fn(_address_of(self._record_stream))
        hooks.set_reset_fn(_address_of("ebbtide_empty_cache"))
        try:
            self._module.memory.change_current_allocator(allocator)
        except RuntimeError as error:
            raise Error(
                f"PyTorch keeps the allocator that it starts with ({error}); call "
                "ebbtide.torch.install() before anything uses the device"
            ) from None
        self._allocator = allocator
        _plugins.find_torch_out_of_memory()
        answer_memory_queries(self._module, self._native, self._prefix)
        if self._graph is not None:
            self._graph.capture_begin = _refuse_capture


@functools.cache
def runtime() -> Runtime:
    if torch.cuda.is_available() and torch.version.cuda is not None:
        return Runtime("cuda", torch.cuda)
    npu = getattr(torch, "npu", None)
    if npu is None or not npu.is_available():
        raise Error(
            "PyTorch finds no CUDA device (libcuda.so.1) and no Ascend device (libascendcl.so, "
            "with torch_npu). For a job on the CPU, use: ebbtide run --budget SIZE script.py"
        )
    # Kernels that wait in its queue are not yet on their stream, so no event would cover them.
    if os.environ.get("TASK_QUEUE_ENABLE") != "0":
        raise Error("ebbtide cannot follow torch_npu's task queue; start with TASK_QUEUE_ENABLE=0")
    return Runtime("ascend", npu)


def _address_of(symbol: str) -> int | None:
    return ctypes.cast(ctypes.CDLL(ENTRY_POINTS[0])[symbol], ctypes.c_void_p).value


def _refuse_capture(*_: object, **__: object) -> NoReturn:
    raise Error(
        "ebbtide cannot cover CUDA or NPU graphs: a replay would use memory that has been freed "
        "or offloaded. Run without capturing one."
    )

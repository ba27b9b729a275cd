"""Lets PyTorch's build for the CPU stand in for one with a device.

The stand-in takes the place of PyTorch's C++ pluggable allocator, and puts CPU tensors in a fake
device's memory. Each has pages of its own, which leave their addresses as soon as their last pin
ends, so any touch outside a pin is a segmentation fault. Load the `Framework` before this module.
"""

import functools
import os
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import ebbtide.torch
from ebbtide._frameworks import registry
from ebbtide._frameworks.torch.mode import PinningMode
from ebbtide._frameworks.torch.runtime import runtime
from support import GIB
from support.accelerators import Fake

# What a pluggable allocator refuses, unless something takes these over.
STATISTICS = ("memoryStats", "resetPeakMemoryStats", "resetAccumulatedMemoryStats")


def stand_in(kind, driver, framework, *, page, capacity):
    torch.set_num_threads(1)
    fake = Fake(driver, host_runs_kernels=1, granularity=page, capacity=capacity)
    framework.is_npu = kind == "ascend"
    framework.library.framework_set_page(page, 32 if framework.is_npu else 0)
    _replace_cuda(fake, framework)
    if kind == "cuda":
        with mock.patch("torch.cuda.is_available"), mock.patch("torch.version.cuda", "13.0"):
            runtime()
    else:
        _add_npu(fake)

    registry.Device = functools.partial(ebbtide.Device, page_size=page, _strict=True)
    end = PinningMode._end

    def end_at_once(*arguments):
        end(*arguments)
        for entry in registry.devices.opened:
            entry.device.synchronize()

    PinningMode._end = end_at_once
    return fake


def accept_cuda_as_a_device():
    """Makes a program that names "cuda" run on the stand-in, in all its threads."""
    import accelerate.utils.modeling
    import safetensors.torch

    accelerate.utils.modeling.get_torch_accelerator_backend = lambda: ("cuda", torch.cuda)
    # It copies a tensor to the host unless that says that it is there, as all do here.
    to_array = safetensors.torch._to_ndarray
    safetensors.torch._to_ndarray = lambda tensor: to_array(tensor.cpu())

    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_in_mode(thread):
        with _CudaIsTheCpu():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode
    _CudaIsTheCpu().__enter__()


def _replace_cuda(fake, framework):
    def pluggable(allocate, free):
        framework.functions = allocate, free
        return framework

    def change_allocator(chosen):
        chosen.plug(*chosen.functions)
        for name in STATISTICS:
            setattr(torch._C, f"_cuda_{name}", _refuse_statistics)

    def free_and_total(index):
        return fake["capacity"] - fake["bytes"], fake["capacity"] + 2 * GIB

    for name in STATISTICS:
        setattr(torch._C, f"_cuda_{name}", lambda index: {})
    torch._C._cuda_customAllocator = pluggable
    torch._C._cuda_changeCurrentAllocator = change_allocator
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_emptyCache = framework.empty_cache
    torch.cuda.init = torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(name="a stand-in")
    torch.cuda.cudart = lambda: SimpleNamespace(cudaMemGetInfo=free_and_total)
    torch.cuda.memory.is_initialized = lambda: True
    torch.cuda.memory._get_device_index = lambda device, optional=False: 0


def _refuse_statistics(index):
    raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")


def _add_npu(fake):
    """torch_npu's Python side is a renamed copy of CUDA's."""
    native = SimpleNamespace(**{f"_npu_{name}": _refuse_statistics for name in STATISTICS})
    sys.modules["torch_npu"] = SimpleNamespace(_C=native)
    torch.npu = SimpleNamespace(
        is_available=lambda: True,
        init=lambda: fake.library.aclInit(b"acl.json"),
        current_device=lambda: 0,
        current_stream=lambda index: SimpleNamespace(npu_stream=0),
        mem_get_info=torch.cuda.mem_get_info,
        memory=SimpleNamespace(
            NPUPluggableAllocator=torch.cuda.memory.CUDAPluggableAllocator,
            change_current_allocator=torch.cuda.memory.change_current_allocator,
        ),
    )
    os.environ.pop("TASK_QUEUE_ENABLE", None)
    with pytest.raises(ebbtide.Error, match="TASK_QUEUE_ENABLE=0"):
        ebbtide.torch.install()
    os.environ["TASK_QUEUE_ENABLE"] = "0"


class _CudaIsTheCpu(TorchFunctionMode):
    """A tensor is on the host if PyTorch did not allocate it, and so cannot resize it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.device:
            return function("cuda", *args) if type(args[0]) is int else function(*args, **kwargs)
        if function is torch.Tensor.cpu:
            return _on_the_host(args[0])
        if function is torch.Tensor.tolist:  # which copies a device's tensor to the host first
            return function(_on_the_host(args[0]))
        if function is torch.Tensor.cuda:
            return _on_the_device(args[0])
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            place = int(function is torch.Tensor.to)
            if len(args) > place and _is_cuda(args[place]):
                args = (*map(_on_the_device, args[:place]), "cpu", *args[place + 1 :])
            elif place and _is_cuda(kwargs.get("device")):
                args = (_on_the_device(args[0]), *args[1:])
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def _is_cuda(device):
    return type(device) is int or (
        isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    )


def _on_the_device(tensor):
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def _on_the_host(tensor):
    memory = torch.frombuffer(bytearray(tensor.nbytes + 16), dtype=tensor.dtype)
    return memory[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())

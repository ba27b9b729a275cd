"""Covers or refuses each way of reaching device memory that bypasses PyTorch's operators."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo import eval_frame
from torch.utils import _python_dispatch

from ebbtide._base.errors import Error
from ebbtide._frameworks.torch.known_callers import only_compares_addresses
from ebbtide._frameworks.torch.mode import PinningMode

_Function = Callable[..., Any]

# Printing switches dispatch modes off, and so does torch.tensor() for a list of tensors.
_READERS = ("__repr__", "__float__", "__int__", "__index__", "__bool__", "__complex__")
# These launch kernels of their own, and exist only in builds for CUDA.
_LAUNCHERS = re.compile(
    r"_cuda_jiterator_|_nccl_(reduce|all_|broadcast)|_broadcast(_coalesced|_out)?$"
)
# These reveal a tensor's address. Triton's launcher and __cuda_array_interface__ call the first.
_ADDRESS_GETTERS = (
    (torch.Tensor, "data_ptr"),
    (torch.Tensor, "const_data_ptr"),
    (torch.Tensor, "__dlpack__"),
    (torch, "to_dlpack"),
    (torch.utils.dlpack, "to_dlpack"),
)
_asking = threading.local()  # holds the tensor whose address the thread is asking for


@contextlib.contextmanager
def guarded(mode: PinningMode) -> Iterator[None]:
    def reader(original: _Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with mode.reading(tensor):
            return original(tensor, *args, **kwargs)

    def exposer(original: _Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        # A function mode makes the same call again, from a frame of its own.
        if getattr(_asking, "tensor", None) is tensor:
            return original(tensor, *args, **kwargs)
        if not only_compares_addresses(sys._getframe(1).f_back):  # which skips _wrapped()'s
            mode.expose(tensor)
        _asking.tensor = tensor
        try:
            return original(tensor, *args, **kwargs)
        finally:
            _asking.tensor = None

    def start(original: _Function, thread: threading.Thread) -> None:
        vars(thread)["run"] = functools.partial(_run_in_mode, mode, thread.run)
        original(thread)

    with contextlib.ExitStack() as stack:
        for name in _READERS:
            stack.enter_context(_wrapped(torch.Tensor, name, reader))
        stack.enter_context(_wrapped(torch.UntypedStorage, "resize_", reader))
        for name in filter(_LAUNCHERS.match, dir(torch._C)):
            stack.enter_context(_wrapped(torch._C, name, _refuse_launching))
        for owner, name in _ADDRESS_GETTERS:
            if hasattr(owner, name):
                stack.enter_context(_wrapped(owner, name, exposer))
        stack.enter_context(_wrapped(threading.Thread, "start", start))
        # Releases without this hook run compiled functions eagerly under a dispatch mode.
        if hasattr(eval_frame, "_callback_from_stance"):
            stack.enter_context(_wrapped(eval_frame, "_callback_from_stance", _refuse_compiling))
        # TorchScript's fused kernels bypass the dispatcher.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield


def _run_in_mode(mode: PinningMode, run: Callable[[], None]) -> None:
    """Enters the mode on a new thread, since each thread has its own dispatch modes.

    `with mode` would also change PyTorch's global flags.
    """
    del threading.current_thread().run
    _python_dispatch._push_mode(mode)
    try:
        run()
    finally:
        _python_dispatch._pop_mode()


def _refuse_launching(original: _Function, *_: object) -> NoReturn:
    raise Error(
        f"ebbtide.torch.offload() cannot cover {original.__name__}, whose kernels use memory "
        "without saying so. Run it outside the block."
    )


def _refuse_compiling(original: _Function, callback: object) -> Any:
    callback = original(callback)
    if callback not in (None, False):
        raise Error(
            "ebbtide.torch.offload() cannot cover torch.compile: compiled kernels use memory "
            "without saying so. Run the model eagerly, as with "
            'torch.compiler.set_stance("force_eager").'
        )
    return callback


@contextlib.contextmanager
def _wrapped(owner: object, name: str, wrapper: _Function) -> Iterator[None]:
    """Redirects calls of `owner.name` to `wrapper`, with the original as the first argument."""
    original = getattr(owner, name)
    is_own = name in vars(owner)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)

"""PyTorch's tensors as bytes, and bytes as tensors. It never imports PyTorch before the caller."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


def is_tensor(candidate: object) -> "TypeGuard[torch.Tensor]":
    return isinstance(candidate, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor_dtype(candidate: object) -> "TypeGuard[torch.dtype]":
    return isinstance(candidate, getattr(sys.modules.get("torch"), "dtype", ()))


def bytes_of_tensor(tensor: "torch.Tensor", what: str) -> NDArray[Any]:
    """Goes through uint8, since NumPy lacks some of PyTorch's dtypes."""
    import torch

    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, not in host memory; move it with .cpu()")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{what} is sparse, quantized or nested; give its dense tensors instead")
    if not tensor.is_contiguous():
        raise ValueError(f"{what} is not C-contiguous; copy it with .contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"{what} is lazily conjugated or negated, so its bytes are not its values; copy it "
            "with .resolve_conj().resolve_neg()"
        )
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    if address_of_tensor(tensor) == 0:
        raise TypeError(f"{what} is a {type(tensor).__name__}, which has no memory of its own")
    return np.from_dlpack(tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8))


def address_of_tensor(tensor: "torch.Tensor") -> int:
    """Returns 0 unless it has bytes of its own in host memory."""
    try:
        is_real = tensor.is_cpu and tensor.untyped_storage().device.type == "cpu"
        return tensor.data_ptr() if is_real else 0
    except RuntimeError:  # a sparse tensor, or a wrapper around others
        return 0


def tensor_over(memory: Any, dtype: "torch.dtype", shape: tuple[int, ...]) -> "torch.Tensor":
    """`memory` is an array of bytes, or else exports them through DLPack."""
    import torch

    if isinstance(memory, np.ndarray):
        whole = torch.from_numpy(memory)
    else:
        whole = torch.utils.dlpack.from_dlpack(memory)
    return whole.new_empty(shape, dtype=dtype) if 0 in shape else whole.view(dtype).view(shape)

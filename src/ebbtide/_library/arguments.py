"""Checks what the library's callers pass: sizes, labels and host memory."""

import functools
import operator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ebbtide import _device
from ebbtide._base.sizes import parse_size
from ebbtide._library.tensors import bytes_of_tensor, is_tensor

Size = SupportsIndex | str
Bytes = NDArray[np.uint8]

# Larger sizes are cut down to this, which no device can hold either.
_LARGEST_SIZE = 1 << 62


def to_bytes(size: Size, what: str = "size", *, whole: int | None = None) -> int:
    """Parses a size. A percentage is of `whole`, and is refused without one."""
    if not isinstance(size, str):
        return min(to_count(size, what, "a number of bytes, or text like '64MiB'"), _LARGEST_SIZE)
    if whole is None and "%" in size:
        raise ValueError(f"{what} cannot be a percentage; write {size!r} in bytes, like '64MiB'")
    try:
        return _parse(size, whole or 0)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def to_count(number: SupportsIndex, what: str, kind: str = "an integer") -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{what} must be {kind}, not {type(number).__name__}")
    count = operator.index(number)
    if count < 0:
        raise ValueError(f"{what} must not be negative, and is {count}")
    return count


def check_labels(name: object, tag: object) -> None:
    for what, label in ("name", name), ("tag", tag):
        if not isinstance(label, str):
            raise TypeError(f"{what} must be a str, not {type(label).__name__}")


def host_bytes(memory: Any, what: str) -> Bytes:
    """The bytes of an array, a tensor or a bytes-like object, which the result keeps alive."""
    if isinstance(memory, _device.Handle):
        raise TypeError(f"{what} must be host memory, not a Buffer")
    if isinstance(memory, np.ndarray):
        array = np.asarray(memory)
    elif is_tensor(memory):
        array = bytes_of_tensor(memory, what)
    elif hasattr(memory, "__dlpack__"):
        array = np.from_dlpack(memory)
    else:
        try:
            view = memoryview(memory)
        except TypeError:
            kind = type(memory).__name__
            raise TypeError(f"{what} must be an array or a bytes-like object, not {kind}") from None
        array = np.asarray(view)
    if array.dtype.hasobject:
        raise TypeError(f"{what} holds Python objects, which cannot be moved as bytes")
    if not array.flags.c_contiguous:
        raise ValueError(f"{what} is not C-contiguous; copy it with numpy.ascontiguousarray")
    return array.reshape(-1).view(np.uint8)


def address_of(array: Bytes) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


@functools.lru_cache(maxsize=256)
def _parse(text: str, whole: int) -> int:
    return 0 if text == "0" else parse_size(text, whole=whole)

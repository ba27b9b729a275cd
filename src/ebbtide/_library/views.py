"""Arrays and tensors over a device's memory, each keeping its owner alive."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ebbtide import _device
from ebbtide._base.errors import Error
from ebbtide._library.arguments import Bytes, address_of, to_count
from ebbtide._library.tensors import address_of_tensor, is_tensor, is_tensor_dtype, tensor_over

if TYPE_CHECKING:
    from ebbtide._library.buffer import Buffer
    from ebbtide._library.engine import Engine


class _Export:
    """The base object of an array.

    It keeps the memory's owner alive until the last array is gone.
    """

    __slots__ = ("__array_interface__", "_owner")

    def __init__(self, owner: object, address: int, size: int, writable: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }


class AcceleratorWindow:
    """Exports some of a buffer's bytes through DLPack, pinned on the consumer's stream."""

    def __init__(self, buffer: "Buffer", offset: int, size: int, *, write: bool) -> None:
        self._buffer, self._offset, self._size, self._write = buffer, offset, size, write

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._buffer.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        engine, where = self._buffer._engine, self.__dlpack_device__()
        moved = options.get("dl_device") not in (None, where)
        if not engine.dlpack_type or moved or options.get("copy"):
            raise BufferError(f"memory on {engine.name!r} cannot be exported that way")
        # None and -1 name no stream, and 1 is the default one.
        number = engine.import_stream(0 if stream in (None, -1, 1) else stream)
        pin = engine.pin([(self._buffer, self._offset, self._size, self._write)], None, number)
        return _device.dlpack(pin, pin.address(0) + self._offset, self._size, *where)


def array_over(owner: object, address: int, size: int, *, writable: bool) -> Bytes:
    return np.asarray(_Export(owner, address, size, writable))


def view_of(buffer: "Buffer", dtype: Any, shape: Any, offset: int, *, write: bool) -> Any:
    """A tensor for one of PyTorch's dtypes, and otherwise an array."""
    engine, wants_tensor = buffer._engine, is_tensor_dtype(dtype)
    if not engine.host_addressable and not (wants_tensor and engine.dlpack_type):
        raise Error(
            f"{'PyTorch' if wants_tensor else 'NumPy'} cannot address memory on {engine.name!r}; "
            "use Stream.copy or DLPack"
        )
    item = dtype if wants_tensor else np.dtype(dtype)
    if not wants_tensor and (item.hasobject or item.itemsize == 0):
        raise TypeError(f"a view needs a dtype of plain bytes with a fixed size, not {item}")
    if wants_tensor and (buffer._address() + offset) % item.itemsize:
        raise ValueError(
            f"a tensor of {item} must start at a multiple of {item.itemsize} bytes, and this one "
            f"would start at {buffer._address() + offset:#x}; change the offset"
        )
    dimensions = _dimensions(shape, item, buffer._size, offset)
    size = math.prod(dimensions) * item.itemsize
    if not engine.host_addressable:
        return tensor_over(AcceleratorWindow(buffer, offset, size, write=write), item, dimensions)
    pin = buffer._pin(offset, size, write=write)
    # PyTorch has no read-only tensors, so the pin alone records the access.
    whole = array_over(pin, pin.address(0) + offset, size, writable=write or wants_tensor)
    if wants_tensor:
        return tensor_over(whole, item, dimensions)
    return np.ndarray(dimensions, item, whole)


def holds_pin(engine: "Engine", candidate: object) -> bool:
    """Whether this is an array or a tensor over one of the device's buffers."""
    if isinstance(candidate, np.ndarray):
        return candidate.base is not None and engine.contains(address_of(candidate))
    return is_tensor(candidate) and engine.contains(address_of_tensor(candidate))


def _dimensions(shape: Any, item: Any, size: int, offset: int) -> tuple[int, ...]:
    room = size - offset
    if room < 0:
        raise ValueError(f"the offset is {offset:,}, but the buffer has only {size:,} bytes")
    if shape is None:
        shape = -1
    lengths = [
        -1 if length == -1 else to_count(length, "a dimension")
        for length in (shape if np.iterable(shape) else [shape])
    ]
    known = math.prod(length for length in lengths if length != -1) * item.itemsize
    if lengths.count(-1) == 1 and known != 0 and room % known == 0:
        return tuple(room // known if length == -1 else length for length in lengths)
    if -1 in lengths or known > room:
        raise ValueError(
            f"{room:,} bytes do not make an array of {item} with shape {tuple(lengths)}"
        )
    return tuple(lengths)

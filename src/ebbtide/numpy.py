"""NumPy's arrays from the pool, in an ordinary process."""

import contextlib
import importlib
from collections.abc import Iterator

import numpy as np

from ebbtide import _device
from ebbtide._library.pressure import pressure_monitor
from ebbtide._system.nesting import enclosing_budget

__all__ = ["pooled"]

_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
_API = importlib.import_module(f"{_CORE}._multiarray_umath")._ARRAY_API
_HANDLER = _device.numpy_handler()


class _Scope:
    def trim(self) -> None:
        _device.trim_numpy_pool()


@contextlib.contextmanager
def pooled() -> Iterator[None]:
    """Arrays made within reuse the memory of freed ones, which saves the cost of fresh pages.

    There is no budget and no paging. Arrays stay valid afterwards, and idle memory goes back to
    the system when the last such block ends. Like all NumPy handlers it applies to the current
    thread or task only.
    """
    if enclosing_budget():
        yield  # under `ebbtide run` arrays come from the pool already, and can be paged too
        return
    scope = _Scope()
    pressure_monitor.add(scope)
    former = _device.set_numpy_handler(_API, _HANDLER)
    _device.count_numpy_scopes(1)
    try:
        yield
    finally:
        _device.set_numpy_handler(_API, former)
        _device.count_numpy_scopes(-1)
        pressure_monitor.remove(scope)

"""The dispatch mode that pins each operator's storages while it runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ebbtide._base.errors import Error, OutOfMemory
from ebbtide._frameworks.registry import DeviceRegistry
from ebbtide._frameworks.torch.known_callers import is_warming_the_cache
from ebbtide._frameworks.torch.operators import add_storages, in_batches, traits_of

# A batch of a list operator needs room for its results too, and for the next batch to load.
_BATCHES_IN_BUDGET = 8
_EMPTY = torch.ops.aten.empty.memory_format


class _OutOfMemory(OutOfMemory, torch.cuda.OutOfMemoryError):
    """Derives from both errors, so that a program may catch either."""


class PinningMode(TorchDispatchMode):
    def __init__(self, devices: DeviceRegistry, current_stream: Callable[[int], int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._devices = devices
        self._current_stream = current_stream

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and skipping takes time at every operator

    def __torch_dispatch__(
        self,
        operator: Any,
        types: Sequence[type[torch.Tensor]],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # A subclass turns this into operators on plain tensors, which come back here.
        for kind in types:
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return NotImplemented
        kwargs = kwargs or {}
        traits = traits_of(operator)
        if self._devices.offload_budget is None or not traits.touches_memory:
            return operator(*args, **kwargs)
        if operator is _EMPTY and is_warming_the_cache():
            return operator([0], **kwargs)  # the model may be larger than the budget
        if traits.is_collective:
            self._refuse_collective(operator, [args, list(kwargs.values())])
        if not traits.works_by_member:
            return self._run(operator, traits.written, args, kwargs)
        budget = min((entry.device.budget for entry in self._devices.opened), default=0)
        results = [
            self._run(operator, traits.written, batch, kwargs)
            for batch in in_batches(operator, args, budget // _BATCHES_IN_BUDGET)
        ]
        return None if results[0] is None else [each for result in results for each in result]

    @contextlib.contextmanager
    def reading(self, tensor: torch.Tensor | torch.UntypedStorage) -> Iterator[None]:
        """Pins a tensor for code that reads it without calling an operator."""
        reads: list[int] = []
        add_storages(tensor, reads)
        pins: dict[int, Any] = {}
        try:
            self._begin(pins, reads, [])
            yield
        finally:
            self._end(pins, [])

    def expose(self, tensor: torch.Tensor) -> None:
        """Keeps a tensor resident until it is freed, since uses of its address cannot be seen."""
        addresses: list[int] = []
        add_storages(tensor, addresses)
        for entry in self._devices.opened:
            for address in addresses:
                entry.allocator.expose(address)

    def _run(
        self,
        operator: Any,
        written: frozenset[int | str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        reads: list[int] = []
        writes: list[int] = []
        results: list[int] = []
        for position, value in enumerate(args):
            add_storages(value, writes if position in written else reads)
        for name, value in kwargs.items():
            add_storages(value, writes if name in written else reads)
        pins: dict[int, Any] = {}
        try:
            self._begin(pins, reads, writes)
            result = operator(*args, **kwargs)
            add_storages(result, results)
        except (OutOfMemory, RuntimeError) as error:
            # An allocator's error has passed through PyTorch, which keeps only its message.
            if " out of memory. ebbtide " not in str(error):
                raise
            raise _OutOfMemory(f"{error} The operator was {operator}.") from None
        finally:
            self._end(pins, results)
        return result

    def _begin(self, pins: dict[int, Any], reads: list[int], writes: list[int]) -> None:
        for entry in self._devices.opened:
            pins[entry.index] = entry.allocator.begin_operator(reads, writes)

    def _end(self, pins: dict[int, Any], results: list[int]) -> None:
        # The operator may have been the first to use a device.
        for entry in self._devices.opened:
            stream = self._current_stream(entry.index)
            entry.allocator.end_operator(pins.get(entry.index), results, stream)
            entry.learner.after_operator()

    def _refuse_collective(self, operator: Any, arguments: object) -> None:
        addresses: list[int] = []
        add_storages(arguments, addresses)
        if any(entry.allocator.owns_any(addresses) for entry in self._devices.opened):
            raise Error(
                f"ebbtide.torch.offload() cannot cover {operator}: a collective goes on using its "
                "tensors after it returns. Run it outside the block, or on CPU copies."
            )

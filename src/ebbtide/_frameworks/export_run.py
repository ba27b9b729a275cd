"""Runs the operators of an exported graph, each on tensors over the memory that its keys have."""

import ctypes

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ebbtide._frameworks.export_graph import Graph, Layout, Operator
from ebbtide._frameworks.file_weights import FileWeights
from ebbtide._library.arguments import Bytes, address_of
from ebbtide._library.schedule_replay import Replay
from ebbtide._library.views import array_over


class Run:
    """`storages` has the weights' own memory, and receives that of the outputs."""

    def __init__(
        self,
        graph: Graph,
        replay: Replay,
        weights: FileWeights,
        storages: dict[str, torch.UntypedStorage],
    ) -> None:
        self._graph, self._replay, self._weights, self._storages = graph, replay, weights, storages
        self._budget = replay._device.budget
        self._largest = max(graph.operators, key=self._bytes_used_by, default=None)

    def execute(self, index: int) -> None:
        operator = self._graph.operators[index]
        if operator is self._largest and self._bytes_used_by(operator) > self._budget:
            self._release_idle_memory()
        args, kwargs = tree_map_only(
            Layout, lambda layout: self._tensor(layout, operator), operator.arguments
        )
        with self._weights.reading(map(str, operator.step.read), self._budget):
            results = tree_leaves(operator.function(*args, **kwargs))
        for layout, result in zip(operator.results, results, strict=True):
            if layout is None:
                continue
            if layout.key not in self._replay:  # an output
                size = self._graph.sizes[layout.key]
                if _can_keep(result, layout, size, tree_leaves((args, kwargs))):
                    self._storages[layout.key] = result.untyped_storage()
                    continue
                self._storages[layout.key] = new_storage(size)
            self._tensor(layout, operator).copy_(result)

    def _bytes_used_by(self, operator: Operator) -> int:
        return sum(
            self._graph.sizes[str(key)] for key in {*operator.step.read, *operator.step.write}
        )

    def _release_idle_memory(self) -> None:
        """The largest operator sets the peak, and cannot reuse what small objects have left."""
        self._replay._device.trim()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc has it
            trim(ctypes.c_size_t(0))

    def _tensor(self, layout: Layout, operator: Operator) -> torch.Tensor:
        # PyTorch does not support read-only arrays, so both kinds are passed off as writable.
        if (buffer := self._replay.get(layout.key)) is not None:
            pin = buffer._pin(0, buffer.size, write=layout.key in operator.step.write)
            memory = array_over(pin, buffer.address, buffer.size, writable=True)
        elif (weight := self._weights.get(layout.key)) is not None:
            memory = array_over(weight, address_of(weight), weight.size, writable=True)
        else:
            return layout.over(self._storages[layout.key])
        return layout.over(torch.from_numpy(memory).untyped_storage())


def new_storage(size: int) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8).untyped_storage()


def bytes_of(storage: torch.UntypedStorage) -> Bytes:
    if (size := storage.nbytes()) == 0:
        return np.empty(0, np.uint8)
    return array_over(storage, storage.data_ptr(), size, writable=True)


def _can_keep(result: torch.Tensor, layout: Layout, size: int, arguments: list[object]) -> bool:
    """Whether the result has memory of its own, laid out as the fake run said it would be."""
    storage = result.untyped_storage()
    found = result.dtype, result.storage_offset(), tuple(result.shape), result.stride()
    return (
        found == (layout.dtype, layout.offset, layout.shape, layout.strides)
        and storage.nbytes() == size
        and not any(
            isinstance(each, torch.Tensor) and each.untyped_storage() is storage
            for each in arguments
        )
    )

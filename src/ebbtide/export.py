"""Runs a `torch.export` program on the CPU within a device's budget."""

from typing import Any

import torch
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from ebbtide._base.errors import Error
from ebbtide._frameworks.export_graph import Graph, Layout, Operator
from ebbtide._library.device import Device
from ebbtide._library.schedule import Schedule
from ebbtide._library.schedule_replay import Replay
from ebbtide._library.views import array_over

__all__ = ["Model"]


class Model:
    """An exported program, for inputs shaped like the examples: by default, those of its export."""

    def __init__(self, program: torch.export.ExportedProgram, /, *args: Any, **kwargs: Any) -> None:
        self._inputs_spec, self._outputs_spec = program.call_spec
        if not args and not kwargs:
            if program.example_inputs is None:
                raise ValueError("the program has no example inputs; pass some after it")
            args, kwargs = program.example_inputs
        self._graph = graph = Graph(program.module(), self._flatten(args, kwargs))
        steps = [operator.step for operator in graph.operators]
        used = {key for step in steps for key in step.read + step.write}
        self._written = {key for step in steps for key in step.write}
        ends = {each.key for each in graph.inputs + graph.outputs if isinstance(each, Layout)}
        self._ends = ends | graph.constants.keys()
        self._used_ends = self._ends & used
        sizes: dict[Any, int] = {key: size for key, size in graph.sizes.items() if key in used}
        self._schedule = Schedule(sizes, steps, keep=self._used_ends)

    @property
    def schedule(self) -> Schedule:
        """A step for each operator, and a buffer for each storage. Views have neither."""
        return self._schedule

    def run(self, device: Device, /, *args: Any, **kwargs: Any) -> Any:
        """What the program returns, with no gradients."""
        if not device._engine.host_addressable:
            raise Error(f"exported programs run on the host, not on {device.name!r}")
        graph, inputs = self._graph, self._flatten(args, kwargs)
        storages = {
            key: graph.constants[key].untyped_storage()
            if key in graph.constants
            else torch.empty(graph.sizes[key], dtype=torch.uint8).untyped_storage()
            for key in self._ends
        }
        with torch.no_grad():
            for index, (layout, value) in enumerate(zip(graph.inputs, inputs, strict=True)):
                _check_input(index, layout, value)
                if isinstance(layout, Layout):
                    layout.over(storages[layout.key]).copy_(value)
            homes = {key: _bytes_of(storages[key]) for key in self._used_ends}
            with Replay(device, self._schedule, homes=homes) as replay:
                replay.run(lambda index: _execute(graph.operators[index], replay))
            for layout, value in zip(graph.inputs, inputs, strict=True):
                if isinstance(layout, Layout) and layout.key in self._written:
                    value.copy_(layout.over(storages[layout.key]))
            outputs = tree_map_only(Layout, lambda it: it.over(storages[it.key]), graph.outputs)
        return tree_unflatten(outputs, self._outputs_spec)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            leaves = tree_flatten_spec((args, kwargs), self._inputs_spec)
        except (LookupError, RuntimeError, TypeError):
            leaves = None
        if leaves is None or len(leaves) != len(tree_leaves((args, kwargs))):
            raise TypeError(
                "the inputs are not arranged as those that the program was exported for"
            )
        return leaves


def _check_input(index: int, expected: Any, value: Any) -> None:
    def described(each: Any) -> str:
        is_tensor = isinstance(each, Layout | torch.Tensor)
        return f"{each.dtype} of shape {tuple(each.shape)}" if is_tensor else repr(each)

    if described(value) != described(expected):
        raise ValueError(f"input {index} must be {described(expected)}, not {described(value)}")


def _bytes_of(storage: torch.UntypedStorage) -> Any:
    size = storage.nbytes()
    return array_over(storage, storage.data_ptr(), size, writable=True) if size else bytearray()


def _execute(operator: Operator, replay: Replay) -> None:
    def tensor(layout: Layout) -> torch.Tensor:
        buffer = replay[layout.key]
        pin = buffer._pin(0, buffer.size, write=layout.key in operator.step.write)
        # PyTorch does not support read-only arrays, so the pin alone records the access.
        memory = array_over(pin, buffer.address, buffer.size, writable=True)
        return layout.over(torch.from_numpy(memory).untyped_storage())

    args, kwargs = tree_map_only(Layout, tensor, operator.arguments)
    results = tree_leaves(operator.function(*args, **kwargs))
    for layout, result in zip(operator.results, results, strict=True):
        if layout is not None:
            tensor(layout).copy_(result)

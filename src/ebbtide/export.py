"""Runs a `torch.export` program on the CPU within a device's budget."""

import gc
from typing import Any

import torch
from torch.fx._pytree import tree_flatten_spec
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from ebbtide._base.errors import Error
from ebbtide._frameworks.export_graph import Graph, Layout
from ebbtide._frameworks.export_run import Run, bytes_of, new_storage
from ebbtide._frameworks.file_weights import FileWeights
from ebbtide._library.device import Device
from ebbtide._library.schedule import Schedule, Step
from ebbtide._library.schedule_replay import Replay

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
        self._written = {key for operator in graph.operators for key in operator.step.write}
        self._inputs = {each.key for each in graph.inputs if isinstance(each, Layout)}
        outputs = {each.key for each in graph.outputs if isinstance(each, Layout)}
        # These have memory of their own, so a buffer would only be a second copy.
        outside = graph.constants.keys() | (outputs - self._inputs)
        steps = [
            Step(
                read=[key for key in operator.step.read if key not in outside],
                write=[key for key in operator.step.write if key not in outside],
            )
            for operator in graph.operators
        ]
        used = {key for step in steps for key in step.read + step.write}
        self._used_inputs = self._inputs & used
        sizes: dict[Any, int] = {key: size for key, size in graph.sizes.items() if key in used}
        self._schedule = Schedule(sizes, steps, keep=self._used_inputs)
        gc.collect()  # tracing leaves megabytes in cycles

    @property
    def schedule(self) -> Schedule:
        """A step for each operator, and a buffer for each input and intermediate storage."""
        return self._schedule

    def run(self, device: Device, /, *args: Any, **kwargs: Any) -> Any:
        """What the program returns, with no gradients."""
        if not device._engine.host_addressable:
            raise Error(f"exported programs run on the host, not on {device.name!r}")
        graph, inputs = self._graph, self._flatten(args, kwargs)
        graph.check_constants()
        storages = {key: value.untyped_storage() for key, value in graph.constants.items()}
        unwritten = {key: bytes_of(storages[key]) for key in storages.keys() - self._written}
        storages |= {key: new_storage(graph.sizes[key]) for key in self._inputs}
        with torch.no_grad():
            for index, (layout, value) in enumerate(zip(graph.inputs, inputs, strict=True)):
                _check_input(index, layout, value)
                if isinstance(layout, Layout):
                    layout.over(storages[layout.key]).copy_(value)
            homes = {key: bytes_of(storages[key]) for key in self._used_inputs}
            with (
                FileWeights(unwritten) as weights,
                Replay(device, self._schedule, homes=homes) as replay,
            ):
                replay.run(Run(graph, replay, weights, storages).execute)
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

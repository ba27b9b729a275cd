"""Normalises a `torch.export` graph into operators over buffers.

The graph is run once on fake tensors, whose storages tell what aliases what. A view then needs no
operator, only its place in a buffer, and an in-place result is the buffer that it changed.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ebbtide._base.errors import Error
from ebbtide._library.schedule import Step


@dataclass(frozen=True)
class Layout:
    """A tensor's place in the buffer `key`."""

    key: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype)
        tensor = empty.set_(storage, self.offset, self.shape, self.strides)
        return tensor.requires_grad_(self.requires_grad)  # some operators choose a kernel by it


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a Layout for each tensor
    results: list[Layout | None]  # for each leaf of what it returns; None unless that is new
    step: Step


class Graph:
    def __init__(self, module: torch.fx.GraphModule, examples: list[Any]) -> None:
        self.operators: list[Operator] = []
        self.sizes: dict[str, int] = {}
        self.constants: dict[str, torch.Tensor] = {}  # parameters and the module's buffers too
        self._as_traced: dict[str, tuple[torch.Tensor, Layout]] = {}  # each constant, by its name
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._keys: dict[torch.UntypedStorage, str] = {}
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._values: dict[torch.fx.Node, Any] = {}
        remaining = iter(examples)
        with torch.no_grad():
            for node in module.graph.nodes:
                if node.op == "placeholder":
                    self._add_input(node, next(remaining))
                elif node.op == "get_attr":
                    self._add_constant(node, operator.attrgetter(node.target)(module))
                elif node.op == "call_function":
                    self._add_call(node)
                elif node.op == "output":
                    self.outputs = self._layouts(tree_leaves(self._arguments(node)[0]))
                elif node.op != "call_module" or node.users:  # else it only checks the inputs
                    raise Error(f"cannot schedule the node {node.name!r}, which is a {node.op}")
        del self._keys, self._fake, self._values  # the fake tensors take megabytes

    def check_constants(self) -> None:
        """Operators read the constants' storages as they were laid out when they were traced."""
        used = {key for each in self.operators for key in each.step.read + each.step.write}
        used.update(_keys_in(self.outputs))
        for name, (tensor, layout) in self._as_traced.items():
            if layout.key in used and (change := self._change_in(tensor, layout)):
                raise ValueError(
                    f"the weight {name!r} has changed since the model was made: {change}. Change "
                    "only its values, or export the network again"
                )

    def _change_in(self, tensor: torch.Tensor, layout: Layout) -> str | None:
        storage, size = tensor.untyped_storage(), self.sizes[layout.key]
        if not tensor.is_cpu:
            return f"it is on {tensor.device}"
        if (tensor.dtype, tuple(tensor.shape)) != (layout.dtype, layout.shape):
            return (
                f"it was {layout.dtype} of shape {layout.shape}, and is {tensor.dtype} of shape "
                f"{tuple(tensor.shape)}"
            )
        strides = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
        if tensor.storage_offset() != layout.offset or any(n > 1 and a != b for n, a, b in strides):
            return (
                f"it had strides {layout.strides} from offset {layout.offset:,}, and has "
                f"{tensor.stride()} from {tensor.storage_offset():,}"
            )
        if storage.nbytes() < size:
            return f"its storage had {size:,} bytes, and has {storage.nbytes():,}"
        if storage is not self.constants[layout.key].untyped_storage():
            return f"it no longer shares its storage with {layout.key!r}"
        return None

    def _add_input(self, node: torch.fx.Node, example: Any) -> None:
        if isinstance(example, torch.Tensor):
            example = self._fake.from_tensor(torch.empty_like(example), static_shapes=True)
            self._claim(example, node.name)
        self._values[node] = example
        self.inputs.append(self._layouts(example))

    def _add_constant(self, node: torch.fx.Node, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            real, value = value, self._fake.from_tensor(value, static_shapes=True)
            if layout := self._claim(value, str(node.target)):
                self.constants[layout.key] = real
            key = self._keys[value.untyped_storage()]
            self._as_traced[str(node.target)] = real, _layout_in(key, value)
        self._values[node] = value

    def _add_call(self, node: torch.fx.Node) -> None:
        function: Any = node.target
        args, kwargs = self._arguments(node)
        arguments = self._layouts((args, kwargs))
        changed = _keys_in(self._layouts(_changed_by(function, args, kwargs)))
        try:
            with self._fake:
                self._values[node] = result = function(*args, **kwargs)
        except Exception as error:
            raise Error(
                f"cannot schedule {node.name!r} ({function}): its shapes must follow from those "
                f"of the inputs, and not from their values. {type(error).__name__}: {error}"
            ) from error
        results = [
            self._claim(leaf, f"{node.name}.{index}" if index else node.name)
            if isinstance(leaf, torch.Tensor)
            else None
            for index, leaf in enumerate(tree_leaves(result))
        ]
        written = changed + _keys_in(results)
        if written or _checks_values(function):
            step = Step(read=_keys_in(arguments), write=written)
            self.operators.append(Operator(function, arguments, results, step))

    def _arguments(self, node: torch.fx.Node) -> Any:
        return tree_map_only(torch.fx.Node, self._values.__getitem__, (node.args, node.kwargs))

    def _claim(self, tensor: torch.Tensor, name: str) -> Layout | None:
        """Gives the tensor's storage a key, and returns its layout.

        Returns None if it has a key already.
        """
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise Error(f"cannot schedule {name!r}: it is not a dense tensor on the CPU")
        storage = tensor.untyped_storage()
        if storage in self._keys:
            return None
        while name in self.sizes:
            name += "'"
        self._keys[storage], self.sizes[name] = name, storage.nbytes()
        return self._layout(tensor)

    def _layouts(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, self._layout, tree)

    def _layout(self, tensor: torch.Tensor) -> Layout:
        storage = tensor.untyped_storage()
        key = self._keys[storage]
        if tensor.is_conj() or tensor.is_neg() or storage.nbytes() != self.sizes[key]:
            raise Error(f"cannot schedule {key!r}: it is resized, or lazily conjugated or negated")
        return _layout_in(key, tensor)


def _layout_in(key: str, tensor: torch.Tensor) -> Layout:
    offset, shape = int(tensor.storage_offset()), tuple(tensor.shape)
    return Layout(key, tensor.dtype, offset, shape, tensor.stride(), tensor.requires_grad)


def _keys_in(tree: Any) -> list[str]:
    return [leaf.key for leaf in tree_leaves(tree) if isinstance(leaf, Layout)]


def _checks_values(function: Any) -> bool:
    return "_assert_async" in str(function) or "_check_errors" in str(function)


def _changed_by(function: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(function, torch._ops.HigherOrderOperator):
        return args, kwargs  # its body may change any of them
    if not isinstance(function, torch._ops.OpOverload):
        return []
    return [
        args[index] if index < len(args) else kwargs.get(parameter.name)
        for index, parameter in enumerate(function._schema.arguments)
        # The batch norms change their running statistics without saying so.
        if (parameter.alias_info and parameter.alias_info.is_write)
        or parameter.name in ("running_mean", "running_var")
    ]

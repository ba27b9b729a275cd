"""What a PyTorch operator touches, as far as its schema and its arguments tell."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# These write to arguments that their schemas call read-only: running statistics, noise or state.
_WRITES_UNDECLARED = re.compile(r"batch_norm|instance_norm|rrelu|rnn|lstm|gru")
# These do the same to each member of their lists, so they can take a few members at a time.
_WORKS_BY_MEMBER = re.compile(r"_foreach_|_fused_(adam|adagrad|sgd)|_amp_foreach_")
_COLLECTIVE = re.compile(r"c10d|symm_mem")

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@dataclass(frozen=True)
class OperatorTraits:
    touches_memory: bool
    is_collective: bool
    works_by_member: bool
    written: frozenset[int | str]  # arguments, by position and by name


@functools.cache
def traits_of(operator: Any) -> OperatorTraits:
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    is_builtin = namespace == "aten"
    writes_all = not is_builtin or _WRITES_UNDECLARED.search(name)
    written: set[int | str] = set()
    for position, argument in enumerate(schema.arguments):
        if writes_all or (argument.alias_info is not None and argument.alias_info.is_write):
            written |= {position, argument.name}
    # A composite such as `reshape` may copy, though its schema says that it makes a view. And
    # `lift_fresh` is the only sight of what torch.tensor() has made.
    is_pure_view = (
        is_builtin
        and operator.is_view
        and name != "lift_fresh"
        and not operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    )
    works_by_member = (
        is_builtin
        and bool(_WORKS_BY_MEMBER.match(name))
        and len(schema.returns) <= 1
        and not any(argument.is_out for argument in schema.arguments)
    )
    return OperatorTraits(
        touches_memory=not is_pure_view,
        is_collective=bool(_COLLECTIVE.search(namespace)),
        works_by_member=works_by_member,
        written=frozenset(written),
    )


def add_storages(value: object, addresses: list[int]) -> None:
    """Appends the address of each storage behind a tensor, or a nest of lists of them."""
    if isinstance(value, torch.Tensor):
        if torch._C._has_storage(value):
            try:
                addresses.append(value.untyped_storage().data_ptr())
            except RuntimeError:
                return  # it has no memory, like autograd's stand-in for zeros
            if value.is_quantized and value.qscheme() != torch.per_tensor_affine:
                parts = value.q_per_channel_scales(), value.q_per_channel_zero_points()
                add_storages(parts, addresses)
        else:
            for part in _SPARSE_PARTS.get(value.layout, ()):
                add_storages(getattr(value, part)(), addresses)
    elif isinstance(value, (list, tuple)):
        for member in value:
            add_storages(member, addresses)
    elif isinstance(value, torch.UntypedStorage):
        addresses.append(value.data_ptr())


def in_batches(operator: Any, arguments: Sequence[Any], max_bytes: int) -> Iterator[list[Any]]:
    """The arguments of calls that together do what one call would, each on about `max_bytes`."""
    lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
    count = len(lists[0])
    by_member = [
        (isinstance(argument, (list, tuple)) and len(argument) == count)
        or (declared.name == "scalars" and isinstance(argument, torch.Tensor))
        for argument, declared in zip(arguments, operator._schema.arguments, strict=False)
    ]
    members = zip(*(each for each in lists if len(each) == count), strict=True)
    for batch in _batches(map(_bytes_of, members), max_bytes):
        yield [
            argument[batch] if is_split else argument
            for argument, is_split in zip(arguments, by_member, strict=True)
        ]


def _bytes_of(values: Iterable[object]) -> int:
    return sum(
        value.numel() * value.element_size() for value in values if isinstance(value, torch.Tensor)
    )


def _batches(sizes: Iterable[int], max_bytes: int) -> Iterator[slice]:
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > max_bytes:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, None)

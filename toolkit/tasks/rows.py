"""Joining the parts of a batch, and taking rows from it, for nested data of any form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.utils import map_leaves, tensors_in


class Part(NamedTuple):
    """Nested data for `size` samples, such as a chunk's batch or the arguments of its loss."""

    data: Any
    size: int


def join_rows(parts: Sequence[Part]) -> Any:
    """Return the data of all parts as one batch.

    Tensors are joined along the axis that holds their samples, and scalars are averaged.

    Raises:
        ValueError: if the parts do not fit together.
    """
    sizes = [part.size for part in parts]

    def join(column: Sequence[Any]) -> Any:
        first = column[0]
        if isinstance(first, list | tuple):
            return type(first)(sample for samples in column for sample in samples)
        if not isinstance(first, Tensor):
            if any(other != first for other in column):
                raise ValueError(f"they hold a {type(first).__name__} that differs between them")
            return first
        if first.ndim == 0:
            mean = sum(map(torch.mul, column, sizes)) / sum(sizes)
            return torch.as_tensor(mean).to(first.dtype)
        axis = _sample_axis(column, parts)
        if len({each.movedim(axis, 0).shape[1:] for each in column}) > 1:
            raise ValueError("their shapes differ")
        return torch.cat(list(column), axis)

    joined = map(join, zip(*map(_columns, parts), strict=True))
    return _with_columns(parts[0], joined)


def padded_alike(parts: Sequence[Part], ignore_index: int | None) -> list[Part]:
    """Pad the parts' tensors at their ends, so that they differ only in their number of samples.

    Floats are padded with 0, and labels with `ignore_index`. Without one, integers are padded with
    their lowest value, which is -100 among most labels and 0 among most tokens and masks.
    """

    def pad(column: Sequence[Any]) -> Sequence[Any]:
        first = column[0]
        if not isinstance(first, Tensor) or first.ndim < 2:
            return column
        axis = _sample_axis(column, parts)
        fill = 0 if first.is_floating_point() else min(int(each.min()) for each in column)
        if ignore_index is not None and first.dtype == torch.long:
            fill = ignore_index
        shape = [max(sides) for sides in zip(*(each.shape for each in column), strict=True)]
        padded = []
        for each in column:
            shape[axis] = each.shape[axis]
            padded.append(each.new_full(shape, fill))
            padded[-1][tuple(map(slice, each.shape))] = each
        return padded

    by_part = zip(*map(pad, zip(*map(_columns, parts), strict=True)), strict=True)
    pairs = zip(parts, by_part, strict=True)
    return [Part(_with_columns(part, columns), part.size) for part, columns in pairs]


def take_rows(part: Part, rows: Sequence[int]) -> Any:
    """Return a copy of the data of some samples.

    Raises:
        ValueError: if an entry has no row for each sample, and so may describe the whole batch.
    """

    def take(column: object) -> Any:
        if column is None or isinstance(column, str | bool):
            return column
        if isinstance(column, list | tuple):
            return type(column)(column[row] for row in rows)
        if isinstance(column, Tensor) and column.shape[:1] == (part.size,):
            return column[list(rows)]
        raise ValueError("an entry of the batch has no row for each sample")

    return _map_columns(take, part)


def _sample_axis(column: Sequence[Tensor], parts: Sequence[Part]) -> int:
    """Return 0, or 1 for sequences whose first axis is time."""
    tensors = [tensor for tensor in tensors_in(parts[0].data) if tensor.ndim]
    # Tokens or pixels may have been flattened into rows, as in (N * T, K) beside (N * T,).
    if len(set(map(len, tensors))) == 1 and any(tensor.ndim == 1 for tensor in tensors):
        return 0
    for axis in range(min(each.ndim for each in column))[:2]:
        if [each.shape[axis] for each in column] == [part.size for part in parts]:
            return axis
    raise ValueError(f"a tensor of shape {tuple(column[0].shape)} has no row for each sample")


def _with_columns(part: Part, columns: Iterable[object]) -> Any:
    remaining = iter(columns)
    return _map_columns(lambda _: next(remaining), part)


def _columns(part: Part) -> list[Any]:
    columns: list[Any] = []
    _map_columns(columns.append, part)
    return columns


def _map_columns(function: Callable[[Any], Any], part: Part) -> Any:
    """Apply `function` to each leaf of the data. A list of samples counts as one leaf."""

    def is_column(entry: object) -> bool:
        if not isinstance(entry, list | tuple):
            return not (isinstance(entry, Mapping) or is_dataclass(entry))
        lengths = {len(tensor) for tensor in tensors_in(entry) if tensor.ndim}
        are_fields = bool(lengths) and (isinstance(entry, tuple) or lengths == {part.size})
        return len(entry) == part.size and not are_fields

    return map_leaves(function, is_column, part.data)

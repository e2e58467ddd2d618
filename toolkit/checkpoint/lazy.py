"""Tensors whose values stay where they are, in a file or on other ranks, until they are used."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import map_tensors, torch_compat
from toolkit.utils.device import CPU

Fetch = Callable[[slice | None], Tensor]

# These describe a tensor, and so need none of its values.
_DESCRIPTIONS = {
    "shape",
    "size",
    "ndim",
    "dim",
    "numel",
    "nelement",
    "__len__",
    "nbytes",
    "layout",
    "dtype",
    "element_size",
    "is_floating_point",
    "is_complex",
    "requires_grad",
    "grad",
    "is_leaf",
    "grad_fn",
    "is_sparse",
    "is_nested",
    "is_quantized",
    "requires_grad_",
    "__hash__",
    "__set__",
}


def function_name(function: Any) -> str:
    """Return the name of a `__torch_function__` call, such as `shape` for reading `x.shape`."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class LazyTensor(Tensor):
    """A tensor that knows its shape, dtype and device, and fetches its values at every use."""

    fetch: Fetch
    home: torch.device
    assigned: Tensor | None = None

    @staticmethod
    def like(model: Tensor, fetch: Fetch, home: torch.device = CPU) -> "LazyTensor":
        """Make a lazy tensor with the shape and dtype of the tensor `model`.

        `fetch(rows)` must return those rows, or all rows for None, on the device `home`.
        """
        with torch_compat.without_dispatch_modes():
            lazy = torch.empty(model.shape, dtype=model.dtype, device="meta").as_subclass(
                LazyTensor
            )
        lazy.fetch = fetch
        lazy.home = home
        return lazy

    def read(self, rows: slice | None = None) -> Tensor:
        if self.assigned is not None:
            return self.assigned if rows is None else self.assigned[rows]
        with torch_compat.without_dispatch_modes():
            return self.fetch(rows)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.read().clone()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function_name(func)
        kwargs = kwargs or {}
        if args and isinstance(args[0], LazyTensor):
            own = args[0]
            if name == "__set__" and func.__self__.__name__ == "data":
                own.assigned = _read(args[1])
                return None
            if own.assigned is None:
                if name in _DESCRIPTIONS:
                    with torch_compat.without_torch_functions():
                        return func(*args, **kwargs)
                if name in ("data", "detach"):
                    return LazyTensor.like(own, own.fetch, own.home)
                if name == "device" or (name.startswith("is_") and func.__name__ == "__get__"):
                    return func(torch.empty(0, device=own.home))
        return func(*map_tensors(_read, args), **map_tensors(_read, kwargs))


def _read(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def read_all(state: object) -> Any:
    """Return `state` with ordinary tensors in place of lazy ones. Tied tensors stay tied."""
    return map_tensors(cache(_read), state)

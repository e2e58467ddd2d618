"""Computing a deferred tensor's values, by replaying the operators that were recorded for it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from toolkit.checkpoint.lazy import LazyTensor
from toolkit.utils import Settings, map_leaves, map_tensors, tensors_in, torch_compat

_numbers = itertools.count()
_Memory = dict[int, torch.UntypedStorage]


@dataclass(eq=False)
class Record:
    """The size of a storage on the meta device, and the last step that wrote to it."""

    nbytes: int
    last: "Step | None" = None
    number: int = field(default_factory=_numbers.__next__)


records = WeakKeyDictionary[torch.UntypedStorage, Record]()


def record_of(tensor: Any) -> Record | None:
    """Return the record of a deferred tensor, and None for anything else.

    A deferred tensor is one on the meta device whose values can be computed by a replay.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return None
    with torch_compat.without_torch_functions():
        is_candidate = tensor.is_meta and tensor.layout == torch.strided
        return records.get(tensor.untyped_storage()) if is_candidate else None


class View:
    """The position of a deferred tensor in its storage. It does not keep the storage alive."""

    def __init__(self, tensor: Tensor) -> None:
        record = record_of(tensor)
        assert record
        self.number = record.number
        self.nbytes = record.nbytes
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def fills_storage(self) -> bool:
        _, shape, strides = self.layout
        expected = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return expected * self.dtype.itemsize == self.nbytes

    def within(self, memory: _Memory) -> Tensor:
        if self.number not in memory:
            memory[self.number] = torch.UntypedStorage(self.nbytes)
        return torch.empty(0, dtype=self.dtype).set_(memory[self.number], *self.layout)


@dataclass(eq=False)
class Step:
    """One recorded call of an operator.

    Attributes:
        args: the arguments, with a `View` for each deferred tensor and a copy of any other tensor.
        kwargs: the keyword arguments, stored in the same way.
        parents: the steps that wrote the tensors that this step reads.
        results: where each returned tensor belongs, or None for one that was changed in place.
        generator: the generator from which the operator draws random numbers, if it draws any.
        random_state: that generator's state before the call.
    """

    operator: Any
    args: Any
    kwargs: Settings
    parents: list[Self]
    results: list[View | None] = field(default_factory=list)
    generator: torch.Generator | None = None
    random_state: Tensor | None = None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    number: int = field(default_factory=_numbers.__next__)

    def views(self) -> list[View]:
        found: list[View] = []
        parts = self.args, self.kwargs, self.results
        map_leaves(found.append, lambda each: isinstance(each, View), parts)
        return found

    def run(self, memory: _Memory) -> None:
        """Repeat the call on real memory. The generator ends up as after the original call."""
        if self.generator and self.random_state is not None:
            self.generator.set_state(self.random_state)
        earlier = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            args, kwargs = map_leaves(
                lambda each: each.within(memory) if isinstance(each, View) else each.read(),
                lambda each: isinstance(each, View | LazyTensor),
                (self.args, self.kwargs),
            )
            returned = self.operator(*args, **kwargs)
        finally:
            torch.set_default_dtype(earlier)
        for view, value in zip(self.results, tensors_in(returned), strict=False):
            if view:
                view.within(memory).copy_(value)


@contextmanager
def _unobserved() -> Iterator[None]:
    with (
        torch_compat.without_dispatch_modes(),
        torch_compat.without_torch_functions(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def replay(last_steps: list[Step], keep: set[int]) -> _Memory:
    """Run `last_steps` and the steps that they need. Return the storages numbered in `keep`."""
    needed = set(last_steps)
    unvisited = list(last_steps)
    while unvisited:
        parents = set(unvisited.pop().parents) - needed
        needed |= parents
        unvisited += parents
    steps = sorted(needed, key=lambda step: step.number)
    last_use = {view.number: step for step in steps for view in step.views()}
    memory: _Memory = {}
    with _unobserved(), ExitStack() as undo:
        for step in steps:
            if step.generator:
                undo.callback(step.generator.set_state, step.generator.get_state())
            step.run(memory)
            for number in {view.number for view in step.views()} - keep:
                if last_use[number] is step:
                    del memory[number]
    return memory


def draw(step: Step) -> None:
    """Run a random step now, so that its generator advances as it would in an ordinary build."""
    memory = replay(step.parents, {view.number for view in step.views()})
    with _unobserved():
        step.run(memory)


def computed(tree: Any) -> Any:
    """Return `tree` with real CPU tensors for deferred ones. Shared storages stay shared."""
    used = [record for record in map(record_of, tensors_in(tree)) if record]
    if not used:
        return tree
    memory = replay([each.last for each in used if each.last], {each.number for each in used})
    with _unobserved():
        return map_tensors(lambda t: View(t).within(memory) if record_of(t) else t, tree)


def stored_source(tensor: Tensor) -> LazyTensor | None:
    """Return the tensor on disk that a deferred tensor is a plain copy of, if there is one."""
    record = record_of(tensor)
    if record is None or record.last is None:
        return None
    match record.last.args:
        case [View() as target, LazyTensor() as source]:
            is_same = (target.layout, target.dtype) == (View(tensor).layout, tensor.dtype)
            return source if is_same else None
    return None

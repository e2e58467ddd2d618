"""Running a module to score it or to learn about it, without affecting the run."""

import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.utils import Settings, events, seeding, torch_compat

# Larger tensors and containers hold weights or data, which a forward pass does not change, and
# which are not worth a copy.
_MAX_VALUES = 1 << 22
_MAX_ITEMS = 10_000
_MAX_DEPTH = 4


@contextmanager
def evaluation_mode(module: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Put a module in eval mode and turn gradients off, for the length of a `with` block.

    On exit, each submodule returns to the mode that it had, and the global random generators return
    to their earlier state. Evaluating therefore does not change the course of training.

    Args:
        module: the module to evaluate.
        seed: if given, the global random generators are seeded with it inside the block.
    """
    modes = [(child, child.training) for child in module.modules()]
    try:
        with seeding.isolated_rng(seed), torch.no_grad():
            module.eval()
            yield
    finally:
        for child, training in modes:
            child.training = training


@contextmanager
def scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Replace the module's buffers by copies inside the block, and restore the originals after it.

    Use this around a repeated forward pass, in which BatchNorm would count the batch a second time.
    """
    tables = map(torch_compat.buffer_table, module.modules())
    originals = [(table, dict(table)) for table in tables if table]
    for table, buffers in originals:
        table.update({k: v.clone() for k, v in buffers.items() if v is not None})
    try:
        yield
    finally:
        for table, buffers in originals:
            table.update(buffers)


@contextmanager
def trial(module: nn.Module) -> Iterator[None]:
    """Undo whatever the block does to a module, to the generators and the log.

    A forward pass may update buffers, initialise or clamp weights, count its calls, or fill a
    queue. Compiled modules run eagerly in the block, so that nothing is compiled for a trial.
    """
    with (
        scratch_buffers(module),
        ExitStack() as undo,
        seeding.isolated_rng(),
        events.muted(),
        torch.compiler.set_stance("force_eager"),
    ):
        # The buffers are copies already.
        seen = set(map(id, module.buffers()))
        for each in module.modules():
            if not isinstance(each, nn.modules.lazy.LazyModuleMixin):  # It must stay initialised.
                _remember(each, undo.callback, seen, _MAX_DEPTH)
        yield


def _remember(value: Any, on_exit: Callable[..., object], seen: set[int], depth: int) -> None:
    """Register functions with `on_exit` that restore `value`, and what it holds, in place."""
    is_inner_module = depth < _MAX_DEPTH and isinstance(value, nn.Module)
    if (
        depth < 0
        or is_inner_module
        or id(value) in seen
        or isinstance(value, CfgNode | type | types.ModuleType)
    ):
        return
    seen.add(id(value))
    held: Any = ()
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
        if is_plain and not value.is_meta and value.numel() <= _MAX_VALUES:
            on_exit(_restore_tensor, value, value.data, value.detach().to("cpu", copy=True))
    elif isinstance(value, torch.Generator):
        on_exit(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        on_exit(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _MAX_VALUES:
        on_exit(np.copyto, value, value.copy())
    elif isinstance(value, dict | set | list | deque) and len(value) <= _MAX_ITEMS:
        on_exit(_refill, value, value.copy())
        held = value.values() if isinstance(value, dict) else value
    elif type(getattr(value, "__dict__", None)) is dict:
        held = [vars(value)]
    for each in list(held):
        _remember(each, on_exit, seen, depth - 1)


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    tensor.data = memory
    if not torch.equal(memory.cpu(), values):
        memory.copy_(values)


def _refill(container: Any, items: Any) -> None:
    # Emptying a container that has not changed could disturb a thread that is reading it.
    if _ids(container) != _ids(items):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(items)


def _ids(container: Any) -> list[int]:
    return list(
        map(id, [*container, *container.values()] if isinstance(container, dict) else container)
    )


class _ShapeRecorder(torch_compat.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []

    def intercept(self, operator: Any, args: tuple[Any, ...], kwargs: Settings) -> Any:
        result = operator(*args, **kwargs)
        if isinstance(result, Tensor):
            self.shapes.append(result.shape)
        return result


def shapes_made_by(function: Callable[[], object]) -> list[torch.Size]:
    """Call `function`, and return the shapes of all tensors that it computes on the way."""
    with _ShapeRecorder() as recorder:
        function()
    return recorder.shapes

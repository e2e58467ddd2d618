"""Putting a task on its device: in a single process, or replicated over the ranks with DDP."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.data import Chunk
from toolkit.engine.runtime import Runtime
from toolkit.tasks import Task
from toolkit.utils import torch_compat

_BROADCAST_BUCKET_BYTES = 256 << 20

Forward = Callable[[Callable[[Any], Any], Any], Any]


class LossCaller(nn.Module):
    """Runs any loss function as a module's `forward`, because DDP and FSDP act on that call."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, loss: Callable[[Any], Any], batch: Any) -> Any:
        return loss(batch)


class Placement:
    """A task on its device. This class is for one process; its subclasses are for several.

    Attributes:
        kernels: returns the context in which losses are computed. The proof sets it.
        products: likewise, the context that holds both the forward and the backward passes.
    """

    sharded = False

    def __init__(self, task: Task, runtime: Runtime) -> None:
        self.task, self.runtime = task, runtime
        self.kernels: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.products: Callable[[], contextlib.AbstractContextManager[Any]] = self.kernels
        self._place()

    def _place(self) -> None:
        self.task.to(self.runtime.device)

    def laid_out(self, chunks: list[Chunk]) -> list[Chunk]:
        """Return the chunks with the inputs of each batch, its first item, in the task's layout."""
        if not self.task.offers_channels_last or type(chunks[0].batch) not in (list, tuple):
            return chunks
        return [
            Chunk(type(batch)([self.task.laid_out(batch[0]), *batch[1:]]), count)
            for batch, count in chunks
        ]

    def wrap(self, parameters: Sequence[nn.Parameter]) -> Forward:
        """Return `forward(loss, batch)`, whose backward pass averages `parameters`' gradients."""
        return lambda loss, batch: loss(batch)

    def accumulating(self, forward: Forward) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to run every chunk of a step except the last."""
        return contextlib.nullcontext()

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, so that one checkpoint is right for all ranks."""

    def whole(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which each rank may run the task, whatever the others run."""
        return contextlib.nullcontext()


class Replicated(Placement):
    """Every rank holds the whole task, and DDP averages the gradients."""

    def _place(self) -> None:
        super()._place()
        self._agree()

    def _agree(self) -> None:
        task = self.task
        _broadcast([*(p for p in task.parameters() if not p.is_meta), *task.buffers()])
        self._wrappers: dict[frozenset[nn.Parameter], Forward] = {}
        self._holders = [module for module in task.modules() if torch_compat.buffer_table(module)]

    def wrap(self, parameters: Sequence[nn.Parameter]) -> Forward:
        key = frozenset(parameters)
        # DDP sends gradients in buckets, from the end of the list to its start. Only in the model's
        # own order can it start sending while the backward pass is still running.
        places = {parameter: place for place, parameter in enumerate(self.task.parameters())}
        parameters = sorted(parameters, key=lambda p: places.get(p, len(places)))
        if not self._wrappers:
            _silence_ddp_advice(parameters[0].device)
        if key not in self._wrappers:
            # DDP learns that a gradient will be sparse from the module that holds its parameter.
            sparse = [m for m in self.task.modules() if getattr(m, "sparse", False) is True]
            held = [m for m in sparse if key.issuperset(m.parameters())]
            # `find_unused_parameters` also stops DDP from rebuilding its buckets after the first
            # step. With three or more ranks, a rebuild would make a resumed run add gradients in a
            # different order.
            self._wrappers[key] = DistributedDataParallel(
                LossCaller(nn.ModuleList([*held, nn.ParameterList(parameters)])),
                find_unused_parameters=True,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
        return self._wrappers[key]

    def accumulating(self, forward: Any) -> Any:
        return forward.no_sync()

    def sync_buffers(self) -> None:
        training = (module for module in self._holders if module.training)
        _broadcast([b for module in training for b in torch_compat.saved_buffers(module)])


def substitute(module: nn.Module, new: Mapping[Any, torch.Tensor]) -> contextlib.ExitStack:
    """Replace parameters and buffers by their values in `new`. Closing the result undoes that."""
    undo = contextlib.ExitStack()
    for child in module.modules():
        for table in torch_compat.parameter_table(child), torch_compat.buffer_table(child):
            replaced = {name: old for name, old in table.items() if old in new}
            undo.callback(table.update, replaced)
            table.update({name: new[old] for name, old in replaced.items()})
    return undo


def _silence_ddp_advice(device: torch.device) -> None:
    """Hide DDP's warnings about settings that are deliberate here and that users cannot change."""
    # This warning appears for channels-last weights that have one channel.
    warnings.filterwarnings("ignore", "Grad strides do not match")
    # The warning about `find_unused_parameters` is printed once, from C++. Trigger it with a dummy
    # model while standard error is redirected.
    weight = nn.Parameter(torch.zeros(1, device=device))
    dummy = DistributedDataParallel(
        LossCaller(nn.ParameterList([weight])), find_unused_parameters=True, init_sync=False
    )
    standard_error = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            result = dummy(torch.sum, weight)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
    result.backward()


def _broadcast(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch_compat.broadcast_coalesced([t.detach() for t in tensors], _BROADCAST_BUCKET_BYTES)

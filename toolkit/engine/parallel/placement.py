"""Putting a task on its device: in a single process, or replicated over the ranks with DDP."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.data import Chunk
from toolkit.tasks import Task
from toolkit.utils import torch_compat

from ..runtime import Runtime

_BROADCAST_BUCKET_BYTES = 256 << 20
_SMALL_MODEL_BYTES = 4 << 20

Context = AbstractContextManager[object]
MakeContext = Callable[[], Context]


class LossCaller(nn.Module):
    """Runs any loss function as a module's `forward`, because DDP and FSDP act on that call."""

    def __init__(self, held: nn.Module) -> None:
        super().__init__()
        self.held = held

    def forward(self, loss: Callable[[Any], Any], batch: object) -> Any:
        return loss(batch)


class Placement:
    """A task on its device. This class is for one process; its subclasses are for several.

    Attributes:
        kernels: returns the context in which losses are computed. The proof sets it.
        layout_watch: likewise, a second one, which watches the channels-last layout.
        products: likewise, the context that holds both the forward and the backward passes.
    """

    sharded = False
    kernels: MakeContext = nullcontext
    layout_watch: MakeContext = nullcontext
    products: MakeContext = nullcontext

    def __init__(self, task: Task, runtime: Runtime) -> None:
        self.task = task
        self.runtime = runtime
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

    def wrap(self, parameters: Sequence[Tensor]) -> nn.Module | None:
        """Return a `LossCaller` whose backward pass averages these gradients, or None."""
        return None

    def average_gradients(self, parameters: Sequence[Tensor], weight: float) -> None:
        """Average the gradients over the ranks, for a phase whose `wrap` gave None.

        They are also divided by the ranks' mean `weight`, unless that is 0.
        """

    def sync_buffers(self) -> None:
        """Give every rank the buffers of rank 0, so that one checkpoint is right for all ranks."""

    def whole(self) -> Context:
        """Return a context in which each rank may run the task, whatever the others run."""
        return nullcontext()


class Replicated(Placement):
    """Every rank holds the whole task, and the gradients are averaged, usually by DDP."""

    def _place(self) -> None:
        super()._place()
        self._agree()

    def _agree(self) -> None:
        task = self.task
        _broadcast([*(p for p in task.parameters() if not p.is_meta), *task.buffers()])
        self._wrappers: dict[frozenset[Tensor], nn.Module] = {}
        self._holders = [module for module in task.modules() if torch_compat.buffer_table(module)]

    def wrap(self, parameters: Sequence[Tensor]) -> nn.Module | None:
        key = frozenset(parameters)
        task = self.task
        # DDP learns that a gradient will be sparse from the module that holds its parameter.
        sparse = [m for m in task.modules() if getattr(m, "sparse", False) is True]
        forms = {(p.is_cpu, p.dtype, p.is_contiguous()) for p in key}
        is_small = sum(p.nbytes for p in key) <= _SMALL_MODEL_BYTES
        if is_small and forms == {(True, torch.float32, True)} and not sparse:
            return None  # DDP would cost more than such a model's step.
        if key not in self._wrappers:
            _silence_ddp_advice(self.runtime.device)
            # DDP sends gradients in buckets, from the end of the list to its start. Only in the
            # model's own order can it start sending while the backward pass is still running.
            in_order = [p for p in dict.fromkeys([*task.parameters(), *parameters]) if p in key]
            held = [module for module in sparse if key.issuperset(module.parameters())]
            # `find_unused_parameters` also stops DDP from rebuilding its buckets after the first
            # step. With three or more ranks, a rebuild would make a resumed run add gradients in a
            # different order.
            self._wrappers[key] = DistributedDataParallel(
                LossCaller(nn.ModuleList([*held, nn.ParameterList(in_order)])),
                find_unused_parameters=True,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
        return self._wrappers[key]

    def average_gradients(self, parameters: Sequence[Tensor], weight: float) -> None:
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        # A parameter that no rank has used must keep None as its gradient, so flags are sent too.
        facts = own[0].new_tensor([weight, *(p.grad is not None for p in parameters)])
        message = torch.cat([*map(torch.flatten, own), facts]).mul_(1 / dist.get_world_size())
        dist.all_reduce(message)
        *means, facts = message.split_with_sizes([*map(torch.numel, own), len(facts)])
        weight, *flags = facts.tolist()
        if weight not in (0, 1):
            message.div_(weight)
        for parameter, mean, is_used in zip(parameters, means, flags, strict=True):
            parameter.grad = mean.view_as(parameter) if is_used else None

    def sync_buffers(self) -> None:
        training = (module for module in self._holders if module.training)
        _broadcast([b for module in training for b in torch_compat.saved_buffers(module)])


def substitute(module: nn.Module, new: Mapping[Any, Tensor]) -> ExitStack:
    """Replace parameters and buffers by their values in `new`. Closing the result undoes that."""
    undo = ExitStack()
    for child in module.modules():
        for table in torch_compat.parameter_table(child), torch_compat.buffer_table(child):
            replaced = {name: old for name, old in table.items() if old in new}
            undo.callback(table.update, replaced)
            table.update({name: new[old] for name, old in replaced.items()})
    return undo


@cache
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
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        dummy(torch.sum, weight).backward()
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def _broadcast(tensors: list[Tensor]) -> None:
    if tensors:
        torch_compat.broadcast_coalesced([t.detach() for t in tensors], _BROADCAST_BUCKET_BYTES)

"""Ranks, and communication between them. Everything here also works in a single process."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import signals
from .errors import Preempted, UserError

__all__ = [
    "all_gather",
    "all_gather_with_grad",
    "all_reduce_sum",
    "broadcast",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "interruptible",
    "is_main_process",
    "main_process_first",
    "shard",
    "synchronize",
]

T = TypeVar("T")

_PATIENT_TIMEOUT = datetime.timedelta(days=7)

# Both are gloo groups: objects and flags travel between hosts without waiting for a GPU.
_groups: dict[str, Any] = {}
_alone = False

gathers_with_grad = 0  # the calls so far, by which a step notices that its loss made one


def create_groups(timeout: datetime.timedelta) -> None:
    """Create the groups that this module communicates over. Every rank must call it."""
    _groups["host"] = dist.new_group(backend="gloo", timeout=timeout)
    _groups["patient"] = dist.new_group(backend="gloo", timeout=_PATIENT_TIMEOUT)
    _groups["world"] = dist.group.WORLD


def _group(name: str = "host") -> Any:
    if _groups.get("world") is not dist.group.WORLD:  # the script set up torch.distributed itself
        create_groups(dist.default_pg_timeout)
    return _groups[name]


def set_timeout(seconds: float) -> None:
    """Set how long a rank waits for the others before it gives up on the job."""
    if get_world_size() > 1:
        for group in (_group(), _group("world")):
            group.set_timeout(datetime.timedelta(seconds=seconds))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Let each rank act as a job of one process, so it may fail without stranding the others."""
    global _alone
    earlier, _alone = _alone, True
    try:
        yield
    finally:
        _alone = earlier


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _alone else 0


def get_local_rank() -> int:
    """This process's rank among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0


def get_local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def synchronize() -> None:
    """Wait until every rank is here."""
    if get_world_size() > 1:
        dist.barrier(group=_group())


def wait_for_all() -> None:
    """Like `synchronize`, but outside the hang timeout."""
    if get_world_size() > 1:
        dist.barrier(group=_group("patient"))


def all_gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. Any picklable object works; keep tensors on the CPU."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, group=_group())
    return values


def all_gather_with_grad(tensor: torch.Tensor) -> torch.Tensor:
    """All ranks' tensors, joined along their first dimension, whose lengths may differ.

    Gradients flow back to the rank that each row came from. So a loss that every rank computes over
    the whole result, or over its own rows against it, trains as it would in one process.
    """
    global gathers_with_grad
    if not torch.compiler.is_compiling():
        gathers_with_grad += 1
    gathered: torch.Tensor = tensor if get_world_size() == 1 else _Gather.apply(tensor)
    return gathered


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.lengths = all_gather(len(tensor))
        padded = tensor.new_zeros(max(ctx.lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in ctx.lengths]
        dist.all_gather(parts, padded, group=_group() if tensor.is_cpu else None)
        return torch.cat([part[:length] for part, length in zip(parts, ctx.lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        # On a GPU this shares DDP's communicator. Every rank queues the two in the same order.
        return all_reduce_sum(gradient).split(ctx.lengths)[get_rank()]


def broadcast(value: T) -> T:
    """Rank 0's `value`, on every rank."""
    if get_world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0, group=_group())
    return box[0]


def decided_by_main(function: Callable[[], T]) -> T:
    """Run `function` on rank 0, and give every rank its result or its UserError."""
    outcome: Any = None
    if is_main_process():
        try:
            outcome = function()
        except UserError as error:
            if get_world_size() == 1:
                raise
            outcome = UserError(str(error))
    result: T = broadcast(outcome)
    if isinstance(result, UserError):
        raise result
    return result


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over ranks of tensors of one shape. The argument is left as it is."""
    if get_world_size() == 1:
        return tensor
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_group() if total.is_cpu else None)
    return total


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether it is set on some rank."""
    if get_world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(votes, group=_group())
    return [count > 0 for count in votes.tolist()]


def shard(total: int) -> range:
    """This rank's part of `range(total)`: consecutive, never padded, possibly empty."""
    return split_evenly(range(total), get_world_size())[get_rank()]


def split_evenly(whole: range, parts: int) -> list[range]:
    """Cut a range into consecutive parts whose lengths differ by one at most, longest first."""
    size, extra = divmod(len(whole), parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [whole[starts[part] : starts[part + 1]] for part in range(parts)]


@contextlib.contextmanager
def main_process_first() -> Iterator[None]:
    """Let rank 0 run the block before the others, as for a download or a cache.

    The others wait outside the hang timeout. The block must not communicate, but it may nest.
    """
    if get_world_size() == 1 or _groups.get("inside_first"):
        yield
        return
    if not is_main_process():
        wait_for_all()
    _groups["inside_first"] = True
    try:
        yield
    finally:
        _groups["inside_first"] = False
    if is_main_process():
        wait_for_all()
    wait_for_all()


def interruptible(items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items`, but stop all ranks together when one of them gets a stop signal.

    For long loops in `Task.evaluate`: the trainer then saves, and repeats the evaluation on resume.
    In a hook's calls within a step, which cannot be repeated, the loop runs on. Every rank must run
    it to its end; their numbers of items may differ.
    """
    iterator = iter(items)
    done: Any = object()
    while True:
        item = next(iterator, done)
        wanted = signals.stop_requested() and signals.may_interrupt()
        stop, unfinished = any_rank(wanted, item is not done)
        if not unfinished:
            return
        if stop:
            raise Preempted("Stopped by a signal.")
        if item is not done:
            yield item

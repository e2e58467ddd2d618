"""Ranks, and communication between them.

A rank is one process of a job. Everything here also works in a single process. A function that
communicates must be called by every rank, in the same order; otherwise the other ranks wait until
`DISTRIBUTED.TIMEOUT` ends the job.
"""

import datetime
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import signals
from .errors import Preempted, UserError
from .log import logger
from .tree import map_tensors, tensors_in

__all__ = [
    "all_gather",
    "all_gather_items",
    "all_gather_with_grad",
    "all_reduce_sum",
    "broadcast",
    "gather_outputs",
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

_PROGRESS_SECONDS = 30
LONG_TIMEOUT = datetime.timedelta(days=7)

# The groups "host" and "unlimited" use gloo, so that sending objects never has to wait for a GPU.
_groups: dict[str, Any] = {}
_alone = _in_main_first = False

# The number of calls of `all_gather_with_grad`. A step reads it to see whether its loss made one.
gathers_with_grad = 0


def create_groups(timeout: datetime.timedelta) -> None:
    """Create the groups that this module communicates over. Every rank must call it."""
    _groups["host"] = dist.new_group(backend="gloo", timeout=timeout)
    _groups["unlimited"] = dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)
    _groups["world"] = dist.group.WORLD


def _group(name: str = "host") -> Any:
    if _groups.get("world") is not dist.group.WORLD:  # the script set up torch.distributed itself
        create_groups(dist.default_pg_timeout)
    return _groups[name]


def set_timeout(seconds: float) -> None:
    """Set how long a rank waits for the others before it gives up on the job."""
    if get_world_size() > 1:
        for group in _group(), _group("world"):
            group.set_timeout(datetime.timedelta(seconds=seconds))


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block, let each rank act as a job of one process.

    A rank can then fail in the block without leaving the others waiting for it.
    """
    global _alone
    earlier = _alone
    _alone = True
    try:
        yield
    finally:
        _alone = earlier


def get_world_size() -> int:
    """Return the number of ranks in the job, which is 1 for a single process."""
    return dist.get_world_size() if dist.is_initialized() and not _alone else 1


def get_rank() -> int:
    """Return this process's rank in the whole job, counted from 0."""
    return dist.get_rank() if dist.is_initialized() and not _alone else 0


def get_local_rank() -> int:
    """Return this process's rank among those on its machine, counted from 0."""
    return int(os.getenv("LOCAL_RANK", 0)) if dist.is_initialized() else 0


def get_local_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.getenv("LOCAL_WORLD_SIZE", 1)) if dist.is_initialized() else 1


def is_main_process() -> bool:
    """Return whether this process is rank 0, which writes the run's files."""
    return get_rank() == 0


def synchronize() -> None:
    """Wait until every rank has called this function."""
    if get_world_size() > 1:
        dist.barrier(_group())


def wait_for_all() -> None:
    """Like `synchronize`, but `DISTRIBUTED.TIMEOUT` does not limit the wait."""
    if get_world_size() > 1:
        dist.barrier(_group("unlimited"))


def all_gather(value: T) -> list[T]:
    """Collect one value from every rank. Every rank must call this.

    Args:
        value: This rank's value, which may be any picklable object. Keep tensors on the CPU.

    Returns:
        The values of all ranks, in rank order.
    """
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, _group())
    return values


def all_gather_items(items: Iterable[T]) -> list[T]:
    """Join the items of all ranks into one list. Every rank must call this.

    Args:
        items: This rank's items, which may be any picklable objects, as for `all_gather`.

    Returns:
        The items of all ranks, in rank order.
    """
    return list(itertools.chain(*all_gather(list(items))))


def all_gather_with_grad(tensor: Tensor) -> Tensor:
    """Concatenate a tensor from every rank, and pass gradients back. Every rank must call this.

    The gradient of each row flows back to the rank that the row came from. A loss therefore trains
    as it would in one process, whether each rank computes it over the whole result or compares only
    its own rows with the result.

    Args:
        tensor: This rank's rows, of shape (N, ...). N may differ between ranks, but the other
            dimensions and the dtype may not.

    Returns:
        The rows of all ranks in rank order, of shape (sum of N, ...).
    """
    global gathers_with_grad
    if not (_alone or torch.compiler.is_compiling()):
        gathers_with_grad += 1
    return tensor if get_world_size() == 1 else _Gather.apply(tensor)


def all_gather_tensors(tree: T, device: torch.device) -> list[T]:
    """Like `all_gather`, but the tensors in `tree` travel between devices, without gradients."""
    if get_world_size() == 1:
        return [tree]
    outlines = all_gather(map_tensors(lambda tensor: tensor.detach().to("meta"), tree))
    flat = [each.detach().to(device).contiguous().view(-1) for each in tensors_in(tree)]
    # A tensor of one element can count as contiguous with a stride that `view` refuses.
    own = [each.as_strided(each.shape, (1,)).view(torch.uint8) for each in flat]
    received = _Gather.apply(torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *own]))
    parts = iter(received.split([outline.nbytes for outline in tensors_in(outlines)]))
    return map_tensors(
        lambda outline: next(parts).clone().view(outline.dtype).view(outline.shape), outlines
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.lengths = all_gather(len(tensor))
        padded = tensor.new_zeros(max(ctx.lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in ctx.lengths]
        dist.all_gather(parts, padded, _group() if tensor.is_cpu else None)
        return torch.cat([part[:length] for part, length in zip(parts, ctx.lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # On a GPU, this shares DDP's communicator. That is safe because every rank queues this
        # reduction and DDP's in the same order.
        return all_reduce_sum(gradient).split(ctx.lengths)[get_rank()]


def broadcast(value: T) -> T:
    """Send a value from rank 0 to all ranks. Every rank must call this.

    Args:
        value: Any picklable object. It is ignored on every rank but rank 0.

    Returns:
        The value that rank 0 passed.
    """
    if get_world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0, group=_group())
    return box[0]


def decided_by_main(function: Callable[[], T]) -> T:
    """Run `function` on rank 0, and return its result, or raise its UserError, on every rank."""
    if get_world_size() == 1:
        return function()
    try:
        outcome: Any = function() if is_main_process() else None
    except UserError as error:
        outcome = UserError(str(error))
    outcome = broadcast(outcome)
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum a tensor over all ranks. Every rank must call this.

    Args:
        tensor: This rank's tensor, of the same shape and dtype on every rank. It is not changed.

    Returns:
        The sum, as a new tensor through which no gradient flows. In a single process, the result is
            `tensor` itself.
    """
    if get_world_size() == 1:
        return tensor
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_group() if total.is_cpu else None)
    return total


def any_rank(*flags: bool) -> list[bool]:
    """Return, for each flag, whether it is true on at least one rank."""
    return list(map(bool, _largest(*flags) if get_world_size() > 1 else flags))


def _largest(*numbers: float) -> list[float]:
    largest = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(largest, dist.ReduceOp.MAX, _group())
    return largest.tolist()


class StepVote:
    """`any_rank` for a loop of steps, which communicates only as often as is cheap.

    Slow steps vote every time. Fast steps vote about four times a second, and at least every 16
    steps. Each vote also settles the step of the next one, so all ranks vote at the same steps.
    """

    _PERIOD_S = 0.25
    _MAX_STEPS = 16

    def __init__(self) -> None:
        self._step = self._last_step = self._next_step = 0
        self._last_time = time.monotonic()

    def any_rank(self, *flags: bool, now: bool = False) -> list[bool]:
        """Return whether each flag is true on some rank, or all False if this step does not vote.

        Every rank must call this once in each step, and must keep a flag true until a vote has
        reported it. `now` forces a vote, and must be the same on every rank.
        """
        if get_world_size() == 1:
            return list(flags)
        self._step += 1
        if self._step < self._next_step and not now:
            return [False] * len(flags)
        step_seconds = (time.monotonic() - self._last_time) / (self._step - self._last_step)
        *agreed, slowest = _largest(*flags, step_seconds)
        # The first steps say little about the later ones, so the interval grows gradually.
        limit = min(self._MAX_STEPS, 1 + self._step // self._MAX_STEPS)
        self._next_step = self._step + min(limit, int(self._PERIOD_S / max(slowest, 1e-6)))
        self._last_step = self._step
        self._last_time = time.monotonic()
        return list(map(bool, agreed))


def shard(total: int) -> range:
    """Divide `total` items among the ranks, without padding. This does not communicate.

    Args:
        total: The number of items.

    Returns:
        The consecutive indices of this rank's items. The range may be empty, and the lengths of the
            ranks' ranges differ by at most one.
    """
    return split_evenly(range(total), get_world_size())[get_rank()]


def split_evenly(whole: range, parts: int) -> list[range]:
    """Cut a range into consecutive parts whose lengths differ by one at most, longest first."""
    size, extra = divmod(len(whole), parts)
    starts = [part * size + min(part, extra) for part in range(parts + 1)]
    return [whole[start:end] for start, end in itertools.pairwise(starts)]


@contextmanager
def main_process_first() -> Iterator[None]:
    """Let rank 0 run the block before the other ranks do, for example to download a file.

    Every rank must enter the block. `DISTRIBUTED.TIMEOUT` does not limit how long the other ranks
    wait. Code inside the block must not communicate, but it may use this context manager again.
    """
    global _in_main_first
    if get_world_size() == 1 or _in_main_first:
        yield
        return
    if not is_main_process():
        wait_for_all()
    _in_main_first = True
    try:
        yield
    finally:
        _in_main_first = False
    if is_main_process():
        wait_for_all()
    wait_for_all()


def interruptible(items: Iterable[T]) -> Iterator[T]:
    """Iterate over `items`, and stop all ranks together when one of them gets a stop signal.

    Use this for long loops in `Task.evaluate`. After a stop, the trainer saves, and the resumed run
    repeats the evaluation. The calls of a hook within a step cannot be repeated, so a loop in one
    of those is not interrupted. Every rank must run the loop to its end.

    Args:
        items: This rank's items. Their number may differ between ranks.

    Yields:
        Each of `items`.

    Raises:
        Preempted: On every rank, when one rank has received a stop signal.
    """
    done: Any = object()
    for item in itertools.chain(items, itertools.repeat(done)):
        wanted = signals.stop_requested() and signals.may_interrupt()
        stop, unfinished = any_rank(wanted, item is not done)
        if not unfinished:
            return
        if stop:
            raise Preempted("Stopped by a signal.")
        if item is not done:
            yield item


def gather_outputs(function: Callable[[T], Sequence[Tensor]], batches: Iterable[T]) -> list[Tensor]:
    """Apply `function` to every rank's batches, and join the results. Every rank must call this.

    The loop is `interruptible`, and logs its progress if it is long.

    Args:
        function: Maps a batch to one or more tensors, each with a row for each sample.
        batches: This rank's batches, of which there may be none.

    Returns:
        For each of the function's tensors, the rows of all ranks in rank order, on the CPU.
    """
    own = []
    reported = time.monotonic()
    for batch in interruptible(batches):
        own.append([tensor.detach().cpu() for tensor in function(batch)])
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            logger.info("Computed the outputs of %d batches so far.", len(own))
            reported = time.monotonic()
    return list(map(torch.cat, zip(*all_gather_items(own), strict=True)))

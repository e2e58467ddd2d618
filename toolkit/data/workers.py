"""Loader processes that survive a stop signal sent to the whole job, and die with their parent."""

import dataclasses
import gc
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from toolkit.config.plugins import load_plugin, loaded_plugins
from toolkit.config.section import keys_read
from toolkit.utils import UserError, seeding, torch_compat
from toolkit.utils import device as devices
from toolkit.utils.signals import STOP_SIGNALS

from .plan import BatchPlan


def map_in_workers(
    function: Callable[[Any], Any], jobs: Iterable[Any], plan: BatchPlan, workers: int | None = None
) -> Generator[Any, None, None]:
    """`function(job)` for each job, in order, computed ahead in `workers` processes.

    `workers` defaults to the plan's, and job i goes to worker i modulo that. With none, the jobs
    run here. Either way `function` may seed the global generators without shifting training's.
    Results are pinned for a GPU, but not moved to it. Closing the iterator ends the workers.
    """
    workers = plan.num_workers if workers is None else workers
    if workers == 0:
        for job in jobs:
            with seeding.isolated_rng():
                result = function(job)
            yield result
        return
    results = _start(function, jobs, plan, workers)
    try:
        for result in results:
            if isinstance(result, _Refusal):
                raise UserError(result.message)
            if isinstance(result, _WithReads):
                keys_read.update(result.keys)
                result = result.value
            yield result
    finally:
        torch_compat.stop_loader_workers(results)


@dataclasses.dataclass
class _Refusal:
    """A UserError on its way out of a worker, where raising would wrap it in a traceback."""

    message: str


@dataclasses.dataclass
class _WithReads:
    """A result, and the config keys read in its worker, of which the parent would not learn."""

    value: Any
    keys: set[tuple[str, str]]


class _Plugins:
    """Imports the parent's plugins when it is unpickled in a spawned worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_plugins, (loaded_plugins(),)


def _load_plugins(names: list[str]) -> list[str]:
    return [load_plugin(name).__name__ for name in names]


class _Jobs(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.plugins = _Plugins()  # first, so that the classes in `function` can be unpickled
        self.function, self.keys_known = function, len(keys_read)

    def __getitem__(self, job: Any) -> Any:
        try:
            result = self.function(job)
        except UserError as error:
            return _Refusal(str(error))
        if len(keys_read) == self.keys_known:
            return result
        self.keys_known = len(keys_read)
        return _WithReads(result, set(keys_read))


def _start(
    function: Callable[[Any], Any], jobs: Iterable[Any], plan: BatchPlan, workers: int
) -> Any:
    loader = DataLoader(
        _Jobs(function),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=devices.pins_memory(plan.device),
        worker_init_fn=_shield,
        multiprocessing_context=plan.start_method,
        generator=seeding.generator(plan.seed, "workers"),  # or it draws from the global one
    )
    if (plan.start_method or multiprocessing.get_start_method()) != "fork":
        multiprocessing.resource_tracker.ensure_running()  # starting it would unblock the signals
    # Workers inherit the mask, so they are shielded from their first instruction.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _unchanged(result: Any) -> Any:
    return result


def _shield(worker_id: int) -> None:
    gc.freeze()  # a full collection would touch, and so copy, every page shared with the parent
    if not hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(first_ppid: int) -> None:
    """Ignoring SIGTERM would hang the parent's exit, which ends its workers with that signal."""
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == first_ppid:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)

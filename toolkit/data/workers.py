"""Loader worker processes.

The workers ignore a stop signal that is sent to the whole job, and exit when their parent does.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from toolkit.config.plugins import load_plugin, loaded_plugins
from toolkit.config.section import keys_read
from toolkit.utils import UserError, seeding, torch_compat
from toolkit.utils.device import pins_memory
from toolkit.utils.signals import STOP_SIGNALS, blocked_in_children

from .plan import BatchPlan

#: A job's result, a UserError's message, and the config keys that the job was the first to read.
Answer = tuple[Any, str | None, Iterable[tuple[str, str]]]


def map_in_workers(
    function: Callable[[Any], Any], jobs: Iterable[Any], plan: BatchPlan
) -> Generator[Any]:
    """Yield `function(job)` for each job, in order, computed ahead in worker processes.

    Job i goes to worker i modulo `plan.num_workers`, and with 0 workers the jobs run in this
    process. In both cases `function` must seed the global generators before it draws from them,
    which does not affect the random numbers that training draws.

    For a GPU, the workers' results are put in pinned memory but are not moved to the device.
    Closing the iterator ends the workers.
    """
    answers: Iterator[Answer]
    if plan.num_workers:
        loader = DataLoader(
            _Jobs(function),
            batch_size=None,
            sampler=jobs,
            num_workers=plan.num_workers,
            collate_fn=_unchanged,
            pin_memory=pins_memory(plan.device),
            worker_init_fn=_shield,
            multiprocessing_context=plan.start_method,
            # Without its own generator, the DataLoader would draw from the global one.
            generator=seeding.generator(plan.seed, "workers"),
        )
        with blocked_in_children(plan.start_method):
            answers = iter(loader)
    else:
        answers = ((function(job), None, ()) for job in jobs)
    scratch = np.random.MT19937(0)
    try:
        while True:
            # With workers this protects nothing, but keeps a run independent of their number.
            with seeding.borrowed_generators(scratch):
                answer = next(answers, None)
            if answer is None:
                return
            result, refusal, keys = answer
            if refusal:
                raise UserError(refusal)
            keys_read.update(keys)
            yield result
    finally:
        if plan.num_workers:
            torch_compat.stop_loader_workers(answers)


class _Plugins:
    """Imports the parent's plugins when it is unpickled in a spawned worker."""

    def __reduce__(self) -> tuple[object, ...]:
        return _load_plugins, (loaded_plugins(),)


def _load_plugins(names: list[str]) -> None:
    for name in names:
        load_plugin(name)


class _Jobs(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        # The plugins come first, so that their classes exist when `function` is unpickled.
        self.plugins = _Plugins()
        self.function = function
        self.keys_known = set(keys_read)

    def __getitem__(self, job: Any) -> Answer:
        """Do a job. If a UserError were raised here, torch would add a traceback to it."""
        try:
            result = self.function(job)
        except UserError as error:
            return None, str(error), ()
        new_keys = keys_read - self.keys_known
        self.keys_known |= new_keys
        return result, None, new_keys


def _unchanged(result: object) -> Any:
    return result


def _shield(worker_id: int) -> None:
    # A full garbage collection would write to, and so copy, every page shared with the parent.
    gc.freeze()
    if not hasattr(signal, "sigtimedwait"):  # macOS cannot tell which process sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(first_ppid: int) -> None:
    """End this worker when its parent dies or sends it SIGTERM.

    An exiting parent ends its workers with SIGTERM and waits for them, so it would hang if the
    workers ignored every SIGTERM.
    """
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == first_ppid:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)

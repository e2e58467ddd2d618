"""The short runs of `toolkit check`. Each gets a new process, as a real resume would."""

import collections
import contextlib
import io
import json
import multiprocessing
import os
import random
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.config import load_config
from toolkit.data import BatchPlan, TrainLoader
from toolkit.engine import DefaultTrainer, HookBase, Preempted, launch
from toolkit.utils import device as devices
from toolkit.utils import digest, torch_compat
from toolkit.utils.errors import describe_failure

FACTS = "facts.json"
LIVE_STATE = "live_state.pth"

_STEPS_PER_EPOCH = 3
_MAX_DEPTH = 4


def in_new_process(function: Callable[..., None], *args: Any) -> tuple[int, str]:
    """Run `function(*args)` in a new, silent process. Return its exit status and error text."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that torch is imported once, not per run
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(sender, dict(os.environ), function, args))
    process.start()
    sender.close()
    try:
        outcome: tuple[int, str] = receiver.recv()
    except EOFError:
        outcome = (1, "the process died")
    process.join()
    return outcome


def _report(pipe: Any, env: dict[str, str], function: Callable[..., None], args: Any) -> None:
    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            function(*args)
        pipe.send((0, ""))
    except (Exception, Preempted) as error:
        pipe.send(describe_failure(error))


class _Stop(HookBase):
    def __init__(self, after_steps: int) -> None:
        self.after_steps = after_steps

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self.after_steps:
            os.kill(os.getpid(), signal.SIGTERM)


class _IdleParameters(HookBase):
    """Finds the trainable parameters that get no gradient in any optimizer, and never change."""

    def before_train(self) -> None:
        trainable = (
            entry for entry in self.trainer.task.named_parameters() if entry[1].requires_grad
        )
        self._waiting = {name: (parameter, digest(parameter)) for name, parameter in trainable}
        groups = (group for each in self.trainer.optimizers.values() for group in each.param_groups)
        self._optimized = {parameter for group in groups for parameter in group["params"]}

    def after_backward(self) -> None:
        for name, (parameter, _) in list(self._waiting.items()):
            if parameter.grad is not None and parameter in self._optimized:
                del self._waiting[name]

    def names(self) -> list[str]:
        return [name for name, (value, before) in self._waiting.items() if digest(value) == before]


class _ProbeTrainer(DefaultTrainer):
    """A trainer with tiny epochs, so that a few steps call every method of a hook."""

    stop_after = 0

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        loader = super().build_train_loader(dataset, plan)
        if loader.steps_per_epoch:
            loader.steps_per_epoch = min(loader.steps_per_epoch, _STEPS_PER_EPOCH)
        return loader

    def build_hooks(self) -> list[HookBase]:
        self.idle = _IdleParameters()
        return [*super().build_hooks(), _Stop(self.stop_after), self.idle]

    def unread_keys(self) -> list[str]:
        """Return the keys that were set but not read, without SOLVER keys if nothing is trained.

        A task that trains nothing may share a base recipe with a task that uses those keys.
        """
        return [key for key in super().unread_keys() if self.optimizers or "SOLVER" not in key]

    def schedules(self) -> dict[str, Any]:
        return self.loop.optimization.schedules


def build(config_file: str, overrides: list[Any]) -> None:
    """Build the run at full size, and record its device and the steps needed to run all phases."""
    trainer = DefaultTrainer(load_config(config_file, overrides))
    longest = max((phase.every for phase in trainer.task.phases()), default=1)
    facts = {
        "cycle": longest,
        "on_accelerator": trainer.device != devices.CPU,
        "accelerators": devices.accelerator_count(),
        "deterministic": trainer.cfg.DETERMINISTIC,
    }
    (trainer.output_dir / FACTS).write_text(json.dumps(facts))


def train(config_file: str, overrides: list[Any], stop_after: int = 0) -> None:
    _ProbeTrainer.stop_after = stop_after
    trainer = _ProbeTrainer(load_config(config_file, overrides), resume=True)
    trainer.train()
    facts = {"unread": trainer.unread_keys(), "idle": trainer.idle.names()}
    (trainer.output_dir / FACTS).write_text(json.dumps(facts))
    torch.save(dict(_live_state(trainer)), trainer.output_dir / LIVE_STATE)


def evaluate(config_file: str, overrides: list[Any], processes: int) -> None:
    launch(_evaluate, processes, args=(config_file, overrides), start_method="fork")


def _evaluate(config_file: str, overrides: list[Any]) -> None:
    DefaultTrainer.test(load_config(config_file, overrides))


def _live_state(trainer: _ProbeTrainer) -> Iterator[tuple[str, Any]]:
    """Yield the attributes of the plugins' objects, whether or not a checkpoint saves them."""
    objects: dict[str, Any] = {f"hook {i}": hook for i, hook in enumerate(trainer.hooks)}
    objects |= {name or "task": module for name, module in trainer.task.named_modules()}
    for name, each in trainer.schedules().items():
        objects |= {f"optimizer {name}": each.optimizer, f"schedule {name}": each.schedule}
    for place, thing in objects.items():
        if _is_foreign(thing):
            yield f"{type(thing).__name__} ({place})", _attributes(thing, depth=0)


def _is_foreign(thing: Any) -> bool:
    package = type(thing).__module__.partition(".")[0]
    return package not in ("toolkit", "torch", "builtins") and hasattr(thing, "__dict__")


def _attributes(thing: Any, depth: int) -> dict[str, Any]:
    skipped = (
        "trainer",
        "cfg",
        *torch_compat.MODULE_TABLES,
        *getattr(thing, "transient_state", ()),
    )
    return {
        name: _plain(value, depth + 1)
        for name, value in vars(thing).items()
        if name not in skipped and "_hooks" not in name and not name.startswith("_opt")
    }


def _plain(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value) if type(value).__module__ != "builtins" else value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.tolist())
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, random.Random):
        return hash(value.getstate()[1])
    if depth >= _MAX_DEPTH or isinstance(value, torch.nn.Module | Path):
        return None
    if isinstance(value, Mapping):
        items = value.items()
        return {str(k): _plain(v, depth + 1) for k, v in items if isinstance(k, str | int)}
    if isinstance(value, list | tuple | collections.deque | set):
        ordered = sorted(value, key=repr) if isinstance(value, set) else value
        return [_plain(item, depth + 1) for item in ordered]
    return _attributes(value, depth) if _is_foreign(value) else None

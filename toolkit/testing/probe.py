"""The short runs of `toolkit check`. Each gets a new process, as a real resume would.

A probe is a function that takes a function which loads the config, and returns what it found out.
"""

import io
import multiprocessing
import os
import pickle
import re
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import TypeVar

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, DatasetLike, TrainLoader
from toolkit.engine import DefaultTrainer, HookBase, launch
from toolkit.engine.step.proof import CHECKED, SplitError
from toolkit.utils import Results, State, UserError, comm, device, digest
from toolkit.utils.errors import describe_failure

from .compare import plain_attributes
from .source_line import line_of

T = TypeVar("T")
Load = Callable[[], CfgNode]

_STEPS_PER_EPOCH = 3
_SETTLING_STEPS = 1  # Tables and caches may move to the device once.

# torch's messages for a tensor on the wrong device, from checks that run before any kernel does.
_WRONG_DEVICE = re.compile(
    "device type tensor to numpy|on the same device|should be the same or input should be"
    "|Input type .* and (weight|bias) type|is on (cpu|CPU), but expected|not at the same device"
)


class Failure(Exception):
    """A check has failed, or its run has crashed. The message is the problem."""


def run(probe: Callable[[Load], T], load: Load, processes: int = 1) -> T:
    """Run a probe in new, silent processes, and return the result of rank 0.

    Raises:
        UserError, Preempted: if the run did. Any other error is raised as a `Failure`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # This imports torch once, and not for each run.
    with tempfile.NamedTemporaryFile() as result, ProcessPoolExecutor(1, context) as pool:
        try:
            pool.submit(_launch, probe, load, processes, dict(os.environ), result.name).result()
        except BrokenProcessPool:
            raise Failure("the process died") from None
        return pickle.load(result)


def _launch(
    probe: Callable[[Load], object], load: Load, processes: int, env: dict[str, str], result: str
) -> None:
    def main() -> None:
        found = probe(load)
        if comm.is_main_process():
            Path(result).write_bytes(pickle.dumps(found))

    os.environ.update(env)
    multiprocessing.set_start_method("fork", force=True)  # The loader's workers use this.
    try:
        with redirect_stdout(io.StringIO()):
            launch(main, processes, start_method="fork")
    except Exception as error:  # The parent may be unable to import the error's class.
        kind = UserError if isinstance(error, UserError) else Failure
        raise kind(describe_failure(error)[1].removeprefix("error: ")) from None


def build(load: Load) -> tuple[int, bool, int]:
    """Build the run at full size.

    Returns:
        The number of steps in which all phases run, whether two runs on the run's device may differ
        by rounding, and the number of accelerators.
    """
    trainer = DefaultTrainer(load())
    cycle = max((phase.every for phase in trainer.task.phases()), default=1)
    may_differ = trainer.device != device.CPU and not trainer.cfg.DETERMINISTIC
    return cycle, may_differ, device.accelerator_count()


def evaluate(load: Load) -> Results:
    return DefaultTrainer.test(load())


class _Training(HookBase):
    """Finds the trainable parameters that get no gradient in any optimizer, and can stop a run."""

    stop_after = 0

    def before_train(self) -> None:
        named = self.trainer.task.named_parameters()
        self.idle = {each: (name, digest(each)) for name, each in named if each.requires_grad}

    def after_backward(self) -> None:
        for optimizer in self.trainer.optimizers.values():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.idle.pop(parameter, None)

    def after_step(self) -> None:
        if self.trainer.iter + 1 == self.stop_after:
            os.kill(os.getpid(), signal.SIGTERM)


class _ShortEpochs(DefaultTrainer):
    """A trainer with tiny epochs, so that a few steps call every method of a hook."""

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        loader = super().build_train_loader(dataset, plan)
        if loader.steps_per_epoch:
            loader.steps_per_epoch = min(loader.steps_per_epoch, _STEPS_PER_EPOCH)
        return loader


def train(load: Load, stop_after: int = 0) -> State:
    """Train or resume, and send SIGTERM after `stop_after` steps.

    Returns:
        The run's `results`, its `unread` keys, its `idle` parameters, and the `attributes` of the
        plugins' objects, whether or not a checkpoint saves them.
    """
    trainer = _ShortEpochs(load(), resume=True)
    hook = _Training()
    hook.stop_after = stop_after
    trainer.hooks.append(hook)
    results = trainer.train()
    objects: dict[str, object] = {f"hook {i}": each for i, each in enumerate(trainer.hooks)}
    objects |= {name or "task": module for name, module in trainer.task.named_modules()}
    for name, each in trainer.optimization.schedules.items():
        objects |= {f"optimizer {name}": each.optimizer, f"schedule {name}": each.schedule}
    return {
        "results": results,
        # A task that trains nothing may share a base recipe with a task that uses the SOLVER keys.
        "unread": [
            key for key in trainer.unread_keys() if trainer.optimizers or "SOLVER" not in key
        ],
        "idle": [name for each, (name, before) in hook.idle.items() if digest(each) == before],
        "attributes": {
            f"{type(each).__name__} ({place})": plain_attributes(each)
            for place, each in objects.items()
        },
    }


class _Audit(HookBase):
    """Repeats the proof of the split on every batch, and compares the ranks' weights."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}

    def before_step(self) -> None:
        optimization = self.trainer.optimization
        try:
            verdict = optimization.proof.check_split(optimization.runners, self.trainer.chunks)
            if verdict != CHECKED:
                self.found["unchecked"] = verdict
        except SplitError as error:
            self.found.setdefault("split", str(error))

    def after_step(self) -> None:
        own = {name: digest(value) for name, value in self.trainer.task.named_parameters()}
        ranks = comm.all_gather(own)
        drifted = [name for name in own if ranks[0][name] != ranks[-1][name]]
        if drifted:
            self.found["drift"] = f"After step {self.trainer.iter}, {drifted[0]} differs"
            self.trainer.stop_early()


def audit(load: Load) -> dict[str, str]:
    """Train, and describe any `drift` of weights, and a `split` that is wrong or `unchecked`."""
    trainer = DefaultTrainer(load())
    hook = _Audit()
    trainer.hooks.append(hook)
    trainer.train()
    return hook.found


def train_on_stand_in(load: Load) -> State:
    """Train and evaluate on the stand-in device.

    Returns:
        One entry: `fault` if a GPU would refuse the run, `unable` if the stand-in cannot run it, or
        else `waits`, the lines that wait for the device in at least half of the steps.
    """
    device.restrict_to_gpus([])
    cfg = load()
    from .stand_in import DeviceRuleError, ledger

    steps: list[list[tuple[str, str]]] = []

    class Waits(HookBase):
        def before_step(self) -> None:
            if self.trainer.iter > _SETTLING_STEPS:
                steps.append(list(ledger.waits))
            ledger.waits.clear()

    try:
        trainer = DefaultTrainer(cfg)
        trainer.hooks.insert(0, Waits())
        trainer.train()
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        is_fault = isinstance(error, DeviceRuleError) or _WRONG_DEVICE.search(str(error))
        reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
        return {"fault" if is_fault else "unable": f"{line_of(error)}: {reason}."}
    counts = Counter(site for waits in steps for site in waits)
    waits = [
        f"{line} waits for the device in {count} of {len(steps)} steps ({reason})."
        for (line, reason), count in counts.items()
        if 2 * count >= len(steps)
    ]
    return {"waits": waits}

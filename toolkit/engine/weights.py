"""A task's part of a checkpoint, and loading weights into a task.

A checkpoint has the model under `model`, its moving average under `ema`, and the task's other state
under `task`. The state of modules that only training needs is under `training_only`. Parameters
that are left out have a digest instead: under `frozen`, or under `training_only` if the task can be
used without them.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.files import Checkpoint, open_checkpoint
from toolkit.checkpoint.migrations import FORMAT_VERSION
from toolkit.checkpoint.shards import is_sharded, local, shard_like
from toolkit.checkpoint.snapshot import write_gathered
from toolkit.checkpoint.weights import fit_weights, load_part
from toolkit.config import CfgNode
from toolkit.config.section import to_plain
from toolkit.modeling import MomentumCopy
from toolkit.runs import weights_path
from toolkit.tasks import Task
from toolkit.utils import CheckpointState, StrPath, UserError, comm, credentials, tensors_in
from toolkit.utils.digests import digest, raw_bytes

from .parallel.replay import computed
from .parallel.sharded import is_sharding

_MODEL = "model."


def checkpoint_reader(cfg: CfgNode) -> Callable[[str], CheckpointState]:
    """Return a function that opens each checkpoint once. Under FSDP, the tensors stay on disk."""
    lazily = is_sharding(cfg)
    verify = not lazily or comm.get_local_rank() == 0
    return cache(lambda path: open_checkpoint(path, lazily, verify))


def open_weights(cfg: CfgNode, path: StrPath) -> Checkpoint:
    """Open a file of weights, or those that a run's folder stands for, on all ranks."""
    path = weights_path(path)
    with comm.main_process_first():
        return Checkpoint(path, checkpoint_reader(cfg)(path))


def load_model(task: Task, weights: Checkpoint, strict: bool) -> None:
    """Load `MODEL.WEIGHTS` into the task's model. Unless `strict`, a part may stay as it is."""
    settings = task.cfg.MODEL
    into = settings.WEIGHTS_INTO
    if not strict:
        adapted: Any = task.adapt_checkpoint(dict(weights.state))
        weights = Checkpoint(weights.path, adapted)
    elif into:
        raise UserError(
            "MODEL.WEIGHTS_INTO would leave the rest of the model untrained, so it cannot be used "
            'to evaluate. Give weights for the whole model, and set MODEL.WEIGHTS_INTO "".'
        )
    load_part(task.model, weights, settings.WEIGHTS_KIND, into, not strict, settings.WEIGHTS_FROM)


def _is_for_training(task: Task, name: str) -> bool:
    return name.partition(".")[0] in task.training_only


def _digest(weight: torch.Tensor) -> str:
    return digest(raw_bytes(computed(weight)))


def frozen_digests(task: Task) -> dict[str, str]:
    """Return the digests of the frozen parameters that checkpoints leave out, by name.

    They are those of the modules that only training needs, or under `CHECKPOINT.SKIP_FROZEN` all of
    them. Call this function before the task is sharded.
    """
    everywhere = task.cfg.CHECKPOINT.SKIP_FROZEN
    saved = task.state_dict()
    # A momentum copy has no gradients, but its weights change, so it must be saved.
    moving = {p for m in task.modules() if isinstance(m, MomentumCopy) for p in m.parameters()}
    return {
        name: _digest(p)
        for name, p in task.named_parameters(remove_duplicate=False)
        if (everywhere or _is_for_training(task, name))
        and not p.requires_grad
        and name in saved
        and p not in moving
    }


def weights_digest(task: Task) -> str:
    """Return a digest of this rank's part of the task's tensors."""
    return digest(*map(local, tensors_in(task.state_dict())))


def task_state(task: Task, digests: dict[str, str], whole: bool = True) -> CheckpointState:
    """Return a checkpoint without the average and the training state. No tensor is copied.

    Args:
        task: the task.
        digests: the result of `frozen_digests`.
        whole: keep every parameter that inference needs, even if it has a digest.
    """
    state: CheckpointState = {
        "format_version": FORMAT_VERSION,
        "iteration": task.step,
        "config": credentials.hide_all(to_plain(task.cfg)),
        "info": task.info,
        "model": {},
        "task": {},
    }
    if task.training_only:
        state["training_only"] = {"weights": {}, "frozen": {}}
    for name, value in task.state_dict().items():
        if _is_for_training(task, name):
            kind = "frozen" if name in digests else "weights"
            state["training_only"][kind][name] = digests.get(name, value)
        elif name in digests and not whole:
            state.setdefault("frozen", {})[name] = digests[name]
        else:
            state["model" if name.startswith(_MODEL) else "task"][name.removeprefix(_MODEL)] = value
    return state


def restore_task(task: Task, checkpoint: Checkpoint, kind: str, verify: bool = True) -> None:
    """Load a task's whole state from a checkpoint, strictly. `kind` picks raw or averaged weights.

    If the checkpoint leaves out frozen parameters, the task must already hold them. With `verify`,
    they are compared with the checkpoint's digests.
    """
    state = checkpoint.state
    own = task.state_dict()
    weights = {_MODEL + name: value for name, value in checkpoint.weights(kind).items()}
    weights |= state["task"]
    frozen = state.get("frozen", {})
    if task.training_only and "training_only" in state:
        weights |= state["training_only"]["weights"]
        frozen = frozen | state["training_only"]["frozen"]
    for name, expected in frozen.items():
        if name not in own or (verify and _digest(own[name]) != expected):
            raise UserError(
                f"{checkpoint.path} leaves out frozen weights, and they are no longer the same: "
                f"{name} differs. Restore the weights that the run started from."
            )
        weights[name] = own[name]
    for name in weights:
        if name in own and is_sharded(own[name]):
            weights[name] = shard_like(weights[name], own[name])
    fit_weights(task, weights, checkpoint.path)
    task.step = state["iteration"]


def save_task(task: Task, path: StrPath) -> None:
    """Write a task's weights, config and `info` to a checkpoint, for a loop of your own.

    `load_task`, evaluation and prediction accept the file. A run cannot resume from it, because it
    has no optimizer state. Every rank must call this function, and rank 0 writes.

    Args:
        task: the task, which may be sharded with FSDP.
        path: the file to write. It is replaced atomically.

    Raises:
        UserError: if the task's state holds a value that a checkpoint could not load again.
        RunError: if the file cannot be written.
    """
    state = task_state(task, {})
    state.pop("training_only", None)
    write_gathered(Path(path), state)

"""A task's part of a checkpoint, and loading weights into a task.

A checkpoint has the model under `model`, its moving average under `ema`, and the task's other state
under `task`. The state of modules that only training needs is under `training_only`. Parameters
that are left out have a digest instead: under `frozen`, or under `training_only` if the task can be
used without them.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from toolkit.checkpoint.files import open_checkpoint
from toolkit.checkpoint.gathering import write_gathered
from toolkit.checkpoint.migrations import FORMAT_VERSION
from toolkit.checkpoint.shards import is_sharded, local, shard_like
from toolkit.checkpoint.snapshot import snapshot
from toolkit.checkpoint.weights import fit_weights, load_part, select_weights
from toolkit.config import CfgNode
from toolkit.config.section import to_plain
from toolkit.modeling import MomentumCopy
from toolkit.runs import weights_path
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, credentials
from toolkit.utils.digests import digest, raw_bytes

from .parallel.replay import computed
from .parallel.sharded import is_sharding

_MODEL = "model."


class Checkpoint(NamedTuple):
    """A file of weights, and its contents."""

    path: str
    state: dict[str, Any]


def open_weights(cfg: CfgNode, path: str | Path = "") -> Checkpoint:
    """Open `path`, or else `MODEL.WEIGHTS`, on all ranks. Under FSDP, the tensors stay on disk."""
    path = weights_path(path or cfg.MODEL.WEIGHTS)
    lazily = is_sharding(cfg)
    verify = not lazily or comm.get_local_rank() == 0
    with comm.main_process_first():
        return Checkpoint(path, open_checkpoint(path, lazily, verify))


def load_model(task: Task, weights: Checkpoint, strict: bool) -> None:
    """Load `MODEL.WEIGHTS` into the task's model. Unless `strict`, a part may stay as it is."""
    settings = task.cfg.MODEL
    if settings.WEIGHTS_INTO and strict:
        raise UserError(
            "MODEL.WEIGHTS_INTO would leave the rest of the model untrained, so it cannot be used "
            'to evaluate. Give weights for the whole model, and set MODEL.WEIGHTS_INTO "".'
        )
    load_part(
        task.model,
        weights.state if strict else task.adapt_checkpoint(weights.state),
        source=weights.path,
        kind=settings.WEIGHTS_KIND,
        into=settings.WEIGHTS_INTO,
        allow_new_head=not strict,
        part=settings.WEIGHTS_FROM,
    )


def _is_for_training(task: Task, name: str) -> bool:
    return name.partition(".")[0] in task.training_only


def frozen_digests(task: Task, everywhere: bool) -> dict[str, str]:
    """Return the digests of frozen parameters, by name. Call it before the task is sharded.

    They are those of the modules that only training needs, or with `everywhere` all of them.
    """
    # A momentum copy has no gradients, but its weights change, so it must be saved.
    moving = {p for m in task.modules() if isinstance(m, MomentumCopy) for p in m.parameters()}
    saved = task.state_dict().keys()
    return {
        name: digest(raw_bytes(computed(p)))
        for name, p in task.named_parameters(remove_duplicate=False)
        if (everywhere or _is_for_training(task, name))
        and not p.requires_grad
        and name in saved
        and p not in moving
    }


def weights_digest(task: Task) -> str:
    """Return a digest of this rank's part of the task's tensors."""
    return digest(*[local(each) for each in task.state_dict().values() if torch.is_tensor(each)])


def task_state(
    task: Task,
    averages: Mapping[str, torch.Tensor] | None,
    digests: Mapping[str, str],
    whole: bool = True,
) -> dict[str, Any]:
    """Return a checkpoint without its training state. The tensors are not copied.

    Args:
        task: the task.
        averages: the moving averages of the model's tensors, if there are any.
        digests: the result of `frozen_digests`.
        whole: keep every parameter that inference needs, even if it has a digest.
    """
    model, others, frozen = {}, {}, {}
    for_training: dict[str, dict[str, Any]] = {"weights": {}, "frozen": {}}
    for name, value in task.state_dict().items():
        if _is_for_training(task, name):
            kind = "frozen" if name in digests else "weights"
            for_training[kind][name] = digests.get(name, value)
        elif name in digests and not whole:
            frozen[name] = digests[name]
        elif name.startswith(_MODEL):
            model[name.removeprefix(_MODEL)] = value
        else:
            others[name] = value
    state = {
        "format_version": FORMAT_VERSION,
        "iteration": task.step,
        "config": credentials.hide_all(to_plain(task.cfg)),
        "info": task.info,
        "model": model,
        "task": others,
    }
    if averages is not None:
        state["ema"] = model | dict(averages)
    if frozen:
        state["frozen"] = frozen
    if task.training_only:
        state["training_only"] = for_training
    return state


def restore_task(task: Task, checkpoint: Checkpoint, kind: str, verify: bool = True) -> None:
    """Load a task's whole state from a checkpoint, strictly. `kind` picks raw or averaged weights.

    If the checkpoint leaves out frozen parameters, the task must already hold them. With `verify`,
    they are compared with the checkpoint's digests.
    """
    path, state = checkpoint
    own, frozen = task.state_dict(), state.get("frozen", {})
    model = select_weights(state | {"frozen": None}, kind, path)
    weights = {_MODEL + name: value for name, value in model.items()} | state["task"]
    if task.training_only and "training_only" in state:
        weights |= state["training_only"]["weights"]
        frozen = frozen | state["training_only"]["frozen"]
    for name, expected in frozen.items():
        if name not in own or (verify and digest(raw_bytes(computed(own[name]))) != expected):
            raise UserError(
                f"{path} leaves out frozen weights, and they are no longer the same: {name} "
                "differs. Restore the weights that the run started from."
            )
        weights[name] = own[name]
    for name, value in weights.items():
        if name in own and is_sharded(own[name]):
            weights[name] = shard_like(value, own[name])
    fit_weights(task, weights, path)
    task.step = state["iteration"]


def save_task(task: Task, path: str | os.PathLike[str]) -> None:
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
    state = task_state(task, None, {})
    state.pop("training_only", None)
    write_gathered(Path(path), snapshot(state, lambda tensor, name: tensor))

"""A task's part of a checkpoint: `model`, `ema`, `task` (its other state) and `frozen`."""

from collections.abc import Mapping
from typing import Any

import torch

from toolkit.checkpoint.shards import is_sharded, shard_like
from toolkit.checkpoint.weights import fit_weights, select_weights
from toolkit.engine.parallel.replay import computed
from toolkit.modeling import MomentumCopy
from toolkit.tasks import Task
from toolkit.utils import UserError
from toolkit.utils.digests import digest, raw_bytes

_MODEL = "model."


def task_state(
    task: Task, averages: Mapping[str, torch.Tensor] | None, frozen: Mapping[str, str]
) -> dict[str, Any]:
    """Return the task's state, not copied, without the parameters named in `frozen`."""
    whole = {name: value for name, value in task.state_dict().items() if name not in frozen}
    model = {name.removeprefix(_MODEL): v for name, v in whole.items() if name.startswith(_MODEL)}
    state: dict[str, Any] = {"model": model}
    if averages is not None:
        state["ema"] = model | dict(averages)
    state["task"] = {name: value for name, value in whole.items() if not name.startswith(_MODEL)}
    return state | ({"frozen": dict(frozen)} if frozen else {})


def frozen_digests(task: Task) -> dict[str, str]:
    """Return each frozen parameter's digest, by its name in the task. Call it before sharding."""
    parameters = task.named_parameters(remove_duplicate=False)
    saved = task.state_dict().keys()
    # A momentum copy has no gradients, but its weights change, so it must be saved.
    moving = {p for m in task.modules() if isinstance(m, MomentumCopy) for p in m.parameters()}
    return {
        name: digest(raw_bytes(computed(p)))
        for name, p in parameters
        if not p.requires_grad and name in saved and p not in moving
    }


def restore_task(task: Task, state: Mapping[str, Any], kind: str, source: str) -> None:
    """Load a task's whole state from a checkpoint, strictly. `kind` picks raw or averaged weights.

    If the checkpoint leaves out frozen parameters, the task must already hold them. They are
    compared with the checkpoint's digests.
    """
    own = task.state_dict()
    for name, expected in state.get("frozen", {}).items():
        if name not in own or digest(raw_bytes(computed(own[name]))) != expected:
            raise UserError(
                f"{source} leaves out frozen weights, and the base is no longer the same: {name} "
                "differs. Restore the weights that the run started from."
            )
    model = select_weights({**state, "frozen": None}, kind, source)
    weights = {_MODEL + name: value for name, value in model.items()} | state["task"]
    weights |= {name: own[name] for name in state.get("frozen", {})}
    for name, value in weights.items():
        if name in own and is_sharded(own[name]):
            weights[name] = shard_like(value, own[name])
    fit_weights(task, weights, source)

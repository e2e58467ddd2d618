"""An exponential moving average of the model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toolkit.checkpoint.shards import local, shard_like
from toolkit.config import CfgNode
from toolkit.solver.groups import BATCH_NORM
from toolkit.tasks import Task
from toolkit.utils import UserError, torch_compat

# An average in which the initial weights have a larger share does not stand for the trained model.
_MAX_INITIAL_SHARE = 1 / 3


def ema_decay(settings: CfgNode, update: int) -> float:
    """Return the decay for the update with this number, counted from 1."""
    limit = 1.0
    if settings.WARMUP == "ratio":
        limit = (1 + update) / (10 + update)
    elif settings.WARMUP == "power":
        limit = 1 - (1 + (update - 1) / settings.INV_GAMMA) ** -settings.POWER
    return min(settings.DECAY, limit)


class Ema:
    """Averages the trained parameters and BatchNorm statistics after each step that updates them.

    Frozen parameters and other buffers are not copied: the averaged model uses the live ones.
    `phases` holds the names of the phases that train the model.
    """

    updates = 0

    def __init__(self, model: nn.Module, settings: CfgNode, phases: set[str]) -> None:
        self.settings = settings
        self.phases = phases
        tracked: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        for module in model.modules():
            if isinstance(module, BATCH_NORM):
                tracked += [b for b in module.buffers() if b.is_floating_point()]
        copies = {tensor: tensor.detach().clone() for tensor in tracked}
        named = model.state_dict(keep_vars=True).items()
        self.averages = {n: copies[t] for n, t in named if torch.is_tensor(t) and t in copies}
        self._live = [local(tensor.detach()) for tensor in copies]
        self._average = list(map(local, copies.values()))

    def update(self, stepped_phases: Sequence[str]) -> None:
        if not self.phases.isdisjoint(stepped_phases):
            self.updates += 1
            weight = 1 - ema_decay(self.settings, self.updates)
            torch_compat.foreach_lerp_(self._average, self._live, weight)

    def is_trained(self, further_updates: int = 0) -> bool:
        """Return whether the initial weights have faded from the average."""
        updates = self.updates + further_updates
        # Both warm-ups all but forget them in the first update.
        return self.settings.WARMUP != "none" or self.settings.DECAY**updates <= _MAX_INITIAL_SHARE

    def refuse_short_run(self, task: Task, steps: int) -> None:
        """Raise a UserError if the average would not be trained at the end of the run."""
        periods = [phase.every for phase in task.phases() if phase.name in self.phases]
        updates = steps // min(periods, default=1)
        decay = self.settings.DECAY
        if not self.is_trained(updates):
            raise UserError(
                f"With EMA.DECAY {decay} and no warm-up, the average would still be "
                f"{decay**updates:.0%} the initial weights after the run's {steps} steps, "
                "and it is the average that is scored. Set EMA.WARMUP ratio, or lower EMA.DECAY."
            )

    def swap(self) -> None:
        """Exchange the model's weights and their averages. Two calls restore both exactly."""
        for live, average in zip(self._live, self._average, strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)

    def load(self, averages: Mapping[str, Tensor], updates: int) -> None:
        self.updates = updates
        for name, average in self.averages.items():
            average.copy_(shard_like(averages[name], average))

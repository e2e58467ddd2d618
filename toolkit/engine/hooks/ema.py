"""An exponential moving average of the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from toolkit.checkpoint.shards import local, shard_like
from toolkit.config import CfgNode
from toolkit.solver.groups import BATCH_NORM
from toolkit.utils import torch_compat

from .base import HookBase


def ema_decay(settings: CfgNode, update: int) -> float:
    """Return the decay for the update with this number, counted from 1."""
    limit = 1.0
    if settings.WARMUP == "ratio":
        limit = (1 + update) / (10 + update)
    elif settings.WARMUP == "power":
        limit = 1 - (1 + (update - 1) / settings.INV_GAMMA) ** -settings.POWER
    return float(min(settings.DECAY, limit))


class Ema(HookBase):
    """Averages the trained parameters and BatchNorm statistics after each step that updates them.

    Frozen parameters and other buffers are not copied: the averaged model uses the live ones.
    `phases` holds the names of the phases that train the model.
    """

    def __init__(self, model: nn.Module, settings: CfgNode, phases: set[str]) -> None:
        self.settings, self._phases = settings, phases
        self.updates = 0
        tracked: list[torch.Tensor] = [p for p in model.parameters() if p.requires_grad]
        for module in model.modules():
            if isinstance(module, BATCH_NORM):
                tracked += [b for b in module.buffers() if b.is_floating_point()]
        copies = {tensor: tensor.detach().clone() for tensor in tracked}
        named = model.state_dict(keep_vars=True).items()
        self.averages = {n: copies[t] for n, t in named if torch.is_tensor(t) and t in copies}
        self._live = [local(tensor.detach()) for tensor in copies]
        self._average = [local(tensor) for tensor in copies.values()]

    def after_step(self) -> None:
        if not self._phases.isdisjoint(self.trainer.stepped_phases):
            self.updates += 1
            weight = 1 - ema_decay(self.settings, self.updates)
            torch_compat.foreach_lerp_(self._average, self._live, weight)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the averaged weights into the model for the duration of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, average in zip(self._live, self._average, strict=True):
            held = live.clone()
            live.copy_(average)
            average.copy_(held)

    def load_averages(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name, average in self.averages.items():
            average.copy_(shard_like(saved[name], average))

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]

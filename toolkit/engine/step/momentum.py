"""Updating a task's momentum copies after each step."""

from collections.abc import Collection

import torch

from toolkit.checkpoint.shards import local
from toolkit.modeling.momentum import MomentumCopy
from toolkit.utils import torch_compat


class Follower:
    """Moves the weights of one `MomentumCopy` towards those of the modules that it follows.

    Under FSDP the copy and its sources are sharded in the same way, so each rank updates only its
    own shards.

    Args:
        copy: the momentum copy to update.
        phases: the names of the phases that train the followed modules.
    """

    def __init__(self, copy: MomentumCopy, phases: Collection[str]) -> None:
        self.copy, self.phases = copy, set(phases)

    @torch.no_grad()
    def start(self) -> None:
        """Copy the weights again, because the copy was made before `MODEL.WEIGHTS` was loaded."""
        for own, followed in self.copy.pairs():
            local(own).copy_(local(followed))

    @torch.no_grad()
    def follow(self, stepped_phases: Collection[str], progress: float) -> None:
        if not self.phases.isdisjoint(stepped_phases):
            pairs = self.copy.pairs()
            own = [local(tensor) for tensor, _ in pairs]
            followed = [local(tensor) for _, tensor in pairs]
            torch_compat.foreach_lerp_(own, followed, 1 - self.copy.momentum_at(progress))

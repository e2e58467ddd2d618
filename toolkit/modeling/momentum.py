"""A teacher network whose weights are a moving average of the trained weights."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn


class MomentumCopy(nn.Module):
    """An exponential moving average of some modules, for use as a teacher.

    Assign the copy to an attribute of a task. The trainer then sets it to the weights that training
    starts from, updates it after each step that trains the original modules, and saves it with the
    task.

    By default the copy's BatchNorm layers use the statistics of the current batch. With
    `MomentumCopy(...).eval()` they use the moving average of the originals' running statistics
    instead, and dropout is off.

    Args:
        *modules: the modules to follow. Calling the copy runs their copies in this order.
        momentum: the fraction of its own weights that the copy keeps in each update.
        final_momentum: the momentum at the end of the run, which is approached along half a cosine.
            By default the momentum is constant.

    Raises:
        ValueError: if either momentum is not from 0 to 1.
    """

    def __init__(
        self, *modules: nn.Module, momentum: float = 0.99, final_momentum: float | None = None
    ) -> None:
        super().__init__()
        self.momentum = momentum
        self.final_momentum = momentum if final_momentum is None else final_momentum
        if not (0 <= momentum <= 1 and 0 <= self.final_momentum <= 1):
            raise ValueError("momentum and final_momentum must be from 0 to 1")
        # A tuple does not register its members as submodules, so they are not saved a second time.
        self.sources = modules
        self.copies = nn.ModuleList(copy.deepcopy(modules)).requires_grad_(False)

    @torch.no_grad()
    def forward(self, inputs: object) -> Any:
        """Run the copies one after the other, without gradients.

        Args:
            inputs: what the first module takes.

        Returns:
            The output of the last module's copy.
        """
        for module in self.copies:
            inputs = module(inputs)
        return inputs

    def momentum_at(self, progress: float) -> float:
        """Compute the momentum at a point in the run.

        Args:
            progress: the fraction of the run that is done, from 0 to 1.

        Returns:
            A value between `momentum` and `final_momentum`.
        """
        remaining = (1 + math.cos(math.pi * progress)) / 2
        return self.final_momentum + (self.momentum - self.final_momentum) * remaining

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """List the tensors that an update averages.

        Returns:
            A (copy, original) pair for each floating-point parameter and buffer.
        """
        own, followed = (
            [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
            for modules in (self.copies, self.sources)
        )
        return [pair for pair in zip(own, followed, strict=True) if pair[0].is_floating_point()]

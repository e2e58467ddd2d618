"""A teacher whose weights trail those of the modules that are trained."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn


class MomentumCopy(nn.Module):
    """A moving average of `modules`, which it runs one after the other, without gradients.

    Make it an attribute of a task, and the trainer does the rest. The copy starts as the weights
    that training starts from, moves after each step that trains them, and is saved with the task.

    Its BatchNorms use the statistics of their batch. After `MomentumCopy(...).eval()` they use the
    average of the running statistics instead, and dropout is off.

    Args:
        momentum: the share of its own weights that the copy keeps in a step.
        final_momentum: what `momentum` becomes by the end of the run, along half a cosine.
    """

    def __init__(
        self, *modules: nn.Module, momentum: float = 0.99, final_momentum: float | None = None
    ) -> None:
        super().__init__()
        self.momentum = momentum
        self.final_momentum = momentum if final_momentum is None else final_momentum
        for name in "momentum", "final_momentum":
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {getattr(self, name)}")
        self.sources = modules  # in a tuple, so that they are not saved a second time
        self.copies = nn.ModuleList(copy.deepcopy(modules)).requires_grad_(False)

    @torch.no_grad()
    def forward(self, inputs: Any) -> Any:
        for module in self.copies:
            inputs = module(inputs)
        return inputs

    def momentum_at(self, progress: float) -> float:
        """The momentum once the share `progress` of the run is done."""
        remaining = (1 + math.cos(math.pi * progress)) / 2
        return self.final_momentum + (self.momentum - self.final_momentum) * remaining

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each floating-point parameter and buffer of the copy, with the one that it follows."""
        own, followed = (
            [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
            for modules in (self.copies, self.sources)
        )
        return [pair for pair in zip(own, followed, strict=True) if pair[0].is_floating_point()]

"""Several optimizers that act, and are saved, as one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer


class Combined(Optimizer):
    """Steps each of `parts`. They share their parameter groups and their state with this one."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts, self.defaults = list(parts), parts[0].defaults
        for part in parts:
            self.state.update(part.state)
        self.share()
        self.register_load_state_dict_post_hook(lambda _: self.share())  # loading replaces both

    def share(self) -> None:
        groups = iter(self.param_groups)
        for part in self.parts:
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            if isinstance(part, Combined):
                part.share()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be given a function that computes the loss and gradients again."""
    if hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step"):
        return True  # the usual form of SAM, whose closure is optional only in its signature
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty

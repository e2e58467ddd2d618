"""Several optimizers that are stepped and saved as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from toolkit.utils import signature_of


class Combined(Optimizer):
    """An optimizer that steps each of `parts`, which share its parameter groups and its state."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts, self.defaults = list(parts), parts[0].defaults
        for part in parts:
            self.state.update(part.state)
        self.share()
        # Loading replaces `param_groups` and `state` with new objects, which must be shared again.
        self.register_load_state_dict_post_hook(lambda _: self.share())

    def share(self) -> None:
        """Point each part at this optimizer's `param_groups` and `state`."""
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
    """Whether `optimizer.step` requires a function that recomputes the loss and the gradients."""
    if hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step"):
        # The usual implementation of SAM needs a closure, although its signature makes it optional.
        return True
    closure = signature_of(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty

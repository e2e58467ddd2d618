"""The registry of optimizers, and the base classes of the toolkit's own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.utils import Registry, signature_of

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[Group]

_OF_TORCH = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind is not Optimizer
}

OPTIMIZER_REGISTRY = Registry(
    "optimizer", lambda name: _OF_TORCH.get(name.lower()), "any class of torch.optim"
)
"""The optimizers that `SOLVER.OPTIMIZER` can name.

An entry is a class or function that returns a `torch.optim.Optimizer`. It receives `params`, `lr`,
`weight_decay`, `module` (the module to train) and `cfg` if its signature names them. Every
optimizer class of `torch.optim` is also found by its name, without being registered.
"""


class GroupOptimizer(Optimizer):
    """An optimizer that updates the weights of one group at a time."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss of `closure`, if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: Group) -> None:
        raise NotImplementedError


def buffers_of(optimizer: Optimizer, weights: list[Tensor], key: str) -> list[Tensor]:
    """Return one entry of each weight's state. An entry that is missing starts as zeros."""
    for weight in weights:
        if optimizer.state[weight].get(key) is None:
            optimizer.state[weight][key] = torch.zeros_like(weight)
    return [optimizer.state[weight][key] for weight in weights]


class Combined(Optimizer):
    """An optimizer that steps each of `parts`, which share its parameter groups and its state."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        self.defaults = parts[0].defaults
        for part in parts:
            self.state.update(part.state)
        self.share()
        # Loading replaces `param_groups` and `state` with new objects, which must be shared again.
        self.register_load_state_dict_post_hook(lambda _: self.share())

    def share(self) -> None:
        """Point each part at this optimizer's `param_groups` and `state`."""
        groups = iter(self.param_groups)
        for part in self.parts:
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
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

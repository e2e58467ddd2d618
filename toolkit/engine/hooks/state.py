"""The state of a list of hooks, as one part of a checkpoint."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from toolkit.utils import UserError
from toolkit.utils.tree import map_tensors

from .base import HookBase


class HookStates:
    """Saves each hook's state under its class's name, and notes which tensors were on the device.

    `hooks` is a function that returns the hooks, because a script may still add a hook after the
    trainer is built.
    """

    def __init__(self, hooks: Callable[[], Sequence[HookBase]], device: torch.device) -> None:
        self.hooks, self.device = hooks, device

    def _by_name(self) -> dict[str, HookBase]:
        """Name the hooks: `toolkit.Name` for built-in ones, and `Name#2` for a class's second."""
        counts: collections.Counter[str] = collections.Counter()
        named = {}
        for hook in self.hooks():
            name = "toolkit." * type(hook).__module__.startswith("toolkit.") + type(hook).__name__
            counts[name] += 1
            named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
        return named

    def state_dict(self) -> dict[str, Any]:
        states = {name: s for name, hook in self._by_name().items() if (s := hook.state_dict())}
        on_device = {name: _on_device(state) for name, state in states.items()}
        return {"hooks": states, "hooks_on_device": on_device}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        hooks = self._by_name()
        for name, own in state["hooks"].items():
            if name not in hooks:
                raise UserError(
                    f"The checkpoint holds the state of a hook {name}, which this run lacks."
                )
            hooks[name].load_state_dict(_placed(own, state["hooks_on_device"][name], self.device))


def _on_device(state: Any) -> list[bool]:
    """For each tensor in `state`, whether it is on an accelerator."""
    flags: list[bool] = []
    map_tensors(lambda tensor: flags.append(not tensor.is_cpu), state)
    return flags


def _placed(state: Any, on_device: list[bool], device: torch.device) -> Any:
    flags = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state)

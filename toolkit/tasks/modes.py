"""Deciding which of a task's modules are in training mode while the task trains."""

from collections.abc import Iterator

from torch import nn

from toolkit.solver.groups import BATCH_NORM, is_frozen
from toolkit.utils import log_caveat

Modes = dict[str, bool]
"""Whether each of some modules is in training mode, by the module's name."""


def chosen_modes(task: nn.Module) -> Modes:
    """Return the modes that a task's author chose on purpose, by module name.

    Call this on a newly built task. A value of True means training mode. These count as a choice:

    - Eval mode on a frozen module, or on a single layer inside a module that is in training mode.
      Eval mode on a whole trainable model does not count, because `from_pretrained` returns models
      that way.
    - Training mode on a frozen copy of trained weights, such as a momentum encoder.
    """
    trained = [p for p in task.parameters() if p.requires_grad]
    modes: Modes = {}
    for name, module, parent in _outermost_frozen_and_layers(task):
        if not is_frozen(module):
            if parent.training and not module.training:
                modes[name] = False
        elif not any(map(_depends_on_mode, module.modules())):
            continue
        elif not module.training or _is_copy(module, trained):
            modes |= {inner: child.training for inner, child in module.named_modules(prefix=name)}
        elif parent is task and name != "model":
            log_caveat(
                "%s is frozen, so it runs in eval mode, without dropout or batch statistics. Call "
                "its eval() to confirm that, or override the task's train() to change it.",
                name,
            )
    return modes


def _outermost_frozen_and_layers(
    parent: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    for name, child in parent.named_children():
        is_layer = not list(child.children())
        if is_frozen(child) or (is_layer and _depends_on_mode(child)):
            yield prefix + name, child, parent
        else:
            yield from _outermost_frozen_and_layers(child, f"{prefix}{name}.")


def _depends_on_mode(module: nn.Module) -> bool:
    """Return whether the mode may matter. It does for few torch layers, but may for any other."""
    if not type(module).__module__.startswith("torch.nn."):
        return True
    dropout = "Dropout" in type(module).__name__ or getattr(module, "dropout", False)
    return isinstance(module, BATCH_NORM | nn.RReLU) or bool(dropout)


def _is_copy(module: nn.Module, trained: list[nn.Parameter]) -> bool:
    matrices = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    return bool(matrices) and all(
        any(
            own.shape == other.shape and own.device == other.device and own.equal(other)
            for other in trained
        )
        for own in matrices
    )


def set_training_modes(task: nn.Module, chosen: Modes) -> None:
    """Put frozen BatchNorms and frozen modules beside `model` in eval mode, then apply `chosen`."""
    helpers = set(task.children()) - {task.model}
    for module in task.modules():
        if (module in helpers or isinstance(module, BATCH_NORM)) and is_frozen(module):
            module.eval()
    for name, module in task.named_modules():
        module.training = chosen.get(name, module.training)

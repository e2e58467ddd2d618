"""From an image classifier to the network that gives its features."""

from typing import Any

from torch import nn

from .features import get_head


def without_head(model: nn.Module) -> nn.Module:
    """`model`, changed in place to return what its head was given.

    The other weights keep their names, so they load into the whole classifier under a new head.

    Raises:
        UserError: if `get_head` finds no head.
    """
    reset_classifier: Any = getattr(model, "reset_classifier", None)
    if reset_classifier is not None:  # timm's own way, which also knows of a second head
        reset_classifier(0)
        return model
    head = get_head(model)
    for name in [name for name, module in model.named_modules() if module is head]:
        model.set_submodule(name, nn.Identity())
    return model

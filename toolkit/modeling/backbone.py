"""Turning an image classifier into a backbone that returns features."""

from typing import Any

from torch import nn

from .features import get_head


def without_head(model: nn.Module) -> nn.Module:
    """Remove a classifier's head in place, so that the model returns the head's input.

    The remaining weights keep their names, so they can later be loaded into the whole classifier
    with a new head.

    Args:
        model: an image classifier. If it has timm's `reset_classifier` method, that method is used.
            Otherwise the layer that `get_head` finds is replaced by `nn.Identity`.

    Returns:
        The same `model`. If its head was linear, it now maps images to features (N, D).

    Raises:
        UserError: if `get_head` finds no head.
    """
    reset_classifier: Any = getattr(model, "reset_classifier", None)
    if reset_classifier is not None:  # timm's method also removes a distilled model's second head
        reset_classifier(0)
        return model
    head = get_head(model)
    for name in [name for name, module in model.named_modules() if module is head]:
        model.set_submodule(name, nn.Identity())
    return model

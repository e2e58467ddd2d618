"""One way to reach the head and the features of any image classifier."""

from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from toolkit.utils import UserError


class Features(NamedTuple):
    """What one forward pass of a classifier computed."""

    logits: Tensor
    #: (N, D), the input of the head.
    embedding: Tensor
    #: (N, C, H, W), the input of the last average pooling layer; None if there is no such layer.
    feature_map: Tensor | None

    def pooled(self, pool: Literal["avg", "max"] = "avg") -> Tensor:
        """One vector per image. Without a feature map, as in a ViT, it is the embedding."""
        if self.feature_map is None:
            return self.embedding
        return self.feature_map.amax((2, 3)) if pool == "max" else self.feature_map.mean((2, 3))


def get_head(model: nn.Module) -> nn.Module:
    """The layer that makes the logits: `model.get_classifier()`, or else the last `nn.Linear`."""
    get_classifier: Any = getattr(model, "get_classifier", None)
    if get_classifier is not None:
        head = get_classifier()
        return head[0] if isinstance(head, tuple) else head  # distilled timm models have two
    for kind in nn.Linear, nn.Conv2d:  # SqueezeNet classifies with a convolution
        layers = [module for module in model.modules() if isinstance(module, kind)]
        if layers:
            return layers[-1]
    raise UserError(
        f"{type(model).__name__} has no Linear layer to serve as its head. Give it a "
        "get_classifier() method that returns the layer that makes the logits."
    )


def forward_features(model: nn.Module, images: Tensor) -> Features:
    """Run `model` once on normalised `images`, in its current mode and with gradients if on."""
    seen: dict[str, Tensor] = {}

    def keep_map(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen["map"] = inputs[0]

    def keep_head_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen["head"] = inputs[0]

    head = get_head(model)
    with ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(keep_head_input))
        for module in model.modules():
            if isinstance(module, nn.AdaptiveAvgPool2d):
                hooks.enter_context(module.register_forward_pre_hook(keep_map))
        logits = model(images)
    if "head" not in seen:
        raise UserError(
            f"{type(model).__name__} never calls {head}, which was taken for its head. Give it a "
            "get_classifier() method that returns the layer that makes the logits."
        )
    embedding = seen["head"]
    if embedding.ndim == 4:  # a convolutional head, whose output is averaged afterwards
        return Features(logits, embedding.mean((2, 3)), embedding)
    return Features(logits, embedding, seen.get("map"))

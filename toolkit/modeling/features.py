"""One way to reach the head and the features of any image classifier."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.utils import UserError


class Features(NamedTuple):
    """What one forward pass of a classifier computed."""

    logits: Tensor
    #: (N, D), the input of the head.
    embedding: Tensor
    #: (N, C, H, W), the last map that was averaged over space; None if there is no such map.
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
    head, seen = get_head(model), list[Tensor]()
    with head.register_forward_pre_hook(lambda _, x: seen.append(x[0])), _PoolWatcher() as watcher:
        logits = model(images)
    if not seen:
        raise UserError(
            f"{type(model).__name__} never calls {head}, which was taken for its head. Give it a "
            "get_classifier() method that returns the layer that makes the logits."
        )
    embedding = seen[-1]
    if embedding.ndim == 4:  # a convolutional head, whose output is averaged afterwards
        return Features(logits, embedding.mean((2, 3)), embedding)
    return Features(logits, embedding, watcher.last_input)


class _PoolWatcher(TorchFunctionMode):
    """Notes the last map that is averaged over space, whether by a layer or by a function."""

    last_input: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.adaptive_avg_pool2d and args:
            self.last_input = args[0]
        elif (func is Tensor.mean or func is torch.mean) and args and args[0].ndim == 4:
            dims = args[1] if len(args) > 1 else kwargs.get("dim")
            if isinstance(dims, list | tuple) and {dim % 4 for dim in dims} == {2, 3}:
                self.last_input = args[0]
        return func(*args, **kwargs)

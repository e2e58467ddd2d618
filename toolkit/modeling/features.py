"""Finding or removing the head of any image classifier, and finding its features."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.utils import UserError


class Features(NamedTuple):
    """The results of one forward pass of a classifier, as `forward_features` returns them.

    Attributes:
        logits: the model's output, (N, K) for K classes.
        embedding: the input of the head, (N, D). If the head is a convolution, this is its input
            averaged over height and width.
        feature_map: the last map that the model averaged over height and width, (N, C, H, W), or
            None if there is no such map. If the head is a convolution, this is its input.
    """

    logits: Tensor
    embedding: Tensor
    feature_map: Tensor | None

    def pooled(self, pool: Literal["avg", "max"] = "avg") -> Tensor:
        """Pool the feature map into one vector per image.

        Args:
            pool: `avg` takes the mean over height and width, and `max` takes the maximum.

        Returns:
            A tensor (N, C). If there is no feature map, as in a ViT, the result is `embedding`.
        """
        if self.feature_map is None:
            return self.embedding
        return self.feature_map.amax((2, 3)) if pool == "max" else self.feature_map.mean((2, 3))


def get_head(model: nn.Module) -> nn.Module:
    """Find the layer of a classifier that computes the logits.

    Args:
        model: an image classifier.

    Returns:
        The result of `model.get_classifier()` if the model has that method (the first head, if
        there are two). Otherwise the last `nn.Linear`, or failing that the last `nn.Conv2d`.

    Raises:
        UserError: if the model has neither that method nor such a layer.
    """
    if hasattr(model, "get_classifier"):
        head = model.get_classifier()  # type: ignore[operator]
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
    """Run a classifier once, and return its logits together with its intermediate features.

    The model stays in its current mode, training or eval, and gradients are recorded unless the
    caller has turned them off.

    Args:
        model: an image classifier whose head `get_head` can find.
        images: a normalised batch (N, C, H, W), on the model's device.

    Returns:
        The logits, the input of the head, and the last feature map.

    Raises:
        UserError: if the model has no head, or its forward pass never calls the head.
    """
    head = get_head(model)
    seen = list[Tensor]()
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
    if hasattr(model, "reset_classifier"):  # It also removes a distilled model's second head.
        model.reset_classifier(0)  # type: ignore[operator]
    else:
        names = {module: name for name, module in model.named_modules()}
        model.set_submodule(names[get_head(model)], nn.Identity())
    return model


class _PoolWatcher(TorchFunctionMode):
    """Records the last map that a layer or a function averages over height and width."""

    last_input: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.adaptive_avg_pool2d and args:
            self.last_input = args[0]
        elif func in (Tensor.mean, torch.mean) and args and args[0].ndim == 4:
            dims = args[1] if len(args) > 1 else kwargs.get("dim")
            if isinstance(dims, list | tuple) and {dim % 4 for dim in dims} == {2, 3}:
                self.last_input = args[0]
        return func(*args, **kwargs)

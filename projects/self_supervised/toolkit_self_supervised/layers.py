"""Building blocks for the methods. In shapes, V is the number of views and N that of images."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.utils.device import without_autocast


class Mlp(nn.Sequential):
    """Linear layers with BatchNorm and ReLU between them, for projectors and predictors.

    It maps a tensor (..., first width) to (..., last width). BatchNorm treats all leading
    dimensions together as the batch.

    Args:
        *widths: the width of the input, of each hidden layer, and of the output.
        standardize: end with a BatchNorm that has no learned parameters. This prevents all outputs
            from drifting in one direction, as those of a student and its teacher otherwise do in
            the first steps.

    Raises:
        ValueError: if a width is below 1.
    """

    def __init__(self, *widths: int, standardize: bool = False) -> None:
        if min(widths) < 1:
            raise ValueError(f"every layer's width must be at least 1, not {min(widths)}")
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
        layers.append(nn.Linear(widths[-2], widths[-1], bias=not standardize))
        if standardize:
            layers.append(nn.BatchNorm1d(widths[-1], affine=False))
        super().__init__(*layers)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, -2)).unflatten(0, input.shape[:-1])


def over_views(network: nn.Module, views: Sequence[Tensor]) -> Tensor:
    """Run a network on several views. Consecutive views of the same shape share a forward pass.

    Args:
        network: maps images (N, C, H, W) to vectors (N, D).
        views: V batches (N, C, H, W) of the same N images. Their heights and widths may differ.

    Returns:
        The outputs (V, N, D).
    """
    outputs = [network(torch.cat(list(run))) for _, run in groupby(views, Tensor.size)]
    return torch.cat(outputs).unflatten(0, (len(views), -1))


def mean_over_pairs(losses: Tensor) -> Tensor:
    """Average a loss over all images and all pairs of two different views.

    Args:
        losses: a tensor (V, W, N) whose entry (v, w, n) is the loss between the views v and w of
            image n. Entries with v equal to w get the weight 0, and must still be finite.

    Returns:
        The mean, as a scalar.
    """
    others = 1 - torch.eye(*losses.shape[:2], device=losses.device)
    return (losses.mean(2) * others).sum() / others.sum()


def full_precision(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate a loss function so that it computes in float32 under mixed precision.

    Dividing by a low temperature would otherwise magnify the rounding error of a cosine.

    Args:
        loss: a function whose first positional argument is a tensor.

    Returns:
        A function that casts its positional floating-point tensors to float32, and calls `loss`
        with autocast off. Keyword arguments are passed on unchanged.
    """

    @wraps(loss)
    def in_float32(*arguments: Any, **options: Any) -> Tensor:
        cast = [
            each.float() if torch.is_tensor(each) and each.is_floating_point() else each
            for each in arguments
        ]
        with without_autocast(cast[0].device):
            return loss(*cast, **options)

    return in_float32


def require_positive(**arguments: float) -> None:
    """Check that a method's arguments are above 0.

    Args:
        **arguments: the values to check, under the names that the message should use.

    Raises:
        ValueError: if a value is not above 0. When a task is built from a config, the toolkit adds
            the config key to the message.
    """
    for name, value in arguments.items():
        if not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")

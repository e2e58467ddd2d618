"""What the methods are built from. Shapes are written with V views of N images."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Mlp(nn.Sequential):
    """Linear layers through `widths`, with BatchNorm and ReLU between them, on (..., widths[0]).

    Args:
        standardize: end with a BatchNorm that has no weights. Outputs then cannot all drift one
            way, which a student and its teacher otherwise do in their first steps.
    """

    def __init__(self, *widths: int, standardize: bool = False) -> None:
        if min(widths) < 1:
            raise ValueError(f"every layer's width must be at least 1, not {min(widths)}")
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(widths[:-1]):
            layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
        layers.append(nn.Linear(widths[-2], widths[-1], bias=not standardize))
        layers += [nn.BatchNorm1d(widths[-1], affine=False)] if standardize else []
        super().__init__(*layers)

    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = super().forward(input.flatten(0, -2))
        return rows.reshape(*input.shape[:-1], -1)


def over_views(network: nn.Module, views: Sequence[Tensor]) -> Tensor:
    """The outputs (V, N, D) of `network` for `views`. Neighbours of one size share a pass."""
    runs = itertools.groupby(views, key=lambda view: view.shape)
    outputs = torch.cat([network(torch.cat(list(run))) for _, run in runs])
    return outputs.reshape(len(views), len(views[0]), -1)


def mean_over_pairs(losses: Tensor) -> Tensor:
    """The mean of `losses` (V, W, N) between view v and view w of each image, where v is not w."""
    others = 1 - torch.eye(*losses.shape[:2], device=losses.device)
    return (losses.mean(2) * others).sum() / others.sum()


def full_precision(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make `loss` compute in float32 under AMP: a low temperature magnifies a cosine's rounding."""

    @functools.wraps(loss)
    def in_float32(first: Tensor, *others: Any, **options: Any) -> Tensor:
        arguments = [
            each.float() if torch.is_tensor(each) and each.is_floating_point() else each
            for each in (first, *others)
        ]
        if not torch.is_autocast_enabled(first.device.type):
            return loss(*arguments, **options)
        with torch.autocast(first.device.type, enabled=False):
            return loss(*arguments, **options)

    return in_float32


def require_positive(**arguments: float) -> None:
    """Raises ValueError, which the user sees with the key, unless all are above 0."""
    for name, value in arguments.items():
        if not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")

"""The two losses of HSIVI, a minimax game whose value is the Fisher divergence from the teacher.

Averaged over all the ways to reach x_k, a layer's `target` is the noise prediction of the sampler's
own marginal distribution. The auxiliary network f learns that average, and the sampler phi then
moves it towards the teacher's prediction. Both losses sum over a sample's elements.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .hierarchy import Hierarchy, NoisePredictor


class Draw(NamedTuple):
    """A training batch: for each row a layer `k`, its input x_{k+1} and its noise `z`."""

    above: Tensor
    k: Tensor
    z: Tensor
    labels: Tensor | None = None


def draw_batch(phi: Hierarchy, count: int, num_classes: int = 0, antithetic: bool = False) -> Draw:
    """Run phi from pure noise down to a random layer for each of `count` rows.

    With `antithetic`, rows come in pairs that differ only in the sign of z. The largest term of
    both gradients is odd in z, so it cancels within a pair. Only half as many rows then need to
    pass through the upper layers.
    """
    distinct = (count + 1) // 2 if antithetic else count
    layers = phi.draw_layers(distinct)
    k = layers.to(phi.times.device, non_blocking=True)
    labels = torch.randint(num_classes, (distinct,), device=k.device) if num_classes else None
    above = phi.inputs_of(layers, torch.randn(distinct, *phi.shape, device=k.device), labels)
    z = torch.randn_like(above)
    rows = torch.arange(count, device=k.device) % distinct
    signed = torch.cat([z, -z])[:count]
    return Draw(above[rows], k[rows], signed, None if labels is None else labels[rows])


def auxiliary_loss(phi: Hierarchy, f: NoisePredictor, draw: Draw, power: float = 2) -> Tensor:
    """Return the loss of f. Each layer is weighted by its noise level to the given `power`."""
    with torch.no_grad():
        x, target = phi(*draw)
    error = f(x, phi.times[draw.k], draw.labels) - target
    return _weighted_mean(error.square(), phi.spread[draw.k] ** power)


def sampler_loss(
    phi: Hierarchy, f: NoisePredictor, teacher: NoisePredictor, draw: Draw, power: float = 2
) -> Tensor:
    """The loss of phi. Its gradient must pass through both f and the teacher into x_k."""
    x, target = phi(*draw)
    wanted = teacher(x, phi.times[draw.k], draw.labels)
    gap = f(x, phi.times[draw.k], draw.labels) - wanted
    return _weighted_mean(2 * gap * (target - wanted) - gap.square(), phi.spread[draw.k] ** power)


def _weighted_mean(terms: Tensor, weights: Tensor) -> Tensor:
    return (weights * terms.flatten(1).sum(dim=1)).mean()

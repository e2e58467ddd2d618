"""The batches of HSIVI, a minimax game whose value is the Fisher divergence from the teacher.

Averaged over all the ways to reach x_k, a layer's `target` is the noise prediction of the sampler's
own marginal distribution. The auxiliary network f learns that average, and the sampler phi then
moves it towards the teacher's prediction. Both losses sum over a sample's elements.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.config import CfgNode

from .hierarchy import Hierarchy


class Draw(NamedTuple):
    """A training batch, in which each row is the output x_k of a random layer of phi.

    Attributes:
        inputs: The arguments of a noise predictor: x_k, its times (B,), and labels (B,) or None.
        target: The exact noise prediction for x_k given x_{k+1}. It is the layer's noise, times the
            noise level of x_k over the layer's deviation.
        weights: Each row's weight (B,) in the losses.
    """

    inputs: tuple[Tensor | None, ...]
    target: Tensor
    weights: Tensor

    def mean(self, terms: Tensor) -> Tensor:
        return (self.weights * terms.flatten(1).sum(dim=1)).mean()


def draw_batch(phi: Hierarchy, count: int, num_classes: int, keys: CfgNode) -> Draw:
    """Run phi from pure noise down to a random layer for each of `count` rows.

    Only that last layer has gradients. With `ANTITHETIC` in `keys`, rows come in pairs that differ
    only in the sign of its noise. The largest term of both gradients is odd in that noise, so it
    cancels within a pair. Only half as many rows then need to pass through the upper layers.
    """
    distinct = (count + 1) // 2 if keys.ANTITHETIC else count
    device = phi.times.device
    # Mirrored pairs of layers balance high and low. The layers stay on the CPU, so that choosing
    # the rows for a layer does not wait for a GPU.
    half = torch.randint(phi.num_layers, [distinct // 2 + 1])
    layers = torch.cat([half, phi.num_layers - 1 - half])[:distinct]
    labels = torch.randint(num_classes, [distinct], device=device) if num_classes else None
    x = torch.randn(distinct, *phi.shape, device=device)
    with torch.no_grad():
        for layer in range(phi.num_layers - 1, 0, -1):
            rows = (layers < layer).nonzero()[:, 0].to(device, non_blocking=True)
            if len(rows):
                chosen = None if labels is None else labels[rows]
                mean, std = phi(x[rows], torch.full_like(rows, layer), chosen)
                x[rows] = mean + std * torch.randn_like(mean)
    z = torch.randn_like(x)
    rows = torch.arange(count, device=device) % distinct
    z = torch.cat([z, -z])[:count]
    k = layers.to(device, non_blocking=True)[rows]
    labels = None if labels is None else labels[rows]
    mean, std = phi(x[rows], k, labels)
    weights = phi.spread[k].flatten() ** keys.LAYER_WEIGHT_POWER
    return Draw((mean + std * z, phi.times[k], labels), z * phi.spread[k] / std, weights)

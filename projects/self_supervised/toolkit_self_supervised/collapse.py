"""Noticing that a network gives every image nearly the same output."""

import logging

import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import CAVEAT

logger = logging.getLogger(__name__)

_LEAST_SPREAD, _LEAST_DIMENSIONS = 0.02, 1.5
_IMAGES_TO_COUNT_DIMENSIONS = 16


def measure(vectors: Tensor) -> dict[str, float]:
    """How different the rows of `vectors` (N, D) are, once they are scaled to unit length.

    Returns:
        `spread`, their root mean square distance from their mean, from 0 to 1; and `dimensions`,
        the number of directions that share the variance: (Σλ)² / Σλ² over its eigenvalues λ.
    """
    units = F.normalize(vectors.cpu().double())
    centred = units - units.mean(0)
    products = centred @ centred.T if len(units) < units.shape[1] else centred.T @ centred
    variance = products.trace()
    dimensions = variance.square() / products.square().sum().clamp_min(1e-300)
    return {"spread": float((variance / len(units)).sqrt()), "dimensions": float(dimensions)}


def warn_if_collapsed(name: str, measured: dict[str, float], images: int, step: int) -> bool:
    """Whether `measured`, from `measure` on so many `images`, shows a collapse."""
    if images > 1 and measured["spread"] < _LEAST_SPREAD:
        sign = f"all images give nearly the same (spread {measured['spread']:.2g})"
    elif images >= _IMAGES_TO_COUNT_DIMENSIONS and measured["dimensions"] < _LEAST_DIMENSIONS:
        sign = f"they vary in only {measured['dimensions']:.1f} dimensions"
    else:
        return False
    logger.warning(
        "The %s have collapsed at step %d: %s. Unless %s/spread and %s/dimensions recover, lower "
        "SOLVER.BASE_LR or the weight decay, or give the teacher more momentum.",
        *(name, step, sign, name, name),
        extra=CAVEAT,
    )
    return True

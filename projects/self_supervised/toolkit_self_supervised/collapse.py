"""Detecting a collapse, in which a network gives nearly the same output for every image."""

import logging

import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import CAVEAT

logger = logging.getLogger(__name__)

_LEAST_SPREAD, _LEAST_DIMENSIONS = 0.02, 1.5
_IMAGES_TO_COUNT_DIMENSIONS = 16


def measure(vectors: Tensor) -> dict[str, float]:
    """Measure how much the rows of `vectors` (N, D) differ, after scaling them to unit length.

    Returns:
        `spread` is the root mean square distance of the rows from their mean, from 0 to 1.
        `dimensions` is the effective number of directions in which the rows vary: (Σλ)² / Σλ² over
        the eigenvalues λ of their covariance.
    """
    units = F.normalize(vectors.cpu().double())
    centred = units - units.mean(0)
    products = centred @ centred.T if len(units) < units.shape[1] else centred.T @ centred
    variance = products.trace()
    dimensions = variance.square() / products.square().sum().clamp_min(1e-300)
    return {"spread": float((variance / len(units)).sqrt()), "dimensions": float(dimensions)}


def warn_if_collapsed(name: str, measured: dict[str, float], images: int, step: int) -> bool:
    """Warn and return True if `measured`, taken from `images` images, shows a collapse."""
    if images > 1 and measured["spread"] < _LEAST_SPREAD:
        sign = f"all images give nearly the same (spread {measured['spread']:.2g})"
    elif images >= _IMAGES_TO_COUNT_DIMENSIONS and measured["dimensions"] < _LEAST_DIMENSIONS:
        sign = f"they vary in only {measured['dimensions']:.1f} dimensions"
    else:
        return False
    logger.warning(
        f"The {name} have collapsed at step {step}: {sign}. Unless {name}/spread and "
        f"{name}/dimensions recover, lower SOLVER.BASE_LR or the weight decay, or give the teacher "
        "more momentum.",
        extra=CAVEAT,
    )
    return True

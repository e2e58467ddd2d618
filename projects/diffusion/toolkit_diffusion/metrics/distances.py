"""FID and KID between two sets of feature vectors, computed in double precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

KID_CHUNK = 5000


@dataclass(frozen=True)
class Statistics:
    """The statistics of N feature vectors of size D.

    Attributes:
        mean: The mean (D,), in float64.
        covariance: The covariance (D, D), in float64.
        features: The vectors themselves (N, D), which only KID needs.
    """

    mean: Tensor
    covariance: Tensor
    features: Tensor | None = None

    @classmethod
    def of(cls, features: Tensor) -> "Statistics":
        """Compute the statistics of `features` (N, D), and keep the features for KID."""
        precise = features.double()
        return cls(precise.mean(dim=0), torch.atleast_2d(precise.T.cov()), features)


def frechet_distance(first: Statistics, second: Statistics) -> float:
    """Return FID: the squared Fréchet distance between two Gaussians (Heusel et al., 2017).

    `first` and `second` give the Gaussians' means and covariances, for features of the same size.
    """
    jitter = 1e-8 * torch.eye(len(first.mean), dtype=torch.double)
    one, other = first.covariance + jitter, second.covariance + jitter
    values, vectors = torch.linalg.eigh(one)
    root = vectors * values.abs().sqrt() @ vectors.T
    shared = torch.linalg.eigvalsh(root @ other @ root).abs().sqrt().sum()
    offset = (first.mean - second.mean).square().sum()
    return float(offset + one.trace() + other.trace() - 2 * shared)


def kernel_distance(first: Tensor, second: Tensor, chunk: int = KID_CHUNK) -> float:
    """Return KID: the unbiased squared MMD under a cubic kernel (Bińkowski et al., 2018).

    Both sets are cut into the same number of consecutive parts, and the parts' estimates are
    averaged. The result can be negative.

    Args:
        first: Features (N, D), with N at least 2.
        second: Features (M, D), with M at least 2.
        chunk: The most rows in one part.
    """
    sizes = len(first), len(second)
    parts = min(math.ceil(max(sizes) / chunk), min(sizes) // 2)
    # If one set is far larger than the other, its parts can exceed `chunk`, so they are cut short.
    pairs = zip(first.tensor_split(parts), second.tensor_split(parts), strict=True)
    return sum(_squared_mmd(x[:chunk].double(), y[:chunk].double()) for x, y in pairs) / parts


def _squared_mmd(x: Tensor, y: Tensor) -> float:
    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T).div_(a.shape[1]).add_(1).pow_(3)

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(x) + within(y) - 2 * kernel(x, y).mean())

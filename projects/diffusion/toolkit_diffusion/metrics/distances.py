"""FID and KID between two sets of feature vectors, computed in double precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

KID_CHUNK = 5000


@dataclass(frozen=True)
class Statistics:
    """The mean and covariance of a set of features and, where KID is wanted, the set itself."""

    mean: Tensor
    covariance: Tensor
    features: Tensor | None = None

    @classmethod
    def of(cls, features: Tensor) -> "Statistics":
        precise = features.double()
        return cls(precise.mean(dim=0), torch.atleast_2d(precise.T.cov()), features)


def frechet_distance(first: Statistics, second: Statistics) -> float:
    """The squared Fréchet distance between two Gaussians (Heusel et al., 2017)."""
    jitter = 1e-8 * torch.eye(len(first.mean), dtype=torch.double)
    one, other = first.covariance + jitter, second.covariance + jitter
    values, vectors = torch.linalg.eigh(one)
    root = vectors * values.abs().sqrt() @ vectors.T
    shared = torch.linalg.eigvalsh(root @ other @ root).abs().sqrt().sum()
    offset = (first.mean - second.mean).square().sum()
    return float(offset + one.trace() + other.trace() - 2 * shared)


def kernel_distance(first: Tensor, second: Tensor, chunk: int = KID_CHUNK) -> float:
    """The unbiased squared MMD under a cubic kernel (Bińkowski et al., 2018); it may be negative.

    Both sets are cut into equally many consecutive parts, and the parts' estimates are averaged.
    """
    sizes = len(first), len(second)
    parts = min(math.ceil(max(sizes) / chunk), min(sizes) // 2)
    # Far more real than generated samples would otherwise leave parts that are too large.
    pairs = zip(first.tensor_split(parts), second.tensor_split(parts), strict=True)
    return sum(_squared_mmd(x[:chunk].double(), y[:chunk].double()) for x, y in pairs) / parts


def _squared_mmd(x: Tensor, y: Tensor) -> float:
    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T).div_(a.shape[1]).add_(1).pow_(3)

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(x) + within(y) - 2 * kernel(x, y).mean())

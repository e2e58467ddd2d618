"""Nearest neighbours joined with a classifier (after Jia et al., 2021, arXiv:2112.08459)."""

from . import datasets, stored  # noqa: F401  (they register their parts)
from .bank import FeatureBank
from .config import add_config
from .features import unlimited
from .losses import KnnFocal, KnnRegularized, KnnWeightedLoss
from .task import KnnTask

__all__ = [
    "FeatureBank",
    "KnnFocal",
    "KnnRegularized",
    "KnnTask",
    "KnnWeightedLoss",
    "add_config",
    "unlimited",
]

"""FID and KID: the distances, the feature extractors and the reference statistics."""

from .distances import Statistics, frechet_distance, kernel_distance
from .evaluator import FidEvaluator
from .extractors import EXTRACTOR_REGISTRY, Extractor
from .reference import extract, read_statistics, reference_statistics

__all__ = [
    "EXTRACTOR_REGISTRY",
    "Extractor",
    "FidEvaluator",
    "Statistics",
    "extract",
    "frechet_distance",
    "kernel_distance",
    "read_statistics",
    "reference_statistics",
]

"""Datasets, augmentation and loaders."""

from .loader import Chunk, MapLoader, TrainLoader
from .plan import BatchPlan
from .registry import DATASET_REGISTRY, SAMPLER_REGISTRY
from .stream import StreamLoader, eval_batches

__all__ = [
    "DATASET_REGISTRY",
    "SAMPLER_REGISTRY",
    "BatchPlan",
    "Chunk",
    "MapLoader",
    "StreamLoader",
    "TrainLoader",
    "eval_batches",
]

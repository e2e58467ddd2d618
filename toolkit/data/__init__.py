"""Datasets, augmentation and loaders."""

from .datasets.base import ImageFiles, ResidentImages
from .datasets.build import build_dataset, join_and_split
from .datasets.folder import find_images
from .datasets.views import match_classes
from .image_io import read_image
from .image_loader import ImageLoader, build_image_loader, image_eval_batches
from .image_spec import ImageSpec, describe_images
from .loader import Chunk, MapLoader, TrainLoader
from .plan import BatchPlan
from .registry import DATASET_REGISTRY, SAMPLER_REGISTRY
from .stream import StreamLoader, eval_batches
from .transforms.base import BatchMix, BatchTransform
from .transforms.registry import TRANSFORM_REGISTRY, build_augmentations

__all__ = [
    "DATASET_REGISTRY",
    "SAMPLER_REGISTRY",
    "TRANSFORM_REGISTRY",
    "BatchMix",
    "BatchPlan",
    "BatchTransform",
    "Chunk",
    "ImageFiles",
    "ImageLoader",
    "ImageSpec",
    "MapLoader",
    "ResidentImages",
    "StreamLoader",
    "TrainLoader",
    "build_augmentations",
    "build_dataset",
    "build_image_loader",
    "describe_images",
    "eval_batches",
    "find_images",
    "image_eval_batches",
    "join_and_split",
    "match_classes",
    "read_image",
]

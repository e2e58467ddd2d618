"""Datasets, augmentation and loaders."""

from .combining import MixedLoader, PairedLoader
from .files import files_by_stem, find_files, find_folder, pair_by_stem
from .images.datasets.base import ImageFiles, ResidentImages, read_item
from .images.datasets.build import build_dataset
from .images.datasets.folder import find_images, named_images
from .images.datasets.huggingface import load_split
from .images.datasets.screening import screen_images
from .images.datasets.standard import datasets_root, download_files
from .images.decoding import ImageFile, read_image, read_mask
from .images.describing import describe_images
from .images.loader import (
    View,
    build_image_loader,
    build_view_loader,
    image_eval_batches,
)
from .images.spec import ImageSpec
from .images.stored import EXIF_TURNS
from .images.transforms.base import (
    TRANSFORM_REGISTRY,
    BatchMix,
    BatchTransform,
    LabelledImages,
    build_augmentations,
)
from .index import DatasetLike, Datasets, Index, MapDataset, PackedStrings, index_of, is_map_dataset
from .loader import Chunk, MapLoader, Steps, TrainLoader
from .plan import BatchPlan
from .registry import DATASET_REGISTRY, SAMPLER_REGISTRY
from .run_data import building_data
from .splits import holds_out, split
from .stream import StreamLoader, eval_batches
from .subsets import align, join, select
from .targets import LABEL_NAMES, Targets, read_targets

__all__ = [
    "DATASET_REGISTRY",
    "EXIF_TURNS",
    "LABEL_NAMES",
    "SAMPLER_REGISTRY",
    "TRANSFORM_REGISTRY",
    "BatchMix",
    "BatchPlan",
    "BatchTransform",
    "Chunk",
    "DatasetLike",
    "Datasets",
    "ImageFile",
    "ImageFiles",
    "ImageSpec",
    "Index",
    "LabelledImages",
    "MapDataset",
    "MapLoader",
    "MixedLoader",
    "PackedStrings",
    "PairedLoader",
    "ResidentImages",
    "Steps",
    "StreamLoader",
    "Targets",
    "TrainLoader",
    "View",
    "align",
    "build_augmentations",
    "build_dataset",
    "build_image_loader",
    "build_view_loader",
    "building_data",
    "datasets_root",
    "describe_images",
    "download_files",
    "eval_batches",
    "files_by_stem",
    "find_files",
    "find_folder",
    "find_images",
    "holds_out",
    "image_eval_batches",
    "index_of",
    "is_map_dataset",
    "join",
    "load_split",
    "named_images",
    "pair_by_stem",
    "read_image",
    "read_item",
    "read_mask",
    "read_targets",
    "screen_images",
    "select",
    "split",
]

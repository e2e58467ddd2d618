"""Datasets whose items are an image and its objects."""

from . import standard  # noqa: F401  (registers BCCD and COCO)
from .coco import coco_json, dataset_dicts
from .files import BoxFiles, Labelled
from .instances import instance_folder
from .synthetic import Shapes
from .voc import voc_folder
from .yolo import yolo_folder

__all__ = [
    "BoxFiles",
    "Labelled",
    "Shapes",
    "coco_json",
    "dataset_dicts",
    "instance_folder",
    "voc_folder",
    "yolo_folder",
]

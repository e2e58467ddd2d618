"""Datasets whose items are an image and its boxes."""

from . import standard  # noqa: F401  (registers BCCD and COCO)
from .coco import coco_json
from .files import BoxFiles, Labelled
from .synthetic import Shapes
from .voc import voc_folder
from .yolo import yolo_folder

__all__ = ["BoxFiles", "Labelled", "Shapes", "coco_json", "voc_folder", "yolo_folder"]

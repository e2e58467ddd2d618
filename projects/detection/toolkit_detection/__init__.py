"""Detecting boxes, masks and keypoints, with the models of torchvision and transformers."""

from .config import add_config
from .data import standard  # noqa: F401  (it registers BCCD, COCO and the nuclei)
from .data.coco import coco_json, dataset_dicts
from .data.files import BoxFiles, Labelled
from .data.instances import instance_folder
from .data.synthetic import Shapes
from .data.voc import voc_folder
from .data.yolo import yolo_folder
from .evaluator import CocoEvaluator
from .models import published  # noqa: F401  (it registers torchvision's detectors)
from .models.heads import ClassLayer
from .models.pyramid import Pyramid
from .task import DetectionTask

__all__ = [
    "BoxFiles",
    "ClassLayer",
    "CocoEvaluator",
    "DetectionTask",
    "Labelled",
    "Pyramid",
    "Shapes",
    "add_config",
    "coco_json",
    "dataset_dicts",
    "instance_folder",
    "voc_folder",
    "yolo_folder",
]

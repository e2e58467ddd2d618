"""Detecting boxes, masks and keypoints, with the models of torchvision and transformers."""

from .config import add_config
from .data import (
    BoxFiles,
    Labelled,
    Shapes,
    coco_json,
    dataset_dicts,
    instance_folder,
    voc_folder,
    yolo_folder,
)
from .evaluator import CocoEvaluator
from .models import ClassLayer, Pyramid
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

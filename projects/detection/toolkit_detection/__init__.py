"""Object detection: datasets of boxes, the detectors of torchvision and transformers, and AP."""

from .config import add_config
from .data import BoxFiles, Labelled, Shapes, coco_json, voc_folder, yolo_folder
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
    "voc_folder",
    "yolo_folder",
]

"""Tasks: what is learned, in which phases, and how it is evaluated."""

from . import vectors  # noqa: F401  (registers the tasks)
from .classification import ClassificationTask
from .criterion import Criterion
from .image import ImageTask
from .predicting import write_top_classes
from .shortcut import Shortcut
from .supervised import SupervisedTask
from .task import TASK_REGISTRY, Phase, Task

__all__ = [
    "TASK_REGISTRY",
    "ClassificationTask",
    "Criterion",
    "ImageTask",
    "Phase",
    "Shortcut",
    "SupervisedTask",
    "Task",
    "write_top_classes",
]

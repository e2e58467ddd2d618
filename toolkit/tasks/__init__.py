"""Tasks: what is learned, in which phases, and how it is evaluated."""

from .classification import ClassificationTask
from .image import ImageTask
from .multilabel import MultilabelTask
from .regression import RegressionTask
from .supervised import SupervisedTask
from .task import TASK_REGISTRY, Phase, Task

__all__ = [
    "TASK_REGISTRY",
    "ClassificationTask",
    "ImageTask",
    "MultilabelTask",
    "Phase",
    "RegressionTask",
    "SupervisedTask",
    "Task",
]

"""Tasks: what is learned, in which phases, and how it is evaluated."""

from . import multilabel, regression  # noqa: F401  (registers the tasks)
from .classification import ClassificationTask
from .image import ImageTask
from .supervised import SupervisedTask
from .task import TASK_REGISTRY, Phase, Task

__all__ = ["TASK_REGISTRY", "ClassificationTask", "ImageTask", "Phase", "SupervisedTask", "Task"]

"""The trainer, its hooks and writers, and the launcher."""

from toolkit.utils import default_argument_parser
from toolkit.utils.errors import Preempted

from .defaults import default_setup
from .hooks import profiler  # noqa: F401  (registers the hook)
from .hooks.base import HOOK_REGISTRY, HookBase
from .launch import launch
from .predictor import DefaultPredictor
from .tasks import load_task
from .trainer import DefaultTrainer
from .writers import Writer

__all__ = [
    "HOOK_REGISTRY",
    "DefaultPredictor",
    "DefaultTrainer",
    "HookBase",
    "Preempted",
    "Writer",
    "default_argument_parser",
    "default_setup",
    "launch",
    "load_task",
]

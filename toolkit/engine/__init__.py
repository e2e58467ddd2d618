"""The trainer, its hooks and writers, the launcher, and the parts for a loop of your own."""

from toolkit.launch import launch
from toolkit.utils import Preempted, default_argument_parser

from .build import build_task_and_data, build_timeline, place_task, settle_config
from .eval_only import evaluate_weights
from .fitting.api import evaluate, fit, predict
from .hooks import HOOK_REGISTRY
from .inference.embeddings import write_embeddings
from .inference.export import EXPORT_REGISTRY
from .inference.loading import load_task
from .inference.predictor import DefaultPredictor
from .inference.teacher import load_teacher
from .loop import HookBase, TrainingLoop
from .runtime import Runtime
from .step.optimization import Optimization
from .trainer import DefaultTrainer, default_setup
from .weights import save_task
from .writers import Writer

__all__ = [
    "EXPORT_REGISTRY",
    "HOOK_REGISTRY",
    "DefaultPredictor",
    "DefaultTrainer",
    "HookBase",
    "Optimization",
    "Preempted",
    "Runtime",
    "TrainingLoop",
    "Writer",
    "build_task_and_data",
    "build_timeline",
    "default_argument_parser",
    "default_setup",
    "evaluate",
    "evaluate_weights",
    "fit",
    "launch",
    "load_task",
    "load_teacher",
    "place_task",
    "predict",
    "save_task",
    "settle_config",
    "write_embeddings",
]

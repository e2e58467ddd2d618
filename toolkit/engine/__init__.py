"""The trainer, its hooks and writers, the launcher, and the parts for a loop of your own."""

from toolkit.launch.launcher import launch
from toolkit.utils import default_argument_parser
from toolkit.utils.errors import Preempted

from .assembly import build_task_and_data, build_timeline, place_task, settle_config
from .fit import fit
from .hooks import profiler  # noqa: F401  (registers the hook)
from .hooks.base import HOOK_REGISTRY, HookBase
from .inference.export import EXPORT_REGISTRY
from .inference.loading import load_task
from .inference.predictor import DefaultPredictor
from .loop import TrainingLoop
from .run.training_state import save_task
from .runtime import Runtime
from .scoring.eval_only import evaluate_weights
from .step.optimization import Optimization
from .trainer import DefaultTrainer
from .tuning import default_setup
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
    "evaluate_weights",
    "fit",
    "launch",
    "load_task",
    "place_task",
    "save_task",
    "settle_config",
]

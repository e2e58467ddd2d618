"""Optimizers and learning-rate schedules."""

from . import adabound, lars, muon, sam  # noqa: F401  (they register their optimizers)
from .base import OPTIMIZER_REGISTRY
from .build import OptimizerSpec, build_optimizer
from .schedules import SCHEDULER_REGISTRY

__all__ = ["OPTIMIZER_REGISTRY", "SCHEDULER_REGISTRY", "OptimizerSpec", "build_optimizer"]

"""Optimizers and learning-rate schedules."""

from .build import OptimizerSpec, build_optimizer
from .optimizers import OPTIMIZER_REGISTRY
from .schedules import SCHEDULER_REGISTRY

__all__ = ["OPTIMIZER_REGISTRY", "SCHEDULER_REGISTRY", "OptimizerSpec", "build_optimizer"]

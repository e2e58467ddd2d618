"""Evaluators, which compute exact metrics by scoring each sample once over all ranks."""

from . import adapters, vectors  # noqa: F401  (they register their evaluators)
from .batches import predictions_of
from .classification import ClassificationEvaluator
from .evaluator import (
    EVALUATOR_REGISTRY,
    Evaluator,
    EvaluatorSpecs,
    GatheringEvaluator,
    MeansEvaluator,
    collect_metrics,
)

__all__ = [
    "EVALUATOR_REGISTRY",
    "ClassificationEvaluator",
    "Evaluator",
    "EvaluatorSpecs",
    "GatheringEvaluator",
    "MeansEvaluator",
    "collect_metrics",
    "predictions_of",
]

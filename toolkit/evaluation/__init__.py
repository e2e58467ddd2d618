"""Evaluators: exact metrics over unpadded shards."""

from .classification import ClassificationEvaluator
from .evaluator import EVALUATOR_REGISTRY, Evaluator, GatheringEvaluator

__all__ = ["EVALUATOR_REGISTRY", "ClassificationEvaluator", "Evaluator", "GatheringEvaluator"]

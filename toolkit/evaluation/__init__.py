"""Evaluators: exact metrics over unpadded shards."""

from .evaluator import EVALUATOR_REGISTRY, Evaluator, GatheringEvaluator

__all__ = ["EVALUATOR_REGISTRY", "Evaluator", "GatheringEvaluator"]

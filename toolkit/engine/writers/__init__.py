"""Where metrics go: the terminal, `metrics.json`, TensorBoard and Weights & Biases."""

from .base import Writer

__all__ = ["Writer"]

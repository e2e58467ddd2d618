"""Where metrics go: the terminal, `metrics.json`, `curves.png`, TensorBoard, W&B and MLflow."""

from .base import Writer

__all__ = ["Writer"]

"""Distributions in the plane: data, an exact teacher, trainable teachers and a metric."""

from . import diffusion, divergence, mixture, points

__all__ = ["diffusion", "divergence", "mixture", "points"]

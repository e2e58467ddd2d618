"""Distributions in the plane: data, an exact teacher, trainable teachers and a metric."""

from . import diffusion, mixture, points  # noqa: F401  (they register their parts)

"""Detectors. Each takes a list of RGB images from 0 to 1, as torchvision's do."""

from . import from_torchvision, from_transformers  # noqa: F401  (they register the models)
from .heads import ClassLayer
from .pyramid import Pyramid

__all__ = ["ClassLayer", "Pyramid"]

"""Detectors. Like torchvision's, each takes a list of images with values from 0 to 1."""

from . import from_torchvision, from_transformers, published  # noqa: F401  (they register the models)
from .heads import ClassLayer
from .pyramid import Pyramid

__all__ = ["ClassLayer", "Pyramid"]

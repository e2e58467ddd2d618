"""Importing this package registers its components."""

from .hook import WeightTravel
from .model import Mlp

__all__ = ["Mlp", "WeightTravel"]

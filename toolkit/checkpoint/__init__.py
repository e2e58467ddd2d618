"""Checkpoints that are written whole or not at all, and verified when read."""

from .files import read_checkpoint
from .weights import load_weights

__all__ = ["load_weights", "read_checkpoint"]

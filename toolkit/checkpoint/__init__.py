"""Checkpoints that are written whole or not at all, and verified when read."""

from .digests import digest
from .files import read_checkpoint
from .weights import load_weights

__all__ = ["digest", "load_weights", "read_checkpoint"]

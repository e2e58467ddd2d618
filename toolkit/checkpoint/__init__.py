"""Checkpoints that are written whole or not at all, and verified when read."""

from .files import is_toolkit_checkpoint, open_checkpoint, read_checkpoint
from .weights import load_weights

__all__ = ["is_toolkit_checkpoint", "load_weights", "open_checkpoint", "read_checkpoint"]

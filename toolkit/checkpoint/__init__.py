"""Checkpoints that are written whole or not at all, and verified when read."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .files import is_toolkit_checkpoint, open_checkpoint, read_checkpoint
    from .weights import load_weights

__all__ = ["is_toolkit_checkpoint", "load_weights", "open_checkpoint", "read_checkpoint"]


def __getattr__(name: str) -> Any:
    # The config loader imports `migrations`, and must not wait for the import of torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "weights" if name == "load_weights" else "files"
    return getattr(importlib.import_module(f".{module}", __name__), name)

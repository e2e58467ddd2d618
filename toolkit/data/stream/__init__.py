"""Training on and evaluating an `IterableDataset`, whose length need not be known."""

from .evaluation import eval_batches, eval_chunks
from .layout import first_items
from .loader import StreamLoader

__all__ = ["StreamLoader", "eval_batches", "eval_chunks", "first_items"]

"""Training on and evaluating an `IterableDataset`, whose length need not be known."""

from .evaluation import eval_batches, eval_chunks
from .loader import StreamLoader
from .reader import first_items

__all__ = ["StreamLoader", "eval_batches", "eval_chunks", "first_items"]

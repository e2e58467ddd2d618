"""Augmentations, and the pipeline that runs a list of them."""

from . import erasing, geometric, mixing  # noqa: F401  (they register their transforms)

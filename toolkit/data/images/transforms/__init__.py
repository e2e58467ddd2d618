"""Augmentations, and the pipeline that runs a list of them."""

from . import erasing, geometric, mixing, photometric  # noqa: F401  (they register transforms)

"""The registries of datasets and samplers."""

from toolkit.utils import Registry

DATASET_REGISTRY = Registry("dataset")
"""Callables that return a torch `Dataset` or `IterableDataset`."""

SAMPLER_REGISTRY = Registry("sampler")
"""Built with `dataset`. Called once per epoch with a `torch.Generator`, a sampler returns that
epoch's `len(dataset)` indices, and keeps no state."""

"""The registries of datasets and samplers."""

from toolkit.utils import Registry

DATASET_REGISTRY = Registry("dataset")
"""The datasets that `DATASETS.TRAIN`, `VAL` and `TEST` can name.

An entry is a class or function that returns a torch `Dataset` or `IterableDataset`. It receives
`cfg` if its signature names that parameter.
"""

SAMPLER_REGISTRY = Registry("sampler")
"""The samplers that `DATALOADER.SAMPLER` can name.

An entry is a class or function that takes `dataset` and returns a sampler. The sampler is called
with a `torch.Generator` that is seeded for one epoch, and returns that epoch's indices, or its
batches as lists of indices. It must keep no state between calls.
"""

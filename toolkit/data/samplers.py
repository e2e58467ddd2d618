"""The order of an epoch's samples, as a function of a generator seeded for that epoch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from .registry import SAMPLER_REGISTRY

Sampler = Callable[[torch.Generator], Any]


def as_sampler(given: Any) -> Sampler:
    """`given`, or for an iterable such as torch's samplers, a function that draws from it."""
    if callable(given):
        function: Sampler = given
        return function

    def draw(generator: torch.Generator) -> list[Any]:
        for part in given, getattr(given, "sampler", given):  # a BatchSampler holds another
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(generator.initial_seed())
            if hasattr(part, "set_epoch"):  # any number serves that differs from epoch to epoch
                part.set_epoch(generator.initial_seed())
        return list(given)

    return draw


@SAMPLER_REGISTRY.register()
def shuffle(dataset: Any) -> Sampler:
    """Every sample once, in a new order each epoch."""
    size = len(dataset)
    return lambda generator: torch.randperm(size, generator=generator)


@SAMPLER_REGISTRY.register()
def sequential(dataset: Any) -> Sampler:
    """Every sample once, in the dataset's order."""
    size = len(dataset)
    return lambda generator: torch.arange(size)


@SAMPLER_REGISTRY.register()
def class_balanced(dataset: Any, power: float = 1.0) -> Sampler:
    """Draws with replacement, weighting a sample by its class's size to the minus `power`."""
    labels = _per_sample(dataset, "labels").long()
    if labels.ndim != 1 or labels.min() < 0:
        raise ValueError("it needs one class label for each sample")
    return _draw(torch.bincount(labels).double()[labels] ** -power)


@SAMPLER_REGISTRY.register()
def weighted(dataset: Any, class_weights: list[float] | None = None) -> Sampler:
    """Draws with replacement, by `class_weights` or else by the dataset's own `weights`."""
    if class_weights is None:
        return _draw(_per_sample(dataset, "weights").double())
    labels = _per_sample(dataset, "labels").long()
    classes = len(getattr(dataset, "classes", ())) or int(labels.max()) + 1
    if len(class_weights) != classes:
        raise ValueError(f"class_weights has {len(class_weights)} entries for {classes} classes")
    return _draw(torch.tensor(class_weights, dtype=torch.float64)[labels])


def _draw(weights: torch.Tensor) -> Sampler:
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
        raise ValueError("weights must be finite, not negative, and not all zero")
    cumulative = weights.cumsum(0)  # torch.multinomial stops at 2^24 samples

    def draw(generator: torch.Generator) -> torch.Tensor:
        uniform = torch.rand(len(weights), generator=generator, dtype=torch.float64)
        return torch.searchsorted(cumulative, (1 - uniform) * cumulative[-1])

    return draw


def _per_sample(dataset: Any, attribute: str) -> torch.Tensor:
    for name in (attribute, "targets") if attribute == "labels" else (attribute,):
        if getattr(dataset, name, None) is not None:
            return torch.as_tensor(getattr(dataset, name)).cpu()
    if isinstance(dataset, ConcatDataset):
        return torch.cat([_per_sample(part, attribute) for part in dataset.datasets])
    if isinstance(dataset, Subset):
        return _per_sample(dataset.dataset, attribute)[torch.as_tensor(dataset.indices)]
    raise ValueError(f"the dataset needs an attribute `{attribute}`, with one entry per sample")

"""The order of an epoch's samples, as a function of a generator seeded for that epoch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from toolkit.config import CfgNode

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


@SAMPLER_REGISTRY.register()
def grouped(
    dataset: Any, cfg: CfgNode, by: str = "lengths", pool: int = 50, base: Sampler | None = None
) -> Sampler:
    """Batches of samples that are alike in one number, so that they need little padding.

    The epoch that `base` draws is cut into pools. Each pool is sorted and cut into batches of
    `SOLVER.IMS_PER_BATCH`, and then all the batches are shuffled.

    Args:
        by: the dataset's attribute that lists the number for each sample, such as `lengths` or
            `aspect_ratios`.
        pool: the batches in a pool. More give less padding, and less random batches. An epoch has
            at least four pools, so that even a small dataset's batches differ between epochs.
        base: the sampler that draws the epoch, such as `class_balanced`. By default `shuffle`.
    """
    values, size = _per_sample(dataset, by), cfg.SOLVER.IMS_PER_BATCH
    if values.shape != (len(dataset),):
        raise ValueError(f"the dataset's `{by}` must have one number for each sample")
    if pool < 1:
        raise ValueError(f"pool must be at least 1, not {pool}")
    draw_epoch = shuffle(dataset) if base is None else as_sampler(base)

    def draw(generator: torch.Generator) -> torch.Tensor:
        order = torch.as_tensor(draw_epoch(generator)).flatten()
        if not (batches := len(order) // size):
            return order
        # The partial batch is set aside before sorting, or it would always be the largest samples.
        whole, rest = order[: batches * size], order[batches * size :]
        pools = whole.split(size * max(min(pool, batches // 4), 1))
        rows = torch.cat([part[values[part].argsort(stable=True)] for part in pools]).view(-1, size)
        return torch.cat([rows[torch.randperm(batches, generator=generator)].flatten(), rest])

    return draw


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

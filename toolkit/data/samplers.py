"""Samplers, which compute the order of an epoch's samples from a generator seeded for the epoch."""

from collections import Counter
from collections.abc import Callable, Sized
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode, Count, Share

from .index import index_of
from .registry import SAMPLER_REGISTRY

Sampler = Callable[[torch.Generator], Any]


def as_sampler(given: Any) -> Sampler:
    """Return a callable as it is, and turn an iterable, such as a torch sampler, into a sampler."""
    if callable(given):
        return given

    def draw(generator: torch.Generator) -> list[Any]:
        # A BatchSampler wraps another sampler, which must be seeded too.
        for part in given, getattr(given, "sampler", given):
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(generator.initial_seed())
            # `set_epoch` needs only a number that differs from epoch to epoch.
            if hasattr(part, "set_epoch"):
                part.set_epoch(generator.initial_seed())
        return list(given)

    return draw


@SAMPLER_REGISTRY.register()
def shuffle(dataset: Sized) -> Sampler:
    """Take every sample once, in a new order each epoch.

    Args:
        dataset: a dataset of known length.

    Returns:
        A function from an epoch's generator to that epoch's `len(dataset)` indices.
    """
    size = len(dataset)
    return lambda generator: torch.randperm(size, generator=generator)


@SAMPLER_REGISTRY.register()
def sequential(dataset: Sized) -> Sampler:
    """Take every sample once, in the dataset's order.

    Args:
        dataset: a dataset of known length.

    Returns:
        A function from an epoch's generator to that epoch's `len(dataset)` indices.
    """
    size = len(dataset)
    return lambda generator: torch.arange(size)


@SAMPLER_REGISTRY.register()
def class_balanced(dataset: Sized, power: float = 1.0) -> Sampler:
    """Draw samples with replacement, so that rare classes occur more often.

    Args:
        dataset: a dataset whose attribute `labels` or `targets` has each sample's class index.
        power: a sample's weight is the size of its class raised to `-power`. With 1 all classes are
            drawn equally often, and with 0 all samples are.

    Returns:
        A function from an epoch's generator to that epoch's `len(dataset)` indices.

    Raises:
        ValueError: if the dataset does not list one class index for each sample.
    """
    labels = _per_sample(dataset, "labels").long()
    if labels.ndim != 1 or labels.min() < 0:
        raise ValueError("it needs one class label for each sample")
    return _draw(torch.bincount(labels).double()[labels] ** -power)


@SAMPLER_REGISTRY.register()
def weighted(dataset: Sized, class_weights: list[float] | None = None) -> Sampler:
    """Draw samples with replacement, by class weights or by the dataset's own weights.

    Args:
        dataset: a dataset whose attribute `weights` has each sample's weight. With `class_weights`,
            it needs `labels` or `targets` instead.
        class_weights: for each class, the weight of each of its samples.

    Returns:
        A function from an epoch's generator to that epoch's `len(dataset)` indices.

    Raises:
        ValueError: if the dataset lacks the attribute, `class_weights` has the wrong length, or the
            weights are negative, not finite or all zero.
    """
    if class_weights is None:
        return _draw(_per_sample(dataset, "weights").double())
    labels = _per_sample(dataset, "labels").long()
    classes = len(index_of(dataset).classes) or int(labels.max()) + 1
    if len(class_weights) != classes:
        raise ValueError(f"class_weights has {len(class_weights)} entries for {classes} classes")
    return _draw(torch.tensor(class_weights, dtype=torch.float64)[labels])


@SAMPLER_REGISTRY.register()
def repeat_factor(dataset: Sized, threshold: Share = 0.001) -> Sampler:
    """Take every sample each epoch, and repeat those with rare classes (Gupta et al., 2019).

    A class that occurs in a share f of the samples has the factor max(1, √(`threshold` / f)). A
    sample is repeated by the largest factor of its classes, rounded up or down at random.

    Args:
        dataset: a dataset whose attribute `label_sets` has each sample's classes, or whose `labels`
            has each sample's one class.
        threshold: the share of the samples below which a class counts as rare.

    Returns:
        A function from an epoch's generator to that epoch's indices. All epochs are equally long.

    Raises:
        ValueError: if the dataset has neither attribute.
    """
    label_sets = index_of(dataset).column("label_sets")
    if label_sets is None:
        label_sets = _per_sample(dataset, "labels").view(-1, 1).tolist()
    counts = Counter(chain.from_iterable(map(set, label_sets)))
    rarest = [
        min((counts[label] for label in labels), default=len(dataset)) for labels in label_sets
    ]
    factors = (threshold * len(dataset) / torch.tensor(rarest).double()).sqrt().clamp(1)
    ends = factors.cumsum(0)

    def draw(generator: torch.Generator) -> Tensor:
        # Points one apart, from one random start, hit each sample as often as its rounded factor.
        start = torch.rand(1, generator=generator, dtype=torch.float64) * ends[-1]
        points = (start + torch.arange(int(ends[-1].ceil()))) % ends[-1]
        order = torch.searchsorted(ends, points, right=True)
        return order[torch.randperm(len(order), generator=generator)]

    return draw


@SAMPLER_REGISTRY.register()
def grouped(
    dataset: Sized, cfg: CfgNode, by: str = "lengths", pool: Count = 50, base: Sampler | None = None
) -> Sampler:
    """Batch samples of similar length or shape together, so that they need little padding.

    The epoch that `base` draws is cut into pools. Each pool is sorted and cut into batches of
    `SOLVER.IMS_PER_BATCH`, and then all the batches are shuffled.

    Args:
        dataset: a dataset with the attribute that `by` names.
        cfg: the run's config, for the batch size.
        by: the dataset's attribute that lists the number to sort by for each sample, such as
            `lengths` or `aspect_ratios`.
        pool: the number of batches in a pool. A larger pool gives less padding, but less random
            batches. The pools are made smaller if an epoch would have fewer than four, so that even
            a small dataset's batches differ between epochs.
        base: the sampler that draws the epoch, such as `class_balanced`. The default is `shuffle`.

    Returns:
        A function from an epoch's generator to that epoch's indices.

    Raises:
        ValueError: if the attribute does not have one number for each sample.
    """
    values = _per_sample(dataset, by)
    size = cfg.SOLVER.IMS_PER_BATCH
    if values.shape != (len(dataset),):
        raise ValueError(f"the dataset's `{by}` must have one number for each sample")
    draw_epoch = shuffle(dataset) if base is None else as_sampler(base)

    def draw(generator: torch.Generator) -> Tensor:
        order = torch.as_tensor(draw_epoch(generator)).flatten()
        batches = len(order) // size
        if not batches:
            return order
        # Set the last, partial batch aside before sorting. Otherwise the samples that it leaves out
        # of the epoch would always be the largest.
        whole, rest = order.tensor_split([batches * size])
        pools = whole.split(size * max(min(pool, batches // 4), 1))
        rows = torch.cat([part[values[part].argsort(stable=True)] for part in pools]).view(-1, size)
        return torch.cat([rows[torch.randperm(batches, generator=generator)].flatten(), rest])

    return draw


def _draw(weights: Tensor) -> Sampler:
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
        raise ValueError("weights must be finite, not negative, and not all zero")
    # torch.multinomial is not used, because it cannot draw from more than 2^24 samples.
    cumulative = weights.cumsum(0)

    def draw(generator: torch.Generator) -> Tensor:
        uniform = torch.rand(len(weights), generator=generator, dtype=torch.float64)
        return torch.searchsorted(cumulative, (1 - uniform) * cumulative[-1])

    return draw


def _per_sample(dataset: Sized, attribute: str) -> Tensor:
    column = index_of(dataset).column(attribute)
    if column is not None:
        return torch.as_tensor(column).cpu()
    raise ValueError(f"the dataset needs an attribute `{attribute}`, with one entry per sample")

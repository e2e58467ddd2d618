"""Choosing k, the temperature and the mixing weight on held-out data."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import comm

from .bank import FeatureBank
from .search import in_chunks

_CHUNK_VALUES = 2**22  # The most values to hold at once: mixing weights × queries × classes.


class Setting(NamedTuple):
    """A prediction is `mix` · p_kNN(k, temperature) + (1 − `mix`) · softmax(logits)."""

    k: int
    temperature: float
    mix: float


class Grid(NamedTuple):
    ks: Sequence[int]
    temperatures: Sequence[float]
    mixes: Sequence[float]

    def settings(self) -> list[Setting]:
        return list(itertools.starmap(Setting, itertools.product(*self)))


def candidate_ks(wanted: Sequence[int], size: int, num_classes: int) -> list[int]:
    """Return the `wanted` neighbour counts, or the default ones, capped at the bank's `size`."""
    wanted = wanted or [*(2**n for n in range(10)), num_classes, max(size // num_classes, 1)]
    return sorted({min(k, size) for k in wanted})


def tune(
    bank: FeatureBank, vectors: Tensor, logits: Tensor, labels: Tensor, grid: Grid
) -> dict[str, Any]:
    """Score every setting on the held-out samples. Each rank passes its own part of them.

    The most accurate setting wins. Ties go to the more accurate kNN, and then to the lower Brier
    score. Ties are common when there are few samples.

    Returns:
        The best `Setting` for the kNN `alone` and for the `joint` prediction, as lists, and a
        `table` with the k, temperature, mix and accuracy of every setting.
    """
    whole = grid._replace(mixes=sorted({*grid.mixes, 1.0}))
    sums = torch.zeros(len(whole.settings()), 2, dtype=torch.float64)
    size = max(1, _CHUNK_VALUES // (len(whole.mixes) * bank.num_classes + max(grid.ks)))
    for chunk in comm.interruptible(in_chunks((vectors, logits, labels), size)):
        part = (each.to(bank.mean.device) for each in chunk)
        sums += _score(bank, whole, *part).cpu()
    means = comm.all_reduce_sum(sums) / sum(comm.all_gather(len(labels)))
    accuracy, brier = (dict(zip(whole.settings(), c, strict=True)) for c in means.T.tolist())

    def merit(setting: Setting) -> tuple[float, ...]:
        # The order of summation depends on the number of processes. Rounding the Brier score keeps
        # that order from changing the choice.
        return accuracy[setting], accuracy[setting._replace(mix=1.0)], -round(brier[setting], 4)

    alone = max(grid._replace(mixes=[1.0]).settings(), key=merit)
    table = torch.tensor([[*each, value] for each, value in accuracy.items()], dtype=torch.float64)
    return {"alone": list(alone), "joint": list(max(grid.settings(), key=merit)), "table": table}


def _score(
    bank: FeatureBank, grid: Grid, vectors: Tensor, logits: Tensor, labels: Tensor
) -> Tensor:
    """Return each setting's number of hits and sum of squared errors, using a single search."""
    found = bank.neighbours(vectors, max(grid.ks))
    classifier, truth = logits.float().softmax(1), F.one_hot(labels, bank.num_classes)
    mixes = classifier.new_tensor(grid.mixes)[:, None, None]
    sums = []
    for k, temperature in itertools.product(grid.ks, grid.temperatures):
        joint = torch.lerp(classifier, bank.vote(found, k, temperature), mixes)
        hits = (joint.argmax(2) == labels).sum(1)
        sums.append(torch.stack([hits, (joint - truth).square().sum((1, 2))], 1))
    return torch.cat(sums)

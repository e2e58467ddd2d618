"""Choosing k, the temperature and the mixing weight on held-out data."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import State

from .bank import FeatureBank
from .search import QUERY_CHUNK, over_rows

#: A prediction is `mix` · p_kNN(`k`, `temperature`) + (1 − `mix`) · softmax(logits).
Setting = tuple[int, float, float]

#: The values to try for k, the temperature and the mixing weight.
Grid = tuple[Sequence[int], Sequence[float], Sequence[float]]

_CHUNK_VALUES = 2**22  # The most values to hold at once: mixing weights × queries × classes.


def candidate_ks(wanted: Sequence[int], size: int, num_classes: int) -> list[int]:
    """Return the `wanted` neighbour counts, or the default ones, capped at the bank's `size`."""
    wanted = wanted or [*(2**n for n in range(10)), num_classes, size // num_classes or 1]
    return sorted({min(k, size) for k in wanted})


def tune(bank: FeatureBank, vectors: Tensor, logits: Tensor, labels: Tensor, grid: Grid) -> State:
    """Score every setting on the held-out samples, with a single search. Every rank passes all.

    The most accurate setting wins. Ties go to the more accurate kNN, and then to the lower Brier
    score. Ties are common when there are few samples.

    Returns:
        The best `Setting` for the kNN `alone` and for the `joint` prediction, and a `table` with
        the k, temperature, mix and accuracy of every setting.
    """
    ks, temperatures, mixes = grid
    mixes = sorted({*mixes, 1.0})
    weights = logits.new_tensor(mixes)[:, None, None]

    def score(rows: Tensor) -> list[Tensor]:
        """Return each setting's number of hits and sum of squared errors, as (1, settings, 2)."""
        found = bank.neighbours(vectors[rows], max(ks))
        truth = labels[rows].to(logits.device)
        classifier = logits[rows].softmax(1)
        ideal = F.one_hot(truth, bank.num_classes)
        sums = []
        for k, temperature in product(ks, temperatures):
            joint = classifier.lerp(bank.vote(found, k, temperature), weights)
            hits = (joint.argmax(2) == truth).sum(1)
            sums.append(torch.stack([hits, (joint - ideal).square().sum((1, 2))], 1))
        return [torch.cat(sums)[None].cpu().double()]

    chunk = _CHUNK_VALUES // (len(mixes) * bank.num_classes + max(ks)) or 1
    (sums,) = over_rows(score, len(labels), min(chunk, QUERY_CHUNK))
    settings = product(ks, temperatures, mixes)
    means = dict(zip(settings, (sums.sum(0) / len(labels)).tolist(), strict=True))

    def merit(setting: Setting) -> tuple[float, ...]:
        accuracy, brier = means[setting]
        # The order of summation depends on the number of processes. Rounding the Brier score keeps
        # that order from changing the choice.
        return accuracy, means[*setting[:2], 1.0][0], -round(brier, 4)

    table = [[*setting, accuracy] for setting, (accuracy, _) in means.items()]
    return {
        "alone": max(product(ks, temperatures, [1.0]), key=merit),
        "joint": max(product(*grid), key=merit),
        "table": torch.tensor(table, dtype=torch.float64),
    }

"""Holding out validation data: by `DATASETS.VAL_FRACTION`, or by `FOLDS` and `FOLD`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from toolkit.config import CfgNode, reads
from toolkit.utils import UserError, seeding

from .identity import for_evaluation, is_random, sample_ids
from .index import DatasetLike, MapDataset, index_of, inner_datasets, is_map_dataset
from .subsets import is_columnar, select

# Dealing out groups one by one gives the most exact shares, but is slow for more samples than this.
_MOST_DEALT = 20_000


def holds_out(cfg: CfgNode) -> str:
    """Say whether the config holds out a part of `DATASETS.TRAIN` for validation.

    Args:
        cfg: the run's config.

    Returns:
        The key that asks for it, such as `DATASETS.FOLDS` or `DATASETS.VAL_FRACTION`, or an empty
        string if nothing is held out.
    """
    for name in "FOLDS", "FOLD", "VAL_FRACTION":
        if reads.peek(cfg.DATASETS, name):
            return f"DATASETS.{name}"
    return ""


def split(
    cfg: CfgNode, dataset: MapDataset, strata: np.ndarray | None = None
) -> tuple[MapDataset, MapDataset | None]:
    """Split a dataset into a part to train on and the part that the config holds out.

    The trainer does this for every task, so call it only in a loop of your own.

    - The same fraction of each class is held out.
    - Identical samples, and the samples of one of the dataset's `groups`, stay on one side. So do
      Roboflow's augmented copies of one picture.
    - Of a dataset with `is_sequence` and no groups, one consecutive block is held out: the end for
      `VAL_FRACTION`, or the block numbered `FOLD`.

    Args:
        cfg: the run's config, with `VAL_FRACTION`, or `FOLDS` and `FOLD`, under `DATASETS`.
        dataset: any dataset of known length.
        strata: a label for each sample, to balance in place of its class.

    Returns:
        The part to train on and the held-out part. If the config holds nothing out, they are
        `dataset` itself and None.

    Raises:
        UserError: if the keys contradict each other, the dataset is too small for them, or it is a
            stream or has random items.
    """
    if not holds_out(cfg):
        return dataset, None
    return split_at(dataset, held_out_rows(cfg, dataset, strata))


def split_at(dataset: MapDataset, rows: np.ndarray) -> tuple[MapDataset, MapDataset]:
    """Return the dataset without `rows`, and those rows as they are to be scored."""
    kept = np.delete(np.arange(len(dataset)), rows)
    return select(dataset, kept), select(for_evaluation(dataset), rows)


def held_out_rows(cfg: CfgNode, dataset: DatasetLike, strata: np.ndarray | None) -> np.ndarray:
    """Choose the samples that `split` holds out."""
    index = index_of(dataset)
    data = cfg.DATASETS
    key = holds_out(cfg)
    if data.FOLDS == 1 or (key != "DATASETS.VAL_FRACTION" and data.FOLD >= data.FOLDS):
        raise UserError(
            f"DATASETS.FOLDS is {data.FOLDS} and DATASETS.FOLD is {data.FOLD}. Set FOLDS to 2 or "
            "more, and FOLD from 0 to FOLDS - 1."
        )
    if data.FOLDS and data.VAL_FRACTION:
        raise UserError("Set DATASETS.FOLDS or DATASETS.VAL_FRACTION, not both.")
    if data.VAL:
        raise UserError(f"Set DATASETS.VAL or {key}, not both.")
    if not is_map_dataset(dataset):
        raise UserError(f"{key} cannot split a stream. Set it to 0, and give DATASETS.VAL.")
    groups = index.groups
    held = np.zeros(len(dataset), bool)
    is_drawn = np.ones(len(dataset), bool)
    for source, _, places in inner_datasets(dataset):
        if groups is None and index_of(source).fact("is_sequence"):
            held[places] = block(data, len(places))
            is_drawn[places] = False
    rows = np.flatnonzero(is_drawn)
    if len(rows):
        are_classes = strata is None
        strata = (class_labels(dataset) if strata is None else strata)[rows]
        # A split must not depend on the machine's speed, and is worth one pass over the data.
        columns = list(sample_ids(dataset, is_thorough=True)[:, rows])
        paths = index.paths
        if paths is not None:
            columns.append(np.fromiter(map(_original, paths), np.int64)[rows])
        if groups is not None:
            columns.append(np.unique(groups, return_inverse=True)[1] + 1)
        firsts, related = np.unique(_linked(columns), return_inverse=True)
        if groups is not None or len(firsts) < len(rows) <= _MOST_DEALT:
            names = related if groups is None else groups[firsts][related]
            held[rows] = draw(data, strata, names, are_classes)
        else:
            # One of each set of identical samples is drawn, and any others follow it.
            held[rows] = draw(data, strata[firsts], None, are_classes)[related]
    if held.all() or not held.any():
        raise UserError(
            f"{key} {data.FOLDS or data.VAL_FRACTION} holds out {held.sum()} of the {len(held)} "
            "samples. Identical samples count as one. Change it, or give DATASETS.VAL instead."
        )
    if _is_augmented(dataset):
        raise UserError(
            f"The training data gives a different item each time that it is read, so {key} would "
            "score augmented samples. Move its random transform to INPUT.AUGMENTATIONS, or give "
            "validation data of its own, or give the dataset a method `for_evaluation()` that "
            "returns the same samples without augmentation."
        )
    return np.flatnonzero(held)


def _original(path: str) -> int:
    """Return a number that Roboflow's augmented copies `NAME.rf.HASH` of a picture share, or 0."""
    name = str(path).rpartition(".rf.")[0]
    return hash(name) if name else 0


def _is_augmented(dataset: Any) -> bool:
    if isinstance(dataset, ConcatDataset):
        return any(map(_is_augmented, dataset.datasets))
    has_plain_form = is_columnar(dataset) or index_of(dataset).fact("for_evaluation")
    return not has_plain_form and is_random(dataset.__getitem__, range(len(dataset)), trials=100)


def block(data: CfgNode, size: int) -> np.ndarray:
    """Hold out one block. Neighbours in a sequence are alike, so a random split scores too well."""
    held = np.zeros(size, bool)
    if data.FOLDS:
        held[size * data.FOLD // data.FOLDS : size * (data.FOLD + 1) // data.FOLDS] = True
    else:
        held[size - int(size * data.VAL_FRACTION + 0.5) :] = True
    return held


def class_labels(dataset: MapDataset) -> np.ndarray:
    """Return each sample's class, or zeros if the samples have none."""
    index = index_of(dataset)
    if index.classes and index.labels is not None:
        return index.labels
    with seeding.isolated_rng(0):
        if index.classes and _label_of(dataset[0]) is not None:
            return np.array([_label_of(dataset[row]) for row in range(len(dataset))])
    return if_few(index.labels, len(dataset))


def if_few(labels: np.ndarray | None, size: int) -> np.ndarray:
    """Return `labels`, or zeros if they have too many values to be classes, as counts do."""
    if labels is not None and labels.dtype.kind in "iuU" and 4 * len(np.unique(labels)) <= size:
        return labels
    return np.zeros(size, int)


def _label_of(item: object) -> int | None:
    target: Any = item[1] if isinstance(item, list | tuple) and len(item) == 2 else None
    is_single = isinstance(target, int) or getattr(target, "ndim", None) == 0
    return int(target) if is_single else None


def _linked(columns: list[np.ndarray]) -> np.ndarray:
    """For each sample, return the first that a chain of equal values other than 0 leads to."""
    first = np.arange(len(columns[0]))
    while True:
        before = first.copy()
        for column in columns:
            known = np.flatnonzero(column)
            kinds = np.unique(column[known], return_inverse=True)[1]
            lowest = np.full(len(known), len(first))
            np.minimum.at(lowest, kinds, first[known])
            first[known] = lowest[kinds]
        first = first[first]
        if np.array_equal(first, before):
            return first


def draw(
    data: CfgNode, strata: np.ndarray, groups: np.ndarray | None, are_classes: bool
) -> np.ndarray:
    """Draw a boolean for each sample that says whether it is held out.

    The migration of older runs draws their splits again with this function, so its result for the
    same arguments must not change.

    Args:
        data: the config's `DATASETS`.
        strata: a label for each sample, such as its class. The samples of each label are divided in
            the same proportion.
        groups: a group for each sample. All samples of a group stay on the same side.
        are_classes: whether each stratum must keep at least one sample to train on.
    """
    folds = data.FOLDS
    fold = data.FOLD
    fraction = data.VAL_FRACTION
    generator = seeding.generator(data.SPLIT_SEED, "split")
    count = len(strata if groups is None else np.unique(groups))
    if count < max(folds, 2):
        raise UserError(
            f"The training data has only {count} group(s) of related or identical samples, and a "
            f"group is never split, so it cannot make {max(folds, 2)} parts. Use fewer "
            "DATASETS.FOLDS, or a DATASETS.VAL."
        )
    if groups is not None:
        shares = [1 / folds] * folds if folds else [fraction, 1 - fraction]
        return np.equal(_deal_groups(strata, groups, shares, generator), fold)
    shuffled = torch.randperm(count, generator=generator).numpy()
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    held = np.zeros(count, bool)
    if folds:
        held[order] = np.arange(count) % folds == fold
    elif are_classes:
        ends = np.cumsum(np.unique(strata, return_counts=True)[1])[:-1]
        for members in np.split(order, ends):
            held[members[: min(int(len(members) * fraction + 0.5), len(members) - 1)]] = True
    else:
        held[order] = np.diff(np.floor(np.arange(count + 1) * fraction + 0.5)) > 0
    return held


def _deal_groups(
    strata: np.ndarray, groups: np.ndarray, shares: list[float], generator: torch.Generator
) -> np.ndarray:
    """Assign whole groups to sides of the sizes in `shares`, and return each sample's side.

    Large groups are assigned first. Each group goes to the side that is furthest from having its
    share of the group's strata.
    """
    group_of, stratum_of = (np.unique(each, return_inverse=True)[1] for each in (groups, strata))
    sizes = np.bincount(group_of)
    totals = np.bincount(stratum_of)
    members = np.split(stratum_of[np.argsort(group_of, kind="stable")], np.cumsum(sizes)[:-1])
    shuffled = torch.randperm(len(sizes), generator=generator).numpy()
    # Sizes within a factor of two count as equal, so that the seed still decides the split.
    order = shuffled[np.argsort(-np.log2(sizes[shuffled]).astype(int), kind="stable")]
    wanted = np.outer(shares, totals)
    filled = np.zeros_like(wanted)
    sides = np.zeros_like(sizes)
    load = np.zeros(len(shares))
    for dealt, group in enumerate(order):
        own, counts = np.unique(members[group], return_counts=True)
        fullness = ((filled[:, own] + counts / 2) / wanted[:, own]) @ (counts / totals[own])
        if len(order) - dealt <= (load == 0).sum():  # No side may stay empty.
            fullness[load > 0] = np.inf
        side = sides[group] = np.lexsort((load, fullness.round(12)))[0]
        filled[side, own] += counts
        load[side] += sizes[group] / shares[side]
    return sides[group_of]

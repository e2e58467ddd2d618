"""Holding out validation data: by `DATASETS.VAL_FRACTION`, or by `FOLDS` and `FOLD`."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from toolkit.config import CfgNode, reads
from toolkit.utils import UserError, seeding

from .subsets import per_sample, subset

logger = logging.getLogger(__name__)


def holds_out(cfg: CfgNode) -> str:
    """Say whether the config holds out a part of `DATASETS.TRAIN` for validation.

    Args:
        cfg: the run's config.

    Returns:
        The key that asks for it, such as `DATASETS.FOLDS` or `DATASETS.VAL_FRACTION`, or an empty
        string if nothing is held out.
    """
    names = (name for name in ("FOLDS", "FOLD", "VAL_FRACTION") if reads.peek(cfg.DATASETS, name))
    return next((f"DATASETS.{name}" for name in names), "")


def split_validation(cfg: CfgNode, dataset: Any) -> tuple[Any, Any]:
    """Split a dataset into a part to train on and the part that the config holds out.

    Optional attributes of the dataset change how the samples are chosen:

    - With `labels` or `targets`, a class for each sample, the same fraction of each class is held
      out.
    - With `groups`, all samples of a group stay on the same side of the split.
    - If `is_sequence` is true, as for the windows of a text or a time series, one consecutive block
      is held out: the end for `VAL_FRACTION`, or the block numbered `FOLD`.

    Args:
        cfg: the run's config, with `VAL_FRACTION`, or `FOLDS` and `FOLD`, under `DATASETS`.
        dataset: any dataset of known length.

    Returns:
        The part to train on and the held-out part. If the config holds nothing out, they are
        `dataset` itself and None.

    Raises:
        UserError: if the keys contradict each other, or the dataset is too small for them.
    """
    if not holds_out(cfg):
        return dataset, None
    if getattr(dataset, "is_sequence", False):
        held = _block_mask(cfg, len(dataset))
        return subset(dataset, np.flatnonzero(~held)), subset(dataset, np.flatnonzero(held))
    if not isinstance(dataset, ConcatDataset):
        held = held_out_mask(cfg, _classes_or_zeros(dataset), groups_of([dataset]))
        return subset(dataset, np.flatnonzero(~held)), subset(dataset, np.flatnonzero(held))
    parts, groups = dataset.datasets, groups_of(dataset.datasets)
    if groups is None:
        kept, held_parts = zip(*(split_validation(cfg, part) for part in parts), strict=True)
        return ConcatDataset(kept), ConcatDataset(held_parts)
    held = held_out_mask(cfg, np.concatenate([*map(_classes_or_zeros, parts)]), groups)
    masks = list(zip(parts, np.split(held, dataset.cumulative_sizes[:-1]), strict=True))
    train: Any
    val: Any
    train, val = (
        ConcatDataset([subset(part, np.flatnonzero(mask == side)) for part, mask in masks])
        for side in (False, True)
    )
    return train, val


def _block_mask(cfg: CfgNode, size: int) -> np.ndarray:
    """Hold out one block. Neighbours in a sequence are alike, so a random split scores too well."""
    data, key = cfg.DATASETS, holds_out(cfg)
    _check_keys(data, key)
    held = np.zeros(size, dtype=bool)
    if data.FOLDS:
        held[size * data.FOLD // data.FOLDS : size * (data.FOLD + 1) // data.FOLDS] = True
    else:
        held[size - int(size * data.VAL_FRACTION + 0.5) :] = True
    if held.all() or not held.any():
        raise UserError(f"{key} leaves no sample on one side, of the {size} that there are.")
    return held


def groups_of(parts: Sequence[Any]) -> np.ndarray | None:
    """The `groups` of these datasets in one array, or None if none of them has groups.

    Each sample of a dataset without `groups` becomes a group of its own.
    """
    listed = [per_sample(part, "groups") for part in parts]
    if all(each is None for each in listed):
        return None
    pairs = enumerate(zip(parts, listed, strict=True))
    return np.concatenate(
        [
            np.char.add(f"\0{number}/", np.arange(len(part)).astype(str))
            if groups is None
            else np.asarray(groups)
            for number, (part, groups) in pairs
        ]
    )


def held_out_mask(
    cfg: CfgNode, strata: np.ndarray, groups: np.ndarray | None = None, are_classes: bool = True
) -> np.ndarray:
    """A boolean for each sample that says whether the config holds it out.

    Args:
        strata: a label for each sample, such as its class. The samples of each label are divided in
            the same proportion.
        groups: a group for each sample. All samples of a group stay on the same side.
        are_classes: whether each stratum must keep at least one sample to train on.
    """
    data = cfg.DATASETS
    folds, fold, fraction = data.FOLDS, data.FOLD, data.VAL_FRACTION
    _check_keys(data, holds_out(cfg))
    generator = seeding.generator(data.SPLIT_SEED, "split")
    if groups is not None and cfg.RULES > 1:
        shares = [1 / folds] * folds if folds else [fraction, 1 - fraction]
        held = _deal_groups(strata, groups, shares, generator) == fold
    else:
        shuffled = torch.randperm(len(strata), generator=generator).numpy()
        order = shuffled[np.argsort(strata[shuffled], kind="stable")]
        held, places = np.zeros(len(order), dtype=bool), np.arange(len(order))
        if folds:
            held[order] = places % folds == fold
        elif are_classes:
            ends = np.cumsum(np.unique(strata, return_counts=True)[1])[:-1]
            for members in np.split(order, ends):
                held[members[: min(int(len(members) * fraction + 0.5), len(members) - 1)]] = True
        else:
            held[order] = np.floor((places + 1) * fraction + 0.5) > np.floor(
                places * fraction + 0.5
            )
    if not held.any() or (folds and len(held) < folds):
        raise UserError(
            f"DATASETS.FOLDS is {folds}, but there are only {len(held)} samples. Lower it."
            if folds
            else f"DATASETS.VAL_FRACTION {fraction} holds out no sample of any class. Raise it."
        )
    return held


def _check_keys(data: CfgNode, key: str) -> None:
    if data.FOLDS == 1 or (key != "DATASETS.VAL_FRACTION" and data.FOLD >= data.FOLDS):
        raise UserError(
            f"DATASETS.FOLDS is {data.FOLDS} and DATASETS.FOLD is {data.FOLD}. Set FOLDS to 2 or "
            "more, and FOLD from 0 to FOLDS - 1."
        )
    if data.FOLDS and data.VAL_FRACTION:
        raise UserError("Set DATASETS.FOLDS or DATASETS.VAL_FRACTION, not both.")
    if data.VAL:
        raise UserError(f"Set DATASETS.VAL or {key}, not both.")


def _deal_groups(
    strata: np.ndarray, groups: np.ndarray, shares: Sequence[float], generator: torch.Generator
) -> np.ndarray:
    """Assign whole groups to sides of the sizes in `shares`, and return each sample's side.

    Large groups are assigned first. Each group goes to the side that is furthest from having its
    share of the group's strata.
    """
    group_of, stratum_of = (np.unique(each, return_inverse=True)[1] for each in (groups, strata))
    sizes, totals = np.bincount(group_of), np.bincount(stratum_of)
    if len(sizes) < len(shares):
        raise UserError(
            f"The training data has only {len(sizes)} group(s), and a group is never split, so it "
            f"cannot make {len(shares)} parts. Use fewer DATASETS.FOLDS, or a DATASETS.VAL."
        )
    members = np.split(stratum_of[np.argsort(group_of, kind="stable")], np.cumsum(sizes)[:-1])
    shuffled = torch.randperm(len(sizes), generator=generator).numpy()
    # Sizes within a factor of two count as equal, so that the seed still decides the split.
    order = shuffled[np.argsort(-np.log2(sizes[shuffled]).astype(int), kind="stable")]
    wanted = np.outer(shares, totals)
    filled, sides = np.zeros_like(wanted), np.zeros(len(sizes), dtype=np.int64)
    load = np.zeros(len(shares))
    for dealt, group in enumerate(order):
        own, counts = np.unique(members[group], return_counts=True)
        fullness = ((filled[:, own] + counts / 2) / wanted[:, own]) @ (counts / totals[own])
        if len(order) - dealt <= (load == 0).sum():  # No side may stay empty.
            fullness[load > 0] = np.inf
        side = sides[group] = np.lexsort((load, fullness.round(12)))[0]
        filled[side, own] += counts
        load[side] += sizes[group] / shares[side]
    logger.info("Each of the %d groups is on one side of the split.", len(sizes))
    return sides[group_of]


def _classes_or_zeros(dataset: Any) -> np.ndarray:
    for name in "labels", "targets":
        listed = per_sample(dataset, name)
        if listed is not None and np.ndim(listed[0]) == 0:
            labels = np.asarray(listed)
            # Counts and years are integers too, but have too many distinct values to be classes.
            if labels.dtype.kind in "iuU" and 4 * len(np.unique(labels)) <= len(labels):
                return labels
    return np.zeros(len(dataset), dtype=np.int64)

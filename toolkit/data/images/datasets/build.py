"""From the `DATASETS` section of a config to image datasets."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from toolkit.config import CfgNode, build_component
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.data.subsets import stratified_split
from toolkit.utils import UserError, did_you_mean, file_io

from .base import ImageFiles, is_plain
from .folder import read_folder
from .manifest import MANIFEST_EXTENSIONS, read_manifest
from .screening import refuse_unreadable, skip_unreadable
from .views import join, labels_of, select


def build_dataset(cfg: CfgNode, spec: Any, key: str = "DATASETS") -> Any:
    """The dataset that `spec` names: a component, else a folder of images or a CSV manifest.

    It may download, so with several ranks call it inside `comm.main_process_first`.
    """
    name = spec["NAME"] if isinstance(spec, Mapping) else os.fspath(spec)
    if name in DATASET_REGISTRY or not _means_a_path(name):
        dataset = build_component(DATASET_REGISTRY, spec, key, cfg=cfg)
    elif isinstance(spec, Mapping) and spec.get("ARGS"):
        raise UserError(f"{key}: {name} is a path, which takes no ARGS.")
    else:
        dataset = _read_path(file_io.local_path(name), key, cfg.DATASETS.SKIP_UNREADABLE)
    if hasattr(dataset, "__len__") and len(dataset) == 0:
        raise UserError(f"{key}: the dataset {name} is empty.")
    if is_plain(dataset, ImageFiles):
        if cfg.DATASETS.SKIP_UNREADABLE:
            return skip_unreadable(dataset, name)
        refuse_unreadable(dataset)
    return dataset


def _means_a_path(name: str) -> bool:
    return os.sep in name or name.lower().endswith(MANIFEST_EXTENSIONS) or os.path.exists(name)


def _read_path(path: Path, key: str, allow_missing: bool) -> ImageFiles:
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK | os.X_OK) else []
        hint = did_you_mean(path.name, siblings, list_up_to=0)
        raise UserError(f"{key}: there is no folder or file {path}. {hint}".rstrip())
    if path.suffix.lower() not in MANIFEST_EXTENSIONS:
        raise UserError(f"{key}: {path} is neither a folder of images nor a CSV file.")
    return read_manifest(path, allow_missing)


def join_and_split(cfg: CfgNode, parts: list[Any]) -> tuple[Any, Any]:
    """The datasets of `DATASETS.TRAIN` as one, less the part that `VAL_FRACTION` holds out.

    Returns:
        The data to train on, and the held-out data or None.
    """
    fraction = cfg.DATASETS.VAL_FRACTION
    if not parts:
        raise UserError("DATASETS.TRAIN is empty. Name a dataset, a folder or a CSV file.")
    if any(isinstance(part, IterableDataset) for part in parts):
        if len(parts) > 1 or fraction:
            raise UserError(
                "A stream must be alone in DATASETS.TRAIN, and VAL_FRACTION cannot split it."
            )
        return parts[0], None
    dataset = join(parts)
    if not fraction:
        return dataset, None
    if cfg.DATASETS.VAL:
        raise UserError("Set DATASETS.VAL or DATASETS.VAL_FRACTION, not both.")
    kept, held = stratified_split(labels_of(dataset), fraction, cfg.DATASETS.SPLIT_SEED)
    if not len(held):
        raise UserError(
            f"DATASETS.VAL_FRACTION {fraction} holds out no image of any class. Raise it."
        )
    return select(dataset, kept), select(dataset, held)

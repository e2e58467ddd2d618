"""Building image datasets from the `DATASETS` section of a config."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.config import CfgNode, build_component
from toolkit.data.files import find_folder, similar
from toolkit.data.index import SMALL_BYTES, SMALL_FILE_COUNT, DatasetLike, MapDataset, index_of
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.data.subsets import select
from toolkit.data.targets import TargetKind
from toolkit.utils import UserError, file_io

from ..decoding import FILE_EXTENSIONS, ImageFile
from .base import ImageFiles, is_plain
from .folder import read_folder
from .manifest import is_manifest, read_manifest
from .screening import screen_images
from .vectors import FilesWithVectors


def build_dataset(
    cfg: CfgNode,
    spec: Any,
    key: str = "DATASETS",
    *,
    targets: TargetKind = "class",
    names: Sequence[str] = (),
) -> DatasetLike:
    """Build the image dataset that an entry of `DATASETS` names.

    This may download files, so with several ranks call it inside `comm.main_process_first`.

    Args:
        cfg: the run's config.
        spec: a name, or a mapping with `NAME` and optionally `ARGS`. The name is that of a
            registered dataset, or else the path of a folder of images or of a CSV file.
        key: the place of `spec` in the config, for error messages.
        targets: what the task learns for each image: one `class`, `numbers`, or `sets` of labels.
            It decides how the label columns of a CSV file are read.
        names: the names of the model's classes or numbers, if they are already known. They help to
            find and read the label columns.

    Returns:
        The dataset. A folder or a CSV file gives an `ImageFiles`, without its unreadable files if
        `DATASETS.SKIP_UNREADABLE` is set.

    Raises:
        UserError: if the name is unknown, the dataset is empty, a CSV file is malformed, or a small
            dataset has an unreadable image.
    """
    entry = spec if isinstance(spec, Mapping) else {"NAME": os.fspath(spec)}
    name = entry["NAME"]
    is_path = os.sep in name or is_manifest(name) or os.path.exists(name)
    if name in DATASET_REGISTRY or not is_path:
        dataset = build_component(
            DATASET_REGISTRY, spec, key, cfg=cfg, target_kind=targets, model_targets=names
        )
    else:
        path = file_io.local_path(name)
        path = find_folder(path.parent, path.name)
        if not path.exists():
            raise UserError(f"{key}: there is no folder or file {path}. {similar(path)}".rstrip())
        if targets == "sets" and (path / "_classes.csv").is_file():  # Roboflow exports this.
            path /= "_classes.csv"
        if path.is_dir():
            if entry.get("ARGS"):
                raise UserError(f"{key}: {name} is a folder, which takes no ARGS.")
            dataset = read_folder(path)
            if targets == "sets" and dataset.classes:
                dataset = FilesWithVectors(dataset, np.eye(len(dataset.classes), dtype=bool))
            elif targets != "class":
                raise UserError(
                    f"{key}: {path} is a folder, but this task needs a CSV file with the labels."
                )
        elif is_manifest(path.name):
            dataset = read_manifest(cfg, path, entry, key, targets, names)
        else:
            raise UserError(f"{key}: {path} is neither a folder of images nor a CSV file.")
    if index_of(dataset).size == 0:
        raise UserError(f"{key}: the dataset {name} is empty.")
    skip = cfg.DATASETS.SKIP_UNREADABLE
    return _screened(dataset, name, skip) if is_plain(dataset, ImageFiles) else dataset


def _screened(dataset: ImageFiles, name: str, skip: bool) -> MapDataset:
    """Refuse or leave out the unreadable files, and set `examples`.

    Unless files are to be skipped, a large dataset has only those of unknown types read. Its other
    unreadable files are reported when a loader reaches them.
    """
    sizes = map(os.path.getsize, filter(os.path.exists, dataset.paths))
    reads_all = skip or (len(dataset) <= SMALL_FILE_COUNT and sum(sizes) <= SMALL_BYTES)
    examples: dict[object, str] = {}

    def check(index: int) -> bool:
        path = dataset.paths[index]
        if reads_all or not path.lower().endswith(FILE_EXTENSIONS):
            image = ImageFile(path).to_stored(shrink=8)
            examples.setdefault((image.values.dtype, image.bands, image.has_alpha), path)
        return True

    readable = np.array(screen_images(check, len(dataset), name, skip), bool)
    dataset.examples = sorted(examples.values())
    return dataset if readable.all() else select(dataset, np.flatnonzero(readable))

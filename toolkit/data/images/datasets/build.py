"""Building image datasets from the `DATASETS` section of a config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.config import CfgNode, build_component, reads
from toolkit.data.files import find_folder, similar
from toolkit.data.images.decoding import FILE_EXTENSIONS, ImageFile
from toolkit.data.index import SMALL_BYTES, SMALL_FILE_COUNT, index_of
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.data.subsets import select
from toolkit.data.targets import TargetKind
from toolkit.utils import Registry, UserError, file_io

from .base import ImageFiles, is_plain
from .folder import read_folder
from .manifest import MANIFEST_EXTENSIONS, Manifest, read_manifest
from .screening import screen_images
from .vectors import FilesWithVectors

_OPTIONS = Registry("CSV options")
# This registry exists only to check a CSV file's ARGS, so it is hidden from lists of registries.
Registry.instances.remove(_OPTIONS)
_OPTIONS.register(Manifest, name="a CSV file")


def build_dataset(
    cfg: CfgNode,
    spec: Any,
    key: str = "DATASETS",
    *,
    targets: TargetKind = "class",
    names: Sequence[str] = (),
) -> Any:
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
    name = spec["NAME"] if isinstance(spec, Mapping) else os.fspath(spec)
    is_path = os.sep in name or _is_manifest(name) or os.path.exists(name)
    if name in DATASET_REGISTRY or not is_path:
        offered = {"cfg": cfg, "target_kind": targets, "model_targets": names}
        dataset = build_component(DATASET_REGISTRY, spec, key, **offered)
    elif (path := _existing(name, key)).is_dir():
        if isinstance(spec, Mapping) and spec.get("ARGS"):
            raise UserError(f"{key}: {name} is a folder, which takes no ARGS.")
        dataset = _as_kind(read_folder(path), targets, f"{key}: {path}")
    else:
        dataset = _read_csv(cfg, path, spec, key, targets, names)
    if index_of(dataset).size == 0:
        raise UserError(f"{key}: the dataset {name} is empty.")
    if is_plain(dataset, ImageFiles):
        return _screened(dataset, name, cfg.DATASETS.SKIP_UNREADABLE)
    return dataset


def _screened(dataset: ImageFiles, name: str, skip: bool) -> ImageFiles:
    """Refuse or leave out the unreadable files. If all files are read, set `examples` too.

    Unless files are to be skipped, a large dataset has only those of unknown types read. Its other
    unreadable files are reported when a loader reaches them.
    """
    sizes = map(os.path.getsize, filter(os.path.exists, dataset.paths))
    reads_all = skip or (len(dataset) <= SMALL_FILE_COUNT and sum(sizes) <= SMALL_BYTES)

    def kind_of(index: int) -> str:
        path = dataset.paths[index]
        if not reads_all and path.lower().endswith(FILE_EXTENSIONS):
            return ""
        values, has_alpha, _ = ImageFile(path).to_stored(shrink=8)
        return f"{values.dtype} {values.shape[2]} {has_alpha}"

    kinds = screen_images(kind_of, len(dataset), name, skip)
    dataset.examples = [dataset.paths[kinds.index(kind)] for kind in dict.fromkeys(kinds) if kind]
    if None not in kinds:
        return dataset
    return select(dataset, np.flatnonzero([kind is not None for kind in kinds]))


def _existing(name: str, key: str) -> Path:
    path = file_io.local_path(name)
    path = find_folder(path.parent, path.name)
    if not path.exists():
        raise UserError(f"{key}: there is no folder or file {path}. {similar(path)}".rstrip())
    if not path.is_dir() and path.suffix.lower() not in MANIFEST_EXTENSIONS:
        raise UserError(f"{key}: {path} is neither a folder of images nor a CSV file.")
    return path


def _as_kind(folder: ImageFiles, targets: TargetKind, where: str) -> ImageFiles:
    if targets == "class":
        return folder
    if targets == "numbers" or not folder.classes:
        raise UserError(f"{where} is a folder, but this task needs a CSV file with the labels.")
    one_hot = np.eye(len(folder.classes), dtype=bool)
    return FilesWithVectors(folder.paths, folder.labels, one_hot, folder.classes)


def _read_csv(
    cfg: CfgNode, path: Path, spec: Any, key: str, targets: TargetKind, names: Sequence[str]
) -> ImageFiles:
    split = key.partition(".")[2]
    if split in cfg.DATASETS and spec in reads.peek(cfg.DATASETS, split):
        key += f".{reads.peek(cfg.DATASETS, split).index(spec)}"
    training = (each for each in reads.peek(cfg.DATASETS, "TRAIN") if _is_manifest(each.NAME))
    usual = _options(next(training, "") if split != "TRAIN" else "", "DATASETS.TRAIN.0")
    skip = cfg.DATASETS.SKIP_UNREADABLE
    return read_manifest(path, _options(spec, key), usual, targets, names, key, skip)


def _is_manifest(name: str) -> bool:
    return name not in DATASET_REGISTRY and name.lower().endswith(MANIFEST_EXTENSIONS)


def _options(spec: Any, key: str) -> Manifest:
    written = spec.get("ARGS", {}) if isinstance(spec, Mapping) else {}
    return build_component(_OPTIONS, {"NAME": "a CSV file", "ARGS": written}, key)

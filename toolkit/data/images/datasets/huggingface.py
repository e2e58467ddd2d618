"""Hugging Face image datasets, from the hub or a folder."""

import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data.index import MapDataset
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.data.subsets import select
from toolkit.data.targets import TargetKind, read_targets, usual_columns
from toolkit.utils import UserError, require
from toolkit.utils.tables import Table, read_table

from ..decoding import ImageFile, UnreadableImageError, read_mask
from .base import UNLABELLED
from .screening import screen_images

_HASHED_IMAGES = 1000


@DATASET_REGISTRY.register()
def huggingface(
    cfg: CfgNode,
    path: str,
    split: str | None = None,
    name: str | None = None,
    revision: str | None = None,
    image: str | None = None,
    label: Sequence[str] | None = None,
    classes: Sequence[str] = (),
    caption: str | None = None,
    group: str | None = None,
    separator: str = "",
    uncertain: Literal[0, 1] | None = None,
    target_kind: TargetKind = "class",
    model_targets: Sequence[str] = (),
) -> MapDataset:
    """One split of a Hugging Face dataset of images.

    It needs the `datasets` extra.

    Args:
        cfg: the run's config, for `DATASETS.DOWNLOAD` and `DATASETS.SKIP_UNREADABLE`.
        path: a name on the hub, or a folder that `load_dataset` reads or `save_to_disk` wrote.
        split: the split, which must be named if there are several. A slice such as `train[:10%]`
            works too, except for a folder that `save_to_disk` wrote.
        name: the dataset's configuration.
        revision: the dataset's commit or tag on the hub.
        image: the column of images, if the columns' types and names do not identify it.
        label: the column of classes, sets of labels or masks, or the columns of numbers. By default
            a column with a usual name or of the type `ClassLabel` is used. An empty list leaves the
            images unlabelled.
        classes: the class names for the numbers in the label column. Masks need them.
        caption: a column of text, which the dataset then gives through `caption(index)`.
        group: a column of groups. Rows with the same value stay on the same side of a split.
        separator: the text between the labels in one cell.
        uncertain: what -1 and missing values count as in columns of 0 and 1.
        target_kind: whether the task learns a `class`, `numbers` or `sets`. The task fills it in.
        model_targets: the names of the model's targets, if known. The task fills it in.

    Returns:
        A dataset whose items are pairs of an `ImageFile` and a target.

    Raises:
        ValueError: if the dataset cannot be loaded, or the split or the images are not clear.
        UserError: if `read_targets` refuses the labels.
    """
    rows = load_split(cfg, os.path.expanduser(path), split, name, revision)
    table = read_table(rows, name=f"{path} ({split})" if split else path)
    image_type = require("datasets", extra="datasets").Image
    images = [column for column, kind in rows.features.items() if isinstance(kind, image_type)]
    usual = [column for column in images if column.lower() in ("image", "img")]
    chosen = [image] if image else usual or images
    if len(chosen) != 1 or chosen[0] not in images:
        raise ValueError(
            f"{table.name} has images in {', '.join(images) or 'none'} of the columns "
            f"{', '.join(table.columns)}. Name one in ARGS.image, or convert it with cast_column."
        )
    labels = table.pick(label or (), (), "ARGS.label")
    if label is None and target_kind == "class":
        # Many datasets have no labels, so a column is not taken just for being the only one.
        labels = usual_columns(table, table.others(chosen))
    has_masks = len(labels) == 1 and labels[0] in images
    if has_masks and not classes:
        raise ValueError(
            f"the column {labels[0]} of {table.name} holds masks. List the names of their "
            "numbers in ARGS.classes, or set ARGS.label to [] if the task needs no labels."
        )
    files = rows.with_format(None).select_columns(chosen + labels if has_masks else chosen)
    for column in files.column_names:
        files = files.cast_column(column, image_type(decode=False))
    dataset = HuggingFaceImages(files, table.name)
    if has_masks:
        dataset.classes = list(classes)
    elif target_kind == "class" and _are_hidden(table, labels):
        dataset.labels = np.full(len(rows), UNLABELLED)
    else:
        _, names, numbers, vectors = read_targets(
            table,
            target_kind,
            "ARGS.label",
            label=label or (),
            ignore=[*images, *filter(None, [caption, group])],
            names=model_targets,
            classes=classes,
            separator=separator,
            uncertain=uncertain,
        )
        if vectors is None:
            dataset.labels = numbers
            dataset.classes = names
        else:
            dataset.targets = vectors[numbers]
            dataset.target_names = names
    if group:
        dataset.groups = np.array(_texts(table, group, "ARGS.group"))
    if caption:
        dataset.caption = _texts(table, caption, "ARGS.caption").__getitem__
    if not cfg.DATASETS.SKIP_UNREADABLE:
        return dataset
    bands = screen_images(
        lambda i: dataset[i][0].to_stored(shrink=8).bands, len(rows), table.name, skip=True
    )
    return select(dataset, np.flatnonzero(np.array(bands)))


def _are_hidden(table: Table, columns: list[str]) -> bool:
    """Whether there are no labels. The hub marks the hidden ones of a test split with -1."""
    cells = (record[column] for column in columns for _, record in table.rows([column]))
    return all(cell in (None, "", UNLABELLED) for cell in cells)


def _texts(table: Table, name: str, key: str) -> list[str]:
    (column,) = table.pick([name], (), key)
    texts = []
    for number, record in table.rows([column]):
        if record[column] is None:
            raise UserError(f"{table.place(number)} has no {column}, which {key} needs.")
        texts.append(table.text(number, record, column))
    return texts


class HuggingFaceImages(Dataset):
    """A dataset of (`ImageFile`, target), so that its images are decoded exactly like files.

    Args:
        rows: the undecoded column of images, and then that of masks if there is one.
        name: what messages call the dataset.

    Attributes:
        classes: the names of the classes. It is empty for unlabelled images and for vectors.
        labels: indices (N,) into `classes`, or None if the targets are vectors or masks.
        targets: numbers or flags (N, K) if the targets are vectors, and otherwise None.
        target_names: the names of those K numbers or flags, and otherwise empty.
    """

    labels: np.ndarray | None = None
    targets: np.ndarray | None = None
    # These are set only if their column was named, because tasks test whether they exist.
    groups: np.ndarray
    caption: Callable[[int], str]

    def __init__(self, rows: Any, name: str) -> None:
        self.rows = rows
        self._name = name
        self.classes: list[str] = []
        self.target_names: list[str] = []

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[ImageFile, np.ndarray | int]:
        index = range(len(self))[index]
        cells = list(self.rows[index].values())
        where = f"{self._name}, row {index}"
        image = ImageFile(where, _read(cells[0], where))
        if self.labels is not None:
            return image, int(self.labels[index])
        if self.targets is not None:
            return image, self.targets[index].astype(np.float32)
        where += ", the mask"
        return image, read_mask(where, _read(cells[1], where)).astype(np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the classes, every file's size, and the files of 1,000 evenly spaced rows.

        The `datasets` library's own fingerprint is not used, because it changes when the data is
        moved.
        """
        compute = require("pyarrow.compute", extra="datasets")
        digest = hashlib.sha256(repr([self.classes, self.target_names]).encode())
        for batch in self.rows.with_format("arrow").iter(10_000):
            for column in batch.columns:
                sizes = compute.binary_length(compute.struct_field(column, "bytes")).to_pylist()
                paths = compute.struct_field(column, "path").to_pylist()
                digest.update(repr(list(map(_file_size, sizes, paths))).encode())
        for index in np.linspace(0, len(self) - 1, min(len(self), _HASHED_IMAGES), dtype=int):
            for cell in self.rows[int(index)].values():
                digest.update(_read(cell, f"{self._name}, row {index}"))
        return digest.hexdigest()


def load_split(
    cfg: CfgNode,
    path: str,
    split: str | None = None,
    name: str | None = None,
    revision: str | None = None,
    default: str | None = None,
) -> Any:
    """Load one split of a Hugging Face dataset of any kind. It needs the `datasets` extra.

    Args:
        cfg: the run's config, for `DATASETS.DOWNLOAD`.
        path: a name on the hub, or a folder that `load_dataset` reads or `save_to_disk` wrote.
        split: the split, which must be named if there are several and there is no `default`.
        name: the dataset's configuration.
        revision: the dataset's commit or tag on the hub.
        default: the split to take if there are several and none is named.

    Returns:
        A `datasets.Dataset`.

    Raises:
        ValueError: if the dataset cannot be loaded, or the split is not clear.
    """
    datasets = require("datasets", extra="datasets")
    is_local = os.path.isdir(path)
    if not is_local and (
        os.path.exists(path) or path.startswith((".", "/")) or path.count("/") > 1
    ):
        raise ValueError(f"{path} is neither a folder nor a name on the hub, such as owner/name.")
    is_saved = any(os.path.isfile(f"{path}/{file}") for file in ("state.json", "dataset_dict.json"))
    if is_saved and (name or revision):
        raise ValueError(f"{path} was written by save_to_disk, so remove name and revision.")
    # The library has no argument for working offline, so its global setting is changed for the
    # call.
    was_offline = datasets.config.HF_HUB_OFFLINE
    offline = datasets.config.HF_HUB_OFFLINE = was_offline or is_local or not cfg.DATASETS.DOWNLOAD
    try:
        if is_saved:
            found = datasets.load_from_disk(path)
        else:
            found = datasets.load_dataset(path, name, split=split, revision=revision)
    except Exception as error:  # The library, its readers and the network raise many error types.
        reason = " ".join(f"{error} {error.__cause__ or ''}".split())[:400].rstrip(".")
        hint = "There is no such folder here, so it was taken for a name on the hub"
        if is_local:
            hint = (
                "The folder must hold Parquet files, images as train/<class>/<image>, or what "
                "save_to_disk wrote"
            )
        elif offline:
            hint += ", and downloading is turned off"
        raise ValueError(f"cannot load {path}: {reason}. {hint}.") from error
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    if not isinstance(found, datasets.DatasetDict):
        if is_saved and split not in (None, str(found.split)):
            raise ValueError(f"{path} holds a single split, which is not {split}. Remove split.")
        return found
    # The split does not default to `train`. If it did, a test set whose `split` was forgotten would
    # score the training data.
    if split is None:
        split = next(iter(found)) if len(found) == 1 else default
    if split not in found:
        raise ValueError(f"{path} has the splits {', '.join(found)}. Name one in ARGS.split.")
    return found[split]


def _read(cell: dict[str, Any] | None, where: str) -> bytes:
    """Return the bytes of a cell's image. It holds them, or a path on disk or in an archive."""
    if cell is None:
        raise UnreadableImageError(where, "the cell is empty")
    if cell["bytes"] is not None:
        return cell["bytes"]
    try:
        with require("datasets.utils.file_utils", "datasets").xopen(cell["path"], "rb") as file:
            return file.read()
    except OSError as error:
        raise UnreadableImageError(where, str(error)) from error


def _file_size(held: int | None, path: str | None) -> int:
    return held or (os.path.getsize(path) if path and os.path.isfile(path) else 0)

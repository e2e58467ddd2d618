"""COCO's JSON annotations."""

import json
import math
import os
from pathlib import Path
from typing import Any

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY
from toolkit.utils import UserError, file_io

from .files import BoxFiles, Exif, Labelled, class_name
from .folders import require_folder

_MAX_BYTES = 8 * 2**30


@DATASET_REGISTRY.register()
def coco_json(
    annotations: Path, images: Path, exif: Exif = "auto", cfg: CfgNode | None = None
) -> BoxFiles:
    """Reads images and boxes from a COCO annotation file.

    Classes are ordered by their category ids, which may have gaps. Images without objects are kept.

    Args:
        annotations: a JSON file with the lists `images`, `categories` and `annotations`.
        images: the folder to which each image's `file_name` is relative.
        exif: for images with an EXIF orientation, whether the boxes were drawn on the `upright`
            image or on its `stored` pixels. `auto` decides from the stated size, and warns.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.

    Returns:
        A dataset of upright images and their boxes, as `BoxFiles` describes.

    Raises:
        UserError: if the folder or the file is missing, an entry is invalid, or an image fails the
            checks of `BoxFiles`.
    """
    require_folder(Path(images))
    content = _parse(annotations)
    names = _categories(content["categories"], annotations)
    labels = {category: label for label, category in enumerate(names)}
    by_id: dict[Any, Labelled] = {}
    try:
        for entry in content["images"]:
            image = _image(entry, images)
            if by_id.setdefault(image.image_id, image) is not image:
                raise ValueError("another image has the same id")
        for entry in content["annotations"]:
            if entry["image_id"] not in by_id:
                raise ValueError("no image has its image_id")
            if (category := _whole(entry["category_id"])) not in labels:
                raise ValueError("no category has its category_id")
            by_id[entry["image_id"]].objects.append(_object(entry, labels[category]))
    except (KeyError, TypeError, ValueError) as error:
        raise _bad_entry(annotations, entry, error) from None
    ids = {name: category for category, name in names.items()}
    return BoxFiles(list(by_id.values()), list(ids), annotations, ids, exif=exif, cfg=cfg)


def _parse(path: Path) -> dict[str, list[Any]]:
    try:
        content = json.loads(file_io.read_text(path, _MAX_BYTES), object_hook=_without_outline)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    for key in "images", "categories", "annotations":
        if not (isinstance(content, dict) and isinstance(content.get(key), list)):
            raise UserError(
                f"{path} has no list `{key}`. Give a COCO file with `images`, `categories` and "
                "`annotations`, such as instances_val2017.json."
            )
    parsed: dict[str, list[Any]] = content
    return parsed


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop each segmentation outline as it is parsed, since outlines are most of a COCO file."""
    entry.pop("segmentation", None)
    return entry


def _categories(entries: list[Any], path: Path) -> dict[int, str]:
    """The names by id, in the order of the ids."""
    names: dict[int, str] = {}
    try:
        for entry in entries:
            number = _whole(entry["id"])
            name = class_name("" if entry["name"] is None else entry["name"])
            if number in names or name in names.values():
                raise ValueError("another category has the same id or name")
            names[number] = name
    except (KeyError, TypeError, ValueError) as error:
        raise _bad_entry(path, entry, error) from None
    return dict(sorted(names.items()))


def _image(entry: dict[str, Any], folder: Path) -> Labelled:
    image_id = entry["id"] if isinstance(entry["id"], str) else _whole(entry["id"])
    size = _whole(entry.get("height") or 0), _whole(entry.get("width") or 0)
    path = os.path.join(folder, str(entry["file_name"]).replace("\\", "/"))
    return Labelled(path, image_id, size if all(size) else None)


def _object(entry: dict[str, Any], label: int) -> tuple[float, ...]:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError("its bbox is not [left, top, width, height]")
    left, top, width, height = map(float, entry["bbox"])
    area = float(entry.get("area") or 0)
    if not math.isfinite(left + top + width + height + area):
        raise ValueError("its bbox or area is not finite")
    return left, top, left + width, top + height, label, int(entry.get("iscrowd") or 0), 0, area


def _whole(value: Any) -> int:
    """`value` as an int. Some tools write 3 as 3.0 or as "3"."""
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def _bad_entry(path: Path, entry: Any, error: Exception) -> UserError:
    reason = f"it has no {error}" if isinstance(error, KeyError) else error
    return UserError(f"{path}: correct or remove the entry {entry!r:.200}: {reason}.")

"""COCO's JSON annotations, and Detectron2's dataset dicts, which describe objects alike."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY
from toolkit.utils import UserError, file_io

from .. import masks
from ..results import Entry
from .files import BoxFiles, Exif, Labelled, class_name, finite_numbers

_FAULTS = (KeyError, TypeError, ValueError, AttributeError)
_CORNERS = 0  # Detectron2's BoxMode.XYXY_ABS
_CORNER_AND_SIZE = 1  # its XYWH_ABS


@DATASET_REGISTRY.register()
def coco_json(
    annotations: Path, images: Path | None = None, exif: Exif = "auto", cfg: CfgNode | None = None
) -> BoxFiles:
    """Reads images with their boxes, masks and keypoints from a COCO annotation file.

    Classes are ordered by their category ids, which may have gaps. Images without objects are kept.

    Args:
        annotations: a JSON file with the lists `images`, `categories` and `annotations`.
        images: the folder to which each image's `file_name` is relative. The default is the
            folder of `annotations`.
        exif: for images with an EXIF orientation, whether the objects were drawn on the `upright`
            image or on its `stored` pixels. `auto` decides from the stated size.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if the file is missing, an entry is invalid, or an image fails the checks of
            `BoxFiles`.
    """
    try:
        content = json.loads(file_io.read_text(annotations))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{annotations} is not valid JSON: {error}.") from None
    for key in "images", "categories", "annotations":
        if not (isinstance(content, dict) and isinstance(content.get(key), list)):
            raise UserError(
                f"{annotations} has no list `{key}`. Give a COCO file with `images`, `categories` "
                "and `annotations`, such as instances_val2017.json."
            )
    folder = images or Path(annotations).parent
    if not os.path.isdir(folder):
        raise UserError(f"There is no folder {folder}. Correct coco_json's `images`.")
    names = {}
    by_id = {}
    used = set()
    keypoint_names = ()
    try:
        for entry in content["categories"]:
            number = _whole(entry["id"])
            keypoints = entry.get("keypoints")
            if number in names:
                raise ValueError("another category has the same id")
            names[number] = class_name("" if entry["name"] is None else entry["name"])
            keypoint_names = keypoint_names or keypoints or ()
            if keypoints and keypoints != keypoint_names:
                raise ValueError("another category has other keypoints")
        for entry in content["images"]:
            image = _image(entry, entry["id"], folder)
            if image.image_id in by_id:
                raise ValueError("another image has the same id")
            by_id[image.image_id] = image
        for entry in content["annotations"]:
            if entry["image_id"] not in by_id:
                raise ValueError("no image has its image_id")
            number = _whole(entry["category_id"])
            if number not in names:
                raise ValueError("no category has its category_id")
            used.add(number)
        # Roboflow adds a category without objects above the others, often with the name of one.
        taken = set(map(names.get, used))
        kept = [number for number in sorted(names) if number in used or names[number] not in taken]
        labels = {number: label for label, number in enumerate(kept)}
        for entry in content["annotations"]:
            label = labels[_whole(entry["category_id"])]
            _add_object(by_id[entry["image_id"]], entry, label, _CORNER_AND_SIZE)
    except _FAULTS as error:
        raise _bad_entry(annotations, entry, error) from None
    classes = [names[number] for number in kept]
    ids = {names[number]: number for number in kept}
    return BoxFiles(
        list(by_id.values()), classes, annotations, ids, False, exif, cfg, keypoint_names
    )


def dataset_dicts(
    dicts: Sequence[Entry],
    thing_classes: Sequence[str] = (),
    keypoint_names: Sequence[str] = (),
    cfg: CfgNode | None = None,
) -> BoxFiles:
    """Reads Detectron2's standard dataset dicts.

    A registered function may also return the plain list, if its classes need no names.

    Args:
        dicts: for each image, a dict of `file_name` and `annotations`, and optionally `image_id`,
            `height` and `width`. An annotation has `bbox`, `bbox_mode` and `category_id`, and
            optionally `segmentation`, `keypoints` and `iscrowd`.
        thing_classes: the name of each `category_id`. By default the ids are the names.
        keypoint_names: the name of each keypoint.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes. As in Detectron2, the
        objects are taken to be on the upright image.

    Raises:
        UserError: if a dict is invalid, or an image fails the checks of `BoxFiles`.
    """
    images = []
    source = "the list of dataset dicts"
    largest = 0
    try:
        for number, record in enumerate(dicts):
            entry = record
            images.append(_image(record, record.get("image_id", number), ""))
            for entry in record.get("annotations", ()):
                label = _whole(entry["category_id"])
                if not 0 <= label < (len(thing_classes) or math.inf):
                    raise ValueError("its category_id is no index into thing_classes")
                largest = max(largest, label)
                _add_object(images[-1], entry, label, entry["bbox_mode"])
    except _FAULTS as error:
        raise _bad_entry(source, entry, error) from None
    classes = [class_name(name) for name in thing_classes or range(largest + 1)]
    ids = {name: label for label, name in enumerate(classes)}
    return BoxFiles(images, classes, source, ids, False, "upright", cfg, keypoint_names)


def _image(entry: Entry, image_id: object, folder: Path | str) -> Labelled:
    size = _whole(entry.get("height") or 0), _whole(entry.get("width") or 0)
    path = os.path.join(folder, str(entry["file_name"]).replace("\\", "/"))
    image_id = image_id if isinstance(image_id, str) else _whole(image_id)
    return Labelled(path, image_id, size if all(size) else None)


def _add_object(image: Labelled, entry: Entry, label: int, mode: int) -> None:
    box = finite_numbers(entry["bbox"])
    if len(box) != 4 or mode not in (_CORNERS, _CORNER_AND_SIZE):
        raise ValueError("its bbox is not an upright box of four numbers in pixels")
    if mode == _CORNER_AND_SIZE:
        box[2:] = box[0] + box[2], box[1] + box[3]
    place = len(image.objects)
    mask = entry.get("segmentation")
    crowd, area = finite_numbers(entry.get(key) or 0 for key in ("iscrowd", "area"))
    image.objects.append((*box, label, crowd, 0, area))
    if isinstance(mask, dict):
        counts = mask["counts"]
        if isinstance(counts, list) and (sum(counts) != math.prod(mask["size"]) or min(counts) < 0):
            raise ValueError("the counts of its segmentation do not add up to its size")
        image.masks[place] = masks.encode(mask)
    elif mask:
        polygons = [finite_numbers(points) for points in mask]
        if any(len(points) % 2 for points in polygons):
            raise ValueError("its segmentation is not a list of polygons [x, y, x, y, ...]")
        if any(polygons):
            image.masks[place] = polygons
    keypoints = entry.get("keypoints")
    if keypoints is not None and len(keypoints):
        image.keypoints[place] = finite_numbers(keypoints)


def _whole(value: Any) -> int:
    """`value` as an int. Some tools write 3 as 3.0 or as "3"."""
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"{value} is not a whole number")
    return int(value)


def _bad_entry(source: object, entry: object, error: Exception) -> UserError:
    reason = f"it has no {error}" if isinstance(error, KeyError) else error
    return UserError(f"In {source}, correct or remove the entry {entry!r:.200}: {reason}.")

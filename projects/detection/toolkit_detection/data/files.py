"""The dataset that every reader of annotations returns."""

import json
import math
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data import EXIF_TURNS, ImageFile, PackedStrings, screen_images
from toolkit.utils import Size, StrPath, UserError, digest, log_caveat, logger

from .. import masks
from ..geometry import Objects, turned, turned_size

Exif = Literal["auto", "upright", "stored"]

_DECODE_ALL_BELOW = 100 * 2**20  # bytes, which take a few seconds to decode
_END_OF_JPEG = b"\xff\xd9"
_ROUNDING = 1.0  # pixels by which a box may cross the image's edge without being reported
_STRAY_SHARE = 0.01  # Published datasets have a few faulty boxes. More suggest a wrong format.


@dataclass(slots=True)
class Labelled:
    """One image file and its objects, as an annotation file describes them.

    Attributes:
        path: the image file.
        image_id: the id of the image in COCO results.
        size: the (height, width) in pixels that the annotations state, or None if they state none.
        objects: one tuple per object: (left, top, right, bottom, label, crowd, difficult, area).
            The corners are in pixels, unless `BoxFiles` is told that they are relative. The label
            is an index into the classes, and crowd and difficult are 0 or 1. The area is in square
            pixels, and 0 means the area of the mask, or else of the box.
        masks: by the object's place in `objects`, its list of polygons [x, y, x, y, ...] or its
            run-length encoding, as in COCO.
        keypoints: by the object's place, its list [x, y, visibility, x, y, ...], as in COCO.
    """

    path: str
    image_id: int | str
    size: Size | None = None
    objects: list[tuple[float, ...]] = field(default_factory=list)
    masks: dict[int, Any] = field(default_factory=dict)
    keypoints: dict[int, list[float]] = field(default_factory=dict)


class BoxFiles(Dataset[tuple[ImageFile, Objects]]):
    """A dataset of image files with objects. Return one from your own reader of annotations.

    Every file is checked when the dataset is built. Boxes that have no area or reach outside their
    image are counted in the log.

    An item is a pair of an `ImageFile` and a dict that describes its upright image. The dict has
    `boxes` (N, 4: left, top, right and bottom, in pixels); `labels`, `iscrowd`, `difficult` and
    `area`, each (N,); `image_id`; `path`; and `turn`, the EXIF orientation that was applied to the
    objects (1 for none). If the data has them, it also has `keypoints` (N, K, 3), and `masks`, a
    list of run-length encodings.

    The annotations are held in a few tensors, which loader workers share. Python objects would
    instead be copied into each worker that read them.

    Args:
        images: the image files and their objects.
        classes: the class names, in the order of the labels.
        source: the annotation file or folder, which messages name.
        category_ids: the dataset's own id for each class name, if it has ids.
        relative: whether coordinates are given in fractions of the image's width and height.
        exif: for images with an EXIF orientation, whether the objects were drawn on the `upright`
            image or on its `stored` pixels. `auto` decides from the stated size.
        cfg: the config. If `DATASETS.SKIP_UNREADABLE` is set, missing and broken images are left
            out with a warning.
        keypoint_names: the name of each keypoint. By default they are numbered.

    Attributes:
        paths: each image's path.
        aspect_ratios: each upright image's width divided by its height.
        shorter_sides: the length of each image's shorter side, in pixels.
        keypoint_flip: for each keypoint, the index of its counterpart in a mirror image. It is
            empty until a reader sets it.
        has_masks: whether any object has a mask.
        unmasked: the path of an image with an object that has no mask, if there is one.
        fingerprint: a digest of the annotations, by which a resumed run detects changes.

    Raises:
        UserError: if there are no images; if a file is missing, broken or not of its stated size;
            if `exif` is `auto` and no size settles it; if a class name is empty or repeated; if
            objects differ in their number of keypoints; or if all boxes lie within the first pixel
            or two, which suggests fractions in place of pixels.
    """

    def __init__(
        self,
        images: Sequence[Labelled],
        classes: Sequence[str],
        source: StrPath,
        category_ids: Mapping[str, int] | None = None,
        relative: bool = False,
        exif: Exif = "auto",
        cfg: CfgNode | None = None,
        keypoint_names: Sequence[str] = (),
    ) -> None:
        self.classes = list(classes)
        self.category_ids = dict(category_ids or {})
        _check_names(self.classes, source)
        self.keypoint_names = _keypoint_names(images, keypoint_names, source)
        self.keypoint_flip: list[int] = []
        if not images:
            raise UserError(f"{source} lists no images.")
        skip = bool(cfg and cfg.DATASETS.SKIP_UNREADABLE)
        total = sum(os.path.getsize(each.path) for each in images if os.path.exists(each.path))

        def read(index: int) -> tuple[Labelled, Size, int]:
            # Decoding all of COCO would take minutes at every start. In a large dataset, a JPEG
            # with a valid header and an end marker is therefore accepted, unless unreadable files
            # are to be skipped.
            image = images[index]
            file = ImageFile(image.path)
            if skip or total < _DECODE_ALL_BELOW or not file.tobytes().endswith(_END_OF_JPEG):
                file.to_stored(shrink=8)
            return image, file.size, _turn(image, file, exif, source)

        readable = filter(None, screen_images(read, len(images), str(source), skip))
        images, upright, turns = zip(*readable, strict=True)
        sizes = list(map(turned_size, upright, turns))
        self._relative = relative
        self.has_masks = any(image.masks for image in images)
        unmasked = (image.path for image in images if len(image.masks) < len(image.objects))
        self.unmasked = next(unmasked, "")
        self.paths = PackedStrings(image.path for image in images)
        self._records = PackedStrings(
            json.dumps([image.image_id, size, turn, image.masks, image.keypoints])
            for image, size, turn in zip(images, sizes, turns, strict=True)
        )
        counts = torch.tensor([len(image.objects) for image in images])
        self._starts = nn.functional.pad(counts.cumsum(0), (1, 0))
        rows = (row for image in images for row in image.objects)
        self._objects = torch.from_numpy(np.fromiter(rows, (float, 8)))
        heights, widths = torch.tensor(upright).T
        self.aspect_ratios = widths / heights
        self.shorter_sides = heights.minimum(widths)
        owners = torch.repeat_interleave(counts)
        far_edges = torch.tensor(sizes).flip(1)[owners]
        if relative:
            self._objects[:, :4] *= far_edges.repeat(1, 2)
        self._report_boxes(far_edges, owners, source)
        self.fingerprint = digest(self._starts, self._objects, *self._records)

    @property
    def label_sets(self) -> list[set[str]]:
        """The names of the classes that each image shows."""
        labels = self._objects[:, 4].long().split(self._starts.diff().tolist())
        return [{self.classes[label] for label in own.tolist()} for own in labels]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[ImageFile, Objects]:
        index = range(len(self))[index]
        start, stop = self._starts[index : index + 2]
        rows = self._objects[start:stop]
        image_id, size, turn, outlines, keypoints = json.loads(self._records[index])
        places = list(map(str, range(len(rows))))
        scale = size if self._relative else (1, 1)
        labels, crowd, difficult, stated_areas = rows[:, 4:].T
        target = {
            "labels": labels.long(),
            "iscrowd": crowd.bool(),
            "difficult": difficult.bool(),
            "image_id": image_id,
            "path": self.paths[index],
            "turn": turn,
        }
        count = len(self.keypoint_names)
        if count:
            points = rows.new_tensor([keypoints.get(at, [0] * 3 * count) for at in places])
            target["keypoints"] = points.view(-1, count, 3) * rows.new_tensor([*scale[::-1], 1])
        areas = (rows[:, 2:4] - rows[:, :2]).clamp(0).prod(1)
        if self.has_masks and len(outlines) == len(rows):
            target["masks"] = [masks.encode(outlines[at], size, scale) for at in places]
            areas = rows.new_tensor([masks.library().area(mask) for mask in target["masks"]])
        target.update(boxes=rows[:, :4].clone(), area=stated_areas.where(stated_areas > 0, areas))
        return ImageFile(target["path"]), turned(target, turn, size)

    def _report_boxes(self, far_edges: Tensor, owners: Tensor, source: object) -> None:
        near, far = self._objects[:, :2], self._objects[:, 2:4]
        if (far > near).any() and (far <= 1.5).all():
            raise UserError(
                f"No box in {source} reaches beyond the first pixel or two. Boxes must be in "
                "pixels, not in fractions of the image."
            )
        faulty = owners[
            ((far <= near) | (near < -_ROUNDING) | (far > far_edges + _ROUNDING)).any(1)
        ]
        if len(faulty):
            log = log_caveat if len(faulty) > _STRAY_SHARE * len(owners) else logger.info
            log(
                f"{source}: {len(faulty)} of {len(owners)} boxes have no area or reach outside "
                f"their image, as in {self.paths[int(faulty[0])]}. Training uses what lies inside, "
                "and scoring takes them as they are."
            )


def class_name(written: object) -> str:
    """Normalise a class name's whitespace and Unicode form, so that it matches across files."""
    return unicodedata.normalize("NFC", " ".join(str(written).split()))


def finite_numbers(values: Iterable[str | float]) -> list[float]:
    """Convert a list in an annotation file to numbers, or raise a ValueError with the reason."""
    if isinstance(values, str | float | int):
        raise ValueError(f"{values!r} stands where a list of numbers belongs")
    numbers = list(map(float, values))
    if not math.isfinite(sum(numbers)):
        raise ValueError("one of its numbers is not finite")
    return numbers


def _check_names(classes: Sequence[str], source: object) -> None:
    if "" in classes:
        raise UserError(f"A class of {source} has no name. Give it one.")
    spellings: dict[str, str] = {}
    for name, count in Counter(classes).items():
        if count > 1:
            raise UserError(
                f"{source} lists the class {name!r} twice. Classes are matched by name, so merge "
                "the two or rename one."
            )
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 1:  # A and a are two classes of handwriting.
            log_caveat(f"{source} has both {other!r} and {name!r}, which count as two classes.")


def _keypoint_names(images: Sequence[Labelled], names: Sequence[str], source: object) -> list[str]:
    found: list[str] = []
    for image in images:
        for count in map(len, image.keypoints.values()):
            found = found or list(names or map(str, range(count // 3)))
            if count != 3 * len(found):
                raise UserError(
                    f"{source}: an object in {image.path} has {count} numbers for its keypoints. "
                    f"Give x, y and visibility for each of {len(found)} keypoints."
                )
    return found


def _turn(image: Labelled, file: ImageFile, exif: Exif, source: object) -> int:
    """The EXIF orientation to apply to an image's objects, or 1 to leave them as they are."""
    turn = file.orientation
    stored = turned_size(file.size, turn)
    possible = {file.size, stored}
    stated = [image.size, *(m["size"] for m in image.masks.values() if isinstance(m, dict))]
    for height, width in filter(None, stated):
        possible &= {(height, width)}
        if not possible:
            raise UserError(
                f"{image.path} is {file.size[1]}×{file.size[0]} pixels, but {source} states "
                f"{width}×{height}, so its objects would not fit. Use the images that were "
                "labelled, or correct the annotations."
            )
    if exif != "auto":
        return turn if exif == "stored" else 1
    if turn in EXIF_TURNS and possible == {file.size, stored}:
        raise UserError(
            f"{image.path} has an EXIF turn, and no size in {source} shows whether it was labelled "
            "as a viewer shows it. If it was, as is usual, give the dataset `exif: upright`, and "
            "otherwise `exif: stored`. `toolkit preview` shows the result."
        )
    return turn if stored in possible else 1

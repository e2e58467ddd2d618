"""The dataset that every reader of annotations returns."""

import collections
import dataclasses
import json
import logging
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data import EXIF_TURNS, ImageFile, PackedStrings, screen_images
from toolkit.utils import CAVEAT, UserError, digest

from .. import masks
from ..geometry import Objects, rescaled, turned, turned_size

logger = logging.getLogger(__name__)

Exif = Literal["auto", "upright", "stored"]

_DECODE_ALL_BELOW = 100 * 2**20  # bytes, which take a few seconds to decode
_END_OF_JPEG = b"\xff\xd9"
_ROUNDING = 1.0  # pixels by which a box may cross the image's edge without being reported
_STRAY_SHARE = 0.01  # Published datasets have a few faulty boxes. More suggest a wrong format.


@dataclasses.dataclass(slots=True)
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
    size: tuple[int, int] | None = None
    objects: list[tuple[float, ...]] = dataclasses.field(default_factory=list)
    masks: dict[int, Any] = dataclasses.field(default_factory=dict)
    keypoints: dict[int, list[float]] = dataclasses.field(default_factory=dict)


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
        source: str | os.PathLike[str],
        category_ids: Mapping[str, int] | None = None,
        relative: bool = False,
        exif: Exif = "auto",
        cfg: CfgNode | None = None,
        keypoint_names: Sequence[str] = (),
    ) -> None:
        self.classes, self.category_ids = list(classes), dict(category_ids or {})
        _check_names(self.classes, source)
        self.keypoint_names = _keypoint_names(images, keypoint_names, source)
        self.keypoint_flip: list[int] = []
        readable = _screen(images, str(source), bool(cfg and cfg.DATASETS.SKIP_UNREADABLE))
        images = [image for image, _, _ in readable]
        turns = [_turn(image, size, turn, exif, source) for image, size, turn in readable]
        sizes = [
            turned_size(size, turn) for (_, size, _), turn in zip(readable, turns, strict=True)
        ]
        self._relative, self.has_masks = relative, any(image.masks for image in images)
        unmasked = (image.path for image in images if len(image.masks) < len(image.objects))
        self.unmasked = next(unmasked, "")
        self.paths = PackedStrings(image.path for image in images)
        self._records = PackedStrings(
            json.dumps([image.image_id, size, turn, image.masks, image.keypoints])
            for image, size, turn in zip(images, sizes, turns, strict=True)
        )
        counts = torch.tensor([len(image.objects) for image in images])
        self._starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        rows = (row for image in images for row in image.objects)
        self._objects = torch.from_numpy(np.fromiter(rows, np.dtype((np.float64, 8))))
        upright = torch.tensor([size for _, size, _ in readable])
        self.aspect_ratios, self.shorter_sides = upright[:, 1] / upright[:, 0], upright.amin(1)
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
        rows = self._objects[self._starts[index] : self._starts[index + 1]]
        image_id, size, turn, outlines, keypoints = json.loads(self._records[index])
        places, scale = [str(row) for row in range(len(rows))], size if self._relative else (1, 1)
        target: Objects = {}
        if self.keypoint_names:
            unseen = [0] * 3 * len(self.keypoint_names)
            points = torch.tensor([keypoints.get(at, unseen) for at in places], dtype=torch.float64)
            target["keypoints"] = points.view(len(rows), len(self.keypoint_names), 3)
            target = rescaled(target, (1, 1), scale)
        areas = (rows[:, 2:4] - rows[:, :2]).clamp(0).prod(1)
        if self.has_masks and len(outlines) == len(rows):
            target["masks"] = [masks.encode(outlines[at], size, scale) for at in places]
            areas = rows.new_tensor([masks.library().area(mask) for mask in target["masks"]])
        target |= {
            "boxes": rows[:, :4].clone(),
            "labels": rows[:, 4].long(),
            "iscrowd": rows[:, 5].bool(),
            "difficult": rows[:, 6].bool(),
            "area": torch.where(rows[:, 7] > 0, rows[:, 7], areas),
            "image_id": image_id,
            "path": self.paths[index],
            "turn": turn,
        }
        return ImageFile(target["path"]), turned(target, turn, size)

    def _report_boxes(self, far_edges: Tensor, owners: Tensor, source: object) -> None:
        near, far = self._objects[:, :2], self._objects[:, 2:4]
        if (far > near).any() and (far <= 1.5).all():
            raise UserError(
                f"No box in {source} reaches beyond the first pixel or two. Boxes must be in "
                "pixels, not in fractions of the image."
            )
        faulty = ((far <= near) | (near < -_ROUNDING) | (far > far_edges + _ROUNDING)).any(1)
        if faulty.any():
            is_common = faulty.sum() > _STRAY_SHARE * len(faulty)
            logger.log(
                logging.WARNING if is_common else logging.INFO,
                "%s: %d of %d boxes have no area or reach outside their image, as in %s. Training "
                "uses what lies inside, and scoring takes them as they are.",
                source,
                faulty.sum(),
                len(faulty),
                self.paths[int(owners[faulty][0])],
                extra=CAVEAT if is_common else None,
            )


def class_name(written: object) -> str:
    """Normalise a class name's whitespace and Unicode form, so that it matches across files."""
    return unicodedata.normalize("NFC", " ".join(str(written).split()))


def _check_names(classes: Sequence[str], source: object) -> None:
    if "" in classes:
        raise UserError(f"A class of {source} has no name. Give it one.")
    for name, count in collections.Counter(classes).items():
        if count > 1:
            raise UserError(
                f"{source} lists the class {name!r} twice. Classes are matched by name, so merge "
                "the two or rename one."
            )
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(name.casefold(), name)
        if other != name and len(name) > 1:  # A and a are two classes of handwriting.
            logger.warning(
                "%s has both %r and %r, which count as two classes.",
                source,
                other,
                name,
                extra=CAVEAT,
            )


def _keypoint_names(images: Sequence[Labelled], names: Sequence[str], source: object) -> list[str]:
    found = [(image, len(points)) for image in images for points in image.keypoints.values()]
    if not found:
        return []
    names = names or [str(number) for number in range(found[0][1] // 3)]
    for image, count in found:
        if count != 3 * len(names):
            raise UserError(
                f"{source}: an object in {image.path} has {count} numbers for its keypoints. Give "
                f"x, y and visibility for each of {len(names)} keypoints."
            )
    return list(names)


def _screen(
    images: Sequence[Labelled], source: str, skip: bool
) -> list[tuple[Labelled, tuple[int, int], int]]:
    """Each readable image with its upright size and its EXIF orientation.

    Decoding all of COCO would take minutes at every start. In a large dataset, a JPEG that has a
    valid header and an end marker is therefore accepted, unless unreadable files are to be skipped.
    """
    if not images:
        raise UserError(f"{source} lists no images.")
    total = sum(os.path.getsize(image.path) for image in images if os.path.exists(image.path))

    def read(index: int) -> tuple[Labelled, tuple[int, int], int]:
        file = ImageFile(images[index].path)
        if skip or total < _DECODE_ALL_BELOW or not file.tobytes().endswith(_END_OF_JPEG):
            file.to_stored(shrink=8)
        return images[index], file.size, file.orientation

    return [entry for entry in screen_images(read, len(images), source, skip) if entry]


def _turn(image: Labelled, upright: Sequence[int], turn: int, exif: Exif, source: object) -> int:
    """The EXIF orientation to apply to an image's objects, or 1 to leave them as they are."""
    frames = {"upright": tuple(upright), "stored": turned_size(upright, turn)}
    stated = [image.size, *(m["size"] for m in image.masks.values() if isinstance(m, dict))]
    for size in filter(None, stated):
        fitting = {name: own for name, own in frames.items() if own == tuple(size)}
        if not fitting:
            raise UserError(
                f"{image.path} is {upright[1]}×{upright[0]} pixels, but {source} states "
                f"{size[1]}×{size[0]}, so its objects would not fit. Use the images that were "
                "labelled, or correct the annotations."
            )
        frames = fitting
    if exif == "auto" and turn in EXIF_TURNS and len(frames) > 1:
        raise UserError(
            f"{image.path} has an EXIF turn, and no size in {source} shows whether it was labelled "
            "as a viewer shows it. If it was, as is usual, give the dataset `exif: upright`, and "
            "otherwise `exif: stored`. `toolkit preview` shows the result."
        )
    is_stored = exif == "stored" or (exif == "auto" and "stored" in frames)
    return turn if is_stored else 1

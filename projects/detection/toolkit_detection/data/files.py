"""The dataset that every reader of annotations returns."""

import collections
import dataclasses
import hashlib
import logging
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data import read_image
from toolkit.utils import CAVEAT, UserError

from .headers import Header, read_headers
from .orientation import swaps_sides, to_upright, turns
from .packing import PackedTexts, starts_of

logger = logging.getLogger(__name__)

Exif = Literal["auto", "upright", "stored"]

_LISTED = 10
_ROUNDING = 1.0  # pixels by which a box may cross the image's edge without being reported
_TAKEN_AS_UPRIGHT = "Their boxes are taken to be on the upright image, though no size proves it."
_TAKEN_AS_STORED = "Their stated size is that of the stored pixels, so their boxes are turned too."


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
            pixels, and 0 means the area of the box.
    """

    path: str
    image_id: int | str
    size: tuple[int, int] | None = None
    objects: list[tuple[float, ...]] = dataclasses.field(default_factory=list)


class BoxFiles(Dataset[tuple[Image.Image, dict[str, Any]]]):
    """A dataset of image files with boxes. Return one from your own reader of annotations.

    Every file is checked when the dataset is built. Boxes that have no area or reach outside their
    image are counted in a warning.

    An item is a pair of the upright PIL image and a dict. The dict has `boxes` (N, 4: left, top,
    right and bottom, in pixels); `labels`, `iscrowd`, `difficult` and `area`, each (N,);
    `image_id`; `path`; and `turn`, the EXIF orientation that was applied to the boxes (1 for none).

    The annotations are held in a few tensors, which loader workers share. Python objects would
    instead be copied into each worker that read them.

    Args:
        images: the image files and their objects.
        classes: the class names, in the order of the labels.
        source: the annotation file or folder, which messages name.
        category_ids: the dataset's own id for each class name, if it has ids.
        relative: whether the boxes are given in fractions of the image's width and height.
        exif: for images with an EXIF orientation, whether the boxes were drawn on the `upright`
            image or on its `stored` pixels. `auto` decides from the stated size. It warns if it
            chooses `stored`, and if the size does not settle the question, when it uses `upright`.
        cfg: the config. If `DATASETS.SKIP_UNREADABLE` is set, missing and broken images are left
            out with a warning.

    Attributes:
        paths: each image's path.
        aspect_ratios: each upright image's width divided by its height.
        shorter_sides: the length of each image's shorter side, in pixels.
        box_counts: the number of boxes of each class, by name.
        fingerprint: a digest of the annotations, by which a resumed run detects changed boxes.

    Raises:
        UserError: if there are no images; if a file is missing, broken or not of its stated size;
            if a class name is empty or repeated; or if all boxes lie within the first pixel or two,
            which suggests fractions in place of pixels.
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
    ) -> None:
        self.classes, self.category_ids = list(classes), dict(category_ids or {})
        _check_names(self.classes, source)
        skip = cfg is not None and cfg.DATASETS.SKIP_UNREADABLE
        images, headers = _readable(images, source, skip)
        self._turns = torch.tensor(_turns(images, headers, exif, source), dtype=torch.uint8)
        self.paths = PackedTexts(image.path for image in images)
        self._ids = PackedTexts(str(image.image_id) for image in images)
        self._id_is_number = torch.tensor([isinstance(image.image_id, int) for image in images])
        self._starts = starts_of(len(image.objects) for image in images)
        rows = (row for image in images for row in image.objects)
        self._objects = torch.from_numpy(np.fromiter(rows, np.dtype((np.float64, 8))))
        sizes = torch.tensor(headers)[:, :2]
        self.aspect_ratios = sizes[:, 1] / sizes[:, 0]
        self.shorter_sides = sizes.amin(1)
        self._place_boxes(sizes, relative)
        self._report_boxes(sizes, source)
        counts = self._objects[:, 4].long().bincount(minlength=len(self.classes))
        self.box_counts = dict(zip(self.classes, counts.tolist(), strict=True))
        content = self._starts.numpy().tobytes() + self._objects.numpy().tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()

    def __len__(self) -> int:
        return len(self._turns)

    def __getitem__(self, index: int) -> tuple[Image.Image, dict[str, Any]]:
        index = range(len(self))[index]
        rows, path, name = self._rows(index), self.paths[index], self._ids[index]
        return read_image(path), {
            "boxes": rows[:, :4].clone(),
            "labels": rows[:, 4].long(),
            "iscrowd": rows[:, 5].bool(),
            "difficult": rows[:, 6].bool(),
            "area": rows[:, 7].clone(),
            "image_id": int(name) if self._id_is_number[index] else name,
            "path": path,
            "turn": int(self._turns[index]),
        }

    def _rows(self, index: int) -> Tensor:
        return self._objects[int(self._starts[index]) : int(self._starts[index + 1])]

    def _place_boxes(self, sizes: Tensor, relative: bool) -> None:
        """Convert the boxes to pixels of the upright image, and fill in missing areas."""
        boxes, areas = self._objects[:, :4], self._objects[:, 7]
        if relative:
            boxes_of_each = self._starts.diff()
            swapped = torch.tensor([swaps_sides(turn) for turn in self._turns.tolist()])
            widths_and_heights = torch.where(swapped[:, None], sizes, sizes.flip(1))
            boxes *= widths_and_heights.repeat(1, 2).repeat_interleave(boxes_of_each, 0)
        for index in (self._turns != 1).nonzero().flatten().tolist():
            own, (height, width) = self._rows(index)[:, :4], sizes[index].tolist()
            own.copy_(to_upright(own, int(self._turns[index]), (height, width)))
        areas.copy_(torch.where(areas > 0, areas, (boxes[:, 2:] - boxes[:, :2]).clamp(0).prod(1)))

    def _report_boxes(self, sizes: Tensor, source: object) -> None:
        owners = torch.arange(len(self)).repeat_interleave(self._starts.diff())
        near, far, limits = self._objects[:, :2], self._objects[:, 2:4], sizes.flip(1)[owners]
        if len(near) and (far > near).any() and (far <= 1.5).all():
            raise UserError(
                f"No box in {source} reaches beyond the first pixel or two. Boxes must be in "
                "pixels, not in fractions of the image."
            )
        empty = (far <= near).any(1)
        outside = ((near >= limits) | (far <= 0)).any(1) & ~empty
        crossing = ((near < -_ROUNDING) | (far > limits + _ROUNDING)).any(1) & ~empty & ~outside
        for found, fault, remedy in (
            (empty, "no area", "leaves them out"),
            (outside, "no part inside the image", "leaves them out"),
            (crossing, "a part outside the image", "cuts them at the edge"),
        ):
            if found.any():
                logger.warning(
                    "%s: %d of %d boxes have %s, as in %s. Training %s, and scoring takes them as "
                    "they are.",
                    *(source, int(found.sum()), len(found), fault),
                    *(self.paths[int(owners[found][0])], remedy),
                    extra=CAVEAT,
                )


def class_name(written: object) -> str:
    """Normalise a class name's whitespace and Unicode form, so that it matches across files."""
    return unicodedata.normalize("NFC", " ".join(str(written).split()))


def _check_names(classes: Sequence[str], source: object) -> None:
    if "" in classes:
        raise UserError(f"A class of {source} has no name. Give it one.")
    if twice := [name for name, count in collections.Counter(classes).items() if count > 1]:
        raise UserError(
            f"{source} lists the class {twice[0]!r} twice. Classes are matched by name, so merge "
            "the two or rename one."
        )
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            logger.warning(
                "%s has both %r and %r, which count as two classes. If they are one, spell them "
                "alike.",
                *(source, other, name),
                extra=CAVEAT,
            )


def _readable(
    images: Sequence[Labelled], source: object, skip: bool
) -> tuple[list[Labelled], list[Header]]:
    if not images:
        raise UserError(f"{source} lists no images.")
    found = read_headers([image.path for image in images], decode_all=skip)
    problems = [entry for entry in found if isinstance(entry, str)]
    listing = "\n".join(problems[:_LISTED])
    if len(problems) == len(images):
        raise UserError(f"No image of {source} can be read. Check their folder.\n{listing}")
    summary = f"{len(problems)} of the {len(images)} images of {source} cannot be read"
    if problems and not skip:
        raise UserError(
            f"{summary}. Replace them, or set DATASETS.SKIP_UNREADABLE true.\n{listing}"
        )
    if problems:
        logger.warning("%s, and are left out.\n%s", summary, listing, extra=CAVEAT)
    if deep := [i.path for i, h in zip(images, found, strict=True) if getattr(h, "is_deep", False)]:
        logger.warning(
            "%s: %d images, such as %s, have more than 8 bits a channel. Detection reads them as a "
            "viewer shows them, so faint detail is lost. If they look dark in `toolkit preview`, "
            "convert them to 8 bits with a range of your choice.",
            *(source, len(deep), deep[0]),
            extra=CAVEAT,
        )
    kept = [image for image, entry in zip(images, found, strict=True) if isinstance(entry, Header)]
    return kept, [entry for entry in found if isinstance(entry, Header)]


def _turns(
    images: Sequence[Labelled], headers: Sequence[Header], exif: Exif, source: object
) -> list[int]:
    """For each image, the EXIF orientation to apply to its boxes, or 1 to leave them unchanged."""
    found, doubtful, inferred = [], [], []
    for image, (height, width, orientation, _) in zip(images, headers, strict=True):
        upright = height, width
        stored = (width, height) if swaps_sides(orientation) else upright
        if image.size not in (None, upright, stored):
            raise UserError(
                f"{image.path} is {width}×{height} pixels, but {source} states "
                f"{image.size[1]}×{image.size[0]}, so the boxes would not fit. Use the images that "
                "were labelled, or correct the annotations."
            )
        on_stored = exif == "stored"
        if exif == "auto" and turns(orientation):
            if image.size is None or stored == upright:
                doubtful.append(image.path)
            elif on_stored := image.size == stored:
                inferred.append(image.path)
        found.append(orientation if on_stored else 1)
    for paths, verdict in (doubtful, _TAKEN_AS_UPRIGHT), (inferred, _TAKEN_AS_STORED):
        if paths:
            logger.warning(
                "%s: %d images have an EXIF turn, such as %s. %s Look at `toolkit preview`, and "
                "give the dataset `exif: upright` or `exif: stored`.",
                *(source, len(paths), paths[0], verdict),
                extra=CAVEAT,
            )
    return found

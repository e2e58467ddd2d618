"""YOLO's text labels: a file for each image, with a line for each object."""

import logging
from collections.abc import Sequence
from pathlib import Path

import yaml

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY
from toolkit.utils import CAVEAT, UserError, file_io

from .files import BoxFiles, Exif, Labelled, class_name
from .folders import child, files_by_name, images_by_name, require_folder

logger = logging.getLogger(__name__)

_MAX_BYTES = 16 * 2**20
_NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names")
_SURELY_PIXELS = 2.0


@DATASET_REGISTRY.register()
def yolo_folder(
    root: Path,
    split: str = "",
    classes: Sequence[str] = (),
    exif: Exif = "auto",
    cfg: CfgNode | None = None,
) -> BoxFiles:
    """Reads images and boxes from a folder of YOLO text labels.

    The images are in `root/images/<split>` or `root/<split>/images`, and the text files are at the
    same path with `labels` in place of `images`. If there is no such `images` or `labels` folder,
    the text files must lie beside their images.

    Each line holds a class number, followed by either the box's centre x, centre y, width and
    height, or the points of an outline, whose bounding box is used. Coordinates are fractions of
    the image's width and height. An image without a text file has no objects. An image's id is its
    name without the extension.

    Args:
        root: the dataset's folder.
        split: the name of the subfolder to read, or empty if there are no splits.
        classes: the name of each class number. By default the names are read from `data.yaml`,
            `data.yml`, `dataset.yaml`, `classes.txt` or `obj.names`.
        exif: for images with an EXIF orientation, whether the boxes were drawn on the `upright`
            image or on its `stored` pixels. `auto` uses `upright` and warns, since YOLO labels
            state no image size.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.

    Returns:
        A dataset of upright images and their boxes, as `BoxFiles` describes.

    Raises:
        UserError: if the folders or the class names cannot be found, no image has a text file, a
            line is invalid, or an image fails the checks of `BoxFiles`.
    """
    require_folder(root := Path(root))
    image_folder, label_folder = _folders(root, split)
    written = dict(enumerate(classes)) or _read_names([label_folder, label_folder.parent, root])
    names = {number: class_name(name) for number, name in written.items()}
    pictures, texts = images_by_name(image_folder), files_by_name(label_folder, ".txt")
    unlabelled = [path for name, path in pictures.items() if name not in texts]
    orphans = [path for name, path in texts.items() if name not in pictures and name != "classes"]
    if pictures and len(unlabelled) == len(pictures):
        raise UserError(
            f"No image in {image_folder} has a text file of its name in {label_folder}."
        )
    for paths, fault in (
        (unlabelled, "images have no text file, and are taken to show no object"),
        (orphans, "text files have no image, and are left out"),
    ):
        if paths:
            logger.warning("%d %s, such as %s.", len(paths), fault, paths[0], extra=CAVEAT)
    labels = {number: label for label, number in enumerate(names)}
    images = [
        Labelled(path, name, None, _read_objects(texts[name], labels) if name in texts else [])
        for name, path in pictures.items()
    ]
    ids = {name: number for number, name in names.items()}
    return BoxFiles(images, list(names.values()), image_folder, ids, True, exif, cfg)


def _folders(root: Path, split: str) -> tuple[Path, Path]:
    below = [split] if split else []
    layouts = [
        (child(root, "images", *below), child(root, "labels", *below)),
        (child(root, *below, "images"), child(root, *below, "labels")),
        (child(root, *below), child(root, *below)),
    ]
    for images, labels in layouts:
        if images.is_dir():
            return images, labels if labels.is_dir() else images
    raise UserError(f"There is neither {layouts[0][0]} nor {layouts[1][0]}. Check the split.")


def _read_names(folders: Sequence[Path]) -> dict[int, str]:
    candidates = (child(folder, name) for folder in folders for name in _NAME_FILES)
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise UserError(
            f"{folders[-1]} has none of {', '.join(_NAME_FILES)} to name its classes. Give "
            "yolo_folder `classes`."
        )
    text = file_io.read_text(path, _MAX_BYTES)
    if path.suffix.lower() in (".txt", ".names"):
        lines = [line.strip() for line in text.rstrip().splitlines()]
        if "" in lines:
            raise UserError(
                f"Line {lines.index('') + 1} of {path} is blank, so the numbers of the classes "
                "after it are unclear. Remove the line, or write a name there."
            )
        return dict(enumerate(lines))
    try:
        # The base loader leaves every value as text, so that a class may be called `no`.
        content = yaml.load(text, yaml.BaseLoader)
        if "kpt_shape" in content:
            raise UserError(f"{path} describes keypoints. Export the labels as boxes alone.")
        listed = content["names"]
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        return dict(sorted((int(number), name.strip()) for number, name in pairs))
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError, RecursionError):
        raise UserError(f"{path} must be YAML with `names`, the list of the classes.") from None


def _read_objects(path: str, labels: dict[int, int]) -> list[tuple[float, ...]]:
    objects: list[tuple[float, ...]] = []
    for number, line in enumerate(file_io.read_text(path, _MAX_BYTES).splitlines(), 1):
        if not line.strip():
            continue
        try:
            kind, *values = map(float, line.split())
            if kind not in labels:
                raise ValueError(f"there is no class {kind:g} among the {len(labels)} names")
            objects.append((*_corners(values), labels[int(kind)], 0, 0, 0))
        except ValueError as error:
            raise UserError(
                f"{path}, line {number}: {error}. A line is `class x y width height`, with spaces "
                "between, in fractions of the image."
            ) from None
    return objects


def _corners(values: list[float]) -> tuple[float, ...]:
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(values) + 1} numbers")
    if not all(abs(value) < _SURELY_PIXELS for value in values):
        raise ValueError("its numbers are not between 0 and 1")
    if len(values) == 4:
        x, y, width, height = values
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])

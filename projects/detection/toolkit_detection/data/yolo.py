"""YOLO's text labels: a file for each image, with a line for each object."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import yaml

from toolkit.config import CfgNode
from toolkit.data import (
    DATASET_REGISTRY,
    files_by_stem,
    find_files,
    find_folder,
    find_images,
    pair_by_stem,
)
from toolkit.utils import Settings, UserError, file_io, logger

from .files import BoxFiles, Exif, Labelled, class_name

_SETTINGS_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels")
_SURELY_PIXELS = 2.0


@DATASET_REGISTRY.register()
def yolo_folder(
    root: Path,
    split: str = "",
    classes: Sequence[str] = (),
    exif: Exif = "auto",
    cfg: CfgNode | None = None,
    kpt_shape: Sequence[int] | None = None,
) -> BoxFiles:
    """Reads images with their boxes, outlines or poses from a folder of YOLO text labels.

    The images are in `root/images/<split>` or `root/<split>/images`, and the text files are at the
    same path with `labels` in place of `images`. If there is no such `images` or `labels` folder,
    the text files must lie beside their images.

    Each line holds a class number, followed by the box's centre x, centre y, width and height, by
    that box and its keypoints, or by the points of an outline. Coordinates are fractions of the
    image's width and height. An image without a text file has no objects. An image's id is its name
    without the extension.

    Args:
        root: the dataset's folder.
        split: the name of the subfolder to read, or empty if there are no splits.
        classes: the name of each class number. By default the names are read from `data.yaml`,
            `data.yml`, `dataset.yaml`, `classes.txt`, `obj.names` or `_darknet.labels`.
        exif: for images with an EXIF orientation, whether the objects were drawn on the `upright`
            image or on its `stored` pixels. It is needed if there are such images, since YOLO
            labels state no size.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.
        kpt_shape: the number of keypoints and 2 or 3 numbers for each, or `[]` if long lines are
            outlines. By default it is read from the YAML file, as `flip_idx` is.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if the folders or the class names cannot be found, no image has a text file, a
            line is invalid or ambiguous, or an image fails the checks of `BoxFiles`.
    """
    image_folder, label_folder = _folders(root, split)
    places = [label_folder, label_folder.parent, Path(root)]
    settings = _read_settings(places)
    written = dict(enumerate(classes)) or settings.get("names") or _read_names(places)
    names = {number: class_name(name) for number, name in written.items()}
    kpt_shape = settings.get("kpt_shape") if kpt_shape is None else kpt_shape
    paths = find_images(image_folder)
    texts = find_files(label_folder, [".txt"])
    paired = pair_by_stem(paths, image_folder, texts, label_folder)
    if not paired:
        raise UserError(
            f"No image in {image_folder} has a text file of its name in {label_folder}."
        )
    if empty := len(paths) - len(paired):
        logger.info(f"{empty} images in {image_folder} have no text file, and so no object.")
    images = [Labelled(path, name) for name, path in files_by_stem(paths, image_folder).items()]
    for image in images:
        if image.path in paired:
            _read_objects(image, paired[image.path], list(names), kpt_shape)
    outlines = [outline for image in images for (outline,) in image.masks.values()]
    if kpt_shape is None and len(set(map(len, outlines))) == 1 and all(map(_may_be_pose, outlines)):
        raise UserError(
            f"The long lines in {label_folder} may be outlines or poses. Give yolo_folder "
            "`kpt_shape: []` for outlines, or a shape such as `kpt_shape: [17, 3]` for poses."
        )
    for name, path in files_by_stem(set(texts) - set(paired.values()), label_folder).items():
        # Labels without their image are reported as any missing image is. Other notes are not.
        words = file_io.read_text(path).partition("\n")[0].split()
        if len(words) > 4 and words[0].isdecimal():
            images.append(Labelled(f"{image_folder / name}.*", name))
    ids = {name: number for number, name in names.items()}
    dataset = BoxFiles(images, list(names.values()), image_folder, ids, True, exif, cfg)
    dataset.keypoint_flip = settings.get("flip_idx", [])
    return dataset


def _folders(root: Path, split: str) -> tuple[Path, Path]:
    """The folders of the images and of the labels."""
    for before, after in ("", split), (split, ""):
        images, labels = (find_folder(root, before, kind, after) for kind in ("images", "labels"))
        if images.is_dir():
            return images, labels if labels.is_dir() else images
    return find_folder(root, split), find_folder(root, split)


def _existing(folders: Sequence[Path], names: Sequence[str]) -> Iterator[Path]:
    return filter(Path.is_file, (find_folder(folder, name) for folder in folders for name in names))


def _read_settings(folders: Sequence[Path]) -> Settings:
    """The `names`, `kpt_shape` and `flip_idx` of the YAML file, or nothing if there is none."""
    for path in _existing(folders, _SETTINGS_FILES):
        try:
            # The base loader leaves every value as text, so that a class may be called `no`.
            content = yaml.load(file_io.read_text(path), yaml.BaseLoader)
            listed = content.get("names", [])
            pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
            names = dict(sorted((int(number), name.strip()) for number, name in pairs))
            lists = {key: list(map(int, content.get(key, ()))) for key in ("kpt_shape", "flip_idx")}
            return {"names": names, **lists}
        except (yaml.YAMLError, TypeError, ValueError, AttributeError, RecursionError):
            raise UserError(f"{path} must be YAML with `names`, the list of the classes.") from None
    return {}


def _read_names(folders: Sequence[Path]) -> dict[int, str]:
    for path in _existing(folders, _NAME_FILES):
        lines = [line.strip() for line in file_io.read_text(path).rstrip().splitlines()]
        if "" in lines:
            raise UserError(
                f"Line {lines.index('') + 1} of {path} is blank, so the numbers of the classes "
                "after it are unclear. Remove the line, or write a name there."
            )
        return dict(enumerate(lines))
    raise UserError(
        f"{folders[-1]} has none of {', '.join(_SETTINGS_FILES + _NAME_FILES)} to name its "
        "classes. Give yolo_folder `classes`, or as `root` the folder with that file, and `split`."
    )


def _read_objects(
    image: Labelled, path: str, numbers: list[float], kpt_shape: Sequence[int] | None
) -> None:
    for line_number, line in enumerate(file_io.read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            kind, *values = map(float, line.split())
            if kind not in numbers:
                raise ValueError(f"there is no class {kind:g} among the {len(numbers)} names")
            place = len(image.objects)
            count = len(values)
            if count < 4 or (count != 4 + np.prod(kpt_shape) if kpt_shape else count % 2):
                raise ValueError(f"it has {count + 1} numbers")
            if kpt_shape:
                points = np.reshape(values[4:], kpt_shape)
                # Without visibilities, a point that was not labelled is at (0, 0) or before it.
                seen = points[:, 2] if kpt_shape[1] == 3 else 2 * (points > 0).any(1)
                image.keypoints[place] = np.c_[points[:, :2], seen].ravel().tolist()
                values[4:] = points[:, :2].flat
            if not all(abs(value) < _SURELY_PIXELS for value in values):
                raise ValueError("its numbers are not between 0 and 1")
            if kpt_shape or count == 4:
                x, y, width, height = values[:4]
                box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            else:
                image.masks[place] = [values]
                xs, ys = values[::2], values[1::2]
                box = min(xs), min(ys), max(xs), max(ys)
            image.objects.append((*box, numbers.index(kind), 0, 0, 0))
        except ValueError as error:
            raise UserError(
                f"{path}, line {line_number}: {error}. A line is `class x y width height` or "
                "`class x y x y x y ...`, with spaces between, in fractions of the image. Poses "
                "need `kpt_shape`."
            ) from None


def _may_be_pose(values: list[float]) -> bool:
    """Whether an outline could be a box, followed by points in it or with visibilities."""
    centre, size, *points = np.reshape(values, (-1, 2))
    are_in_box = all(
        (abs(point - centre) <= 0.6 * size).all() or not point.any() for point in points
    )
    return are_in_box or (len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2})

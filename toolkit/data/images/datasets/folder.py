"""Folders of images: one subfolder per class, or a flat folder without labels."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from toolkit.data.images.decoding import ARRAY_EXTENSION, IMAGE_EXTENSIONS
from toolkit.utils import UserError, file_io

from .base import ImageFiles, PathList

logger = logging.getLogger(__name__)

_HIDDEN = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def class_name(text: str) -> str:
    """Normalise `text` to Unicode NFC, because macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


def find_images(folder: str | os.PathLike[str]) -> list[str]:
    """List the image files in a folder and all its subfolders.

    Hidden files and folders are skipped. A `.npy` file counts as an image only if there are no
    picture files in the same folder.

    Args:
        folder: the folder to search.

    Returns:
        The paths, each beginning with `folder`. A folder's own files come first and then its
        subfolders, both sorted by name.

    Raises:
        UserError: if a folder cannot be listed.
    """
    ignored: Counter[str] = Counter()
    paths = list(_walk(os.fspath(folder), ignored))
    if count := ignored[ARRAY_EXTENSION]:
        logger.warning("%s: ignoring %d .npy files that lie beside pictures.", folder, count)
    return paths


def named_images(inputs: Iterable[str]) -> list[tuple[str, str]]:
    """List the images among some files and folders, each with a name for its results.

    Args:
        inputs: paths of image files, and of folders to search as `find_images` does.

    Returns:
        A pair of path and name for each image. The name is the image's path relative to the input
        folder, or the file's own name if the input was a file.

    Raises:
        UserError: if an input does not exist, or is a folder without images.
    """
    images = []
    for name in inputs:
        path = file_io.local_path(name)
        if not path.exists():
            raise UserError(f"There is no file or folder {name}.")
        if not path.is_dir():
            images.append((str(path), path.name))
        elif found := find_images(path):
            images += [(each, os.path.relpath(each, path)) for each in found]
        else:
            raise UserError(f"There are no images in {name} or its subfolders.")
    return images


def read_folder(folder: str | os.PathLike[str]) -> ImageFiles:
    """List `folder/<class>/**/<image>`, with the classes sorted, or else `folder/<image>`."""
    root = os.path.abspath(folder)
    ignored: Counter[str] = Counter()
    paths, counts = PathList(), dict[str, int]()
    subfolders, files = _list(root)
    for name in subfolders:
        before = len(paths)
        for path in _walk(os.path.join(root, name), ignored, (os.path.realpath(root),)):
            paths.append(path)
        if len(paths) == before:
            logger.warning("%s has no images, so it is not a class.", os.path.join(root, name))
        else:
            counts[class_name(name)] = counts.get(class_name(name), 0) + len(paths) - before
    loose = PathList(_images_among(root, files, ignored))
    _check_layout(root, list(counts), len(loose), ignored)
    if not counts:
        return ImageFiles(loose)
    return ImageFiles(paths, np.repeat(np.arange(len(counts)), list(counts.values())), list(counts))


def _check_layout(root: str, classes: list[str], loose: int, ignored: Counter[str]) -> None:
    others = ", ".join(f"{count} {suffix}" for suffix, count in ignored.most_common(5))
    if not classes and not loose:
        raise UserError(
            f"{root} has no images{f' (only {others})' if others else ''}. "
            f"These are read: {' '.join(IMAGE_EXTENSIONS)} {ARRAY_EXTENSION}."
        )
    if len(classes) > 1 and {name.lower() for name in classes} <= _SPLITS:
        raise UserError(
            f"{root} holds the splits {', '.join(classes)}, not classes. "
            f"Name one of them, such as {os.path.join(root, classes[0])}."
        )
    if classes and loose:
        logger.warning("%s: ignoring %d images that are in no class folder.", root, loose)
    if ignored:
        logger.warning("%s: ignoring files of other types: %s.", root, others)


def _list(folder: str) -> tuple[list[str], list[str]]:
    """The subfolders and files that are not hidden, in the same order on every file system."""
    subfolders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(_HIDDEN):
                    (subfolders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(subfolders, key=class_name), sorted(files, key=class_name)


def _walk(folder: str, ignored: Counter[str], parents: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in parents:  # A symbolic link leads back to a parent folder.
        return
    subfolders, files = _list(folder)
    yield from _images_among(folder, files, ignored)
    for name in subfolders:
        yield from _walk(os.path.join(folder, name), ignored, (*parents, real))


def _images_among(folder: str, files: list[str], ignored: Counter[str]) -> Iterator[str]:
    # Arrays in a folder with pictures are more often features or masks than further images.
    has_pictures = any(name.lower().endswith(IMAGE_EXTENSIONS) for name in files)
    for name in files:
        if name.lower().endswith(IMAGE_EXTENSIONS if has_pictures else ARRAY_EXTENSION):
            yield os.path.join(folder, name)
        else:
            ignored[os.path.splitext(name)[1].lower() or "without extension"] += 1

"""Folders of images: one subfolder per class, or a flat folder without labels."""

import os
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from toolkit.data.files import SPLIT_FOLDERS, composed, walk
from toolkit.utils import StrPath, UserError, file_io

from ..decoding import ARRAY_EXTENSION, FILE_EXTENSIONS, IMAGE_EXTENSIONS
from .base import ImageFiles

# Formats of images are too many to list, so the files that are known to be something else are
# listed instead. Any other file counts as an image, and is then either read or refused.
_NOTES = re.compile(
    r"(readme|licen[cs]e|copying)\b.*|.*\.(txt|md|rst|html|log|csv|tsv|jsonl?|xml|ya?ml|toml|ini"
    r"|cfg|labels|names|data|cache|db|py|sh|ipynb|bib|md5|sha256)",
    re.IGNORECASE,
)
# In a class's folder these may be its samples, so there they are refused and not skipped.
_OTHER_DATA = re.compile(
    r".*\.(pdf|docx|xlsx|zip|tar|t?gz|7z|rar|parquet|pth?|pkl|onnx|safetensors|mp[34]|mov|avi|wav)",
    re.IGNORECASE,
)
# What published datasets add to a split's name, as in `train2017`, `test_set` and `seg_train`.
_AROUND_SPLIT = re.compile(r"^(seg|images?)_|[ _-]?(set|data|images|\d+)$")


def find_images(folder: StrPath) -> list[str]:
    """List the image files in a folder and all its subfolders.

    Hidden files, notes, annotations and archives are skipped, and so is a file of another type that
    is named after a picture beside it. Every other file is listed, so that an image in a format
    that cannot be read is refused when it is opened, and not silently left out.

    Args:
        folder: the folder to search.

    Returns:
        The paths, in the order of `find_files`.

    Raises:
        UserError: if a folder cannot be listed, or mixes pictures with unrelated `.npy` arrays.
    """
    return [path for parent, names in walk(os.fspath(folder)) for path in _images(parent, names)]


def _images(folder: str, names: list[str], is_class: bool = False) -> list[str]:
    pictures = {os.path.splitext(name)[0] for name in names if _is_picture(name)}
    paths = []
    for name in names:
        path = os.path.join(folder, name)
        if not _is_picture(name):
            is_companion = pictures & {os.path.splitext(name)[0], name.partition(".")[0]}
            is_other = _NOTES.fullmatch(name) or (_OTHER_DATA.fullmatch(name) and not is_class)
            if is_companion or is_other:
                continue
            if pictures and name.lower().endswith(ARRAY_EXTENSION):
                raise UserError(
                    f"{path} lies among pictures, so it may be an image or something else, such as "
                    "a mask. Move the arrays out of that folder, or list the images in a CSV file."
                )
        paths.append(path)
    return paths


def _is_picture(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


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
            continue
        found = find_images(path)
        if not found:
            raise UserError(f"There are no images in {name} or its subfolders.")
        images += [(each, os.path.relpath(each, path)) for each in found]
    return images


def read_folder(folder: StrPath) -> ImageFiles:
    """List `folder/<class>/**/<image>`, with the classes sorted, or else `folder/<image>`."""
    root = os.path.abspath(folder)
    paths: list[str] = []
    counts: Counter[str] = Counter()  # The root's own files are counted under ".".
    for parent, names in walk(root):
        found = _images(parent, names, is_class=parent != root)
        if found:
            paths += found
            counts[composed(os.path.relpath(parent, root).partition(os.sep)[0])] += len(found)
    if not counts:
        raise UserError(f"{root} has no images. These are read: {' '.join(FILE_EXTENSIONS)}")
    if list(counts) == ["."]:
        return ImageFiles(paths)
    cures = [
        f"DATASETS.{key} {os.path.join(root, name)}"
        for key, usual in SPLIT_FOLDERS.items()
        for name in counts
        if _AROUND_SPLIT.sub("", name.lower()) in usual
    ]
    if len(cures) > 1:
        raise UserError(f"{root} holds splits, not classes. Set {' '.join(cures)}")
    if counts["."]:
        raise UserError(
            f"{root} has class folders, and {counts['.']} file(s) that are in none of them, such "
            f"as {paths[0]}. Move those into their classes' folders, or elsewhere."
        )
    return ImageFiles(paths, np.repeat(np.arange(len(counts)), list(counts.values())), list(counts))

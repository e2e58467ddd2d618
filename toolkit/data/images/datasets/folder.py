"""Folders of images: one subfolder per class, or a flat folder without labels."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from toolkit.data.files import SPLIT_FOLDERS, StrPath, walk
from toolkit.data.files import composed as class_name
from toolkit.data.images.decoding import ARRAY_EXTENSION, FILE_EXTENSIONS, IMAGE_EXTENSIONS
from toolkit.utils import UserError, file_io

from .base import ImageFiles

# Formats of images are too many to list, so the files that are known to be something else are
# listed instead. Any other file counts as an image, and is then either read or refused.
_NOTES = {
    *(".txt", ".md", ".rst", ".html", ".log", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml"),
    *(".yml", ".toml", ".ini", ".cfg", ".labels", ".names", ".data", ".cache", ".py", ".sh"),
    *(".ipynb", ".bib", ".md5", ".sha256", "readme", "license", "licence", "copying"),
}
_OTHER_DATA = {
    *(".pdf", ".docx", ".xlsx", ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".db", ".parquet"),
    *(".pt", ".pth", ".pkl", ".onnx", ".safetensors", ".mp4", ".mov", ".avi", ".mp3", ".wav"),
}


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


def _kind(name: str) -> str:
    """A file's suffix in lower case, or its whole name if it has none."""
    return (os.path.splitext(name)[1] or name).lower()


def _images(folder: str, names: list[str]) -> list[str]:
    pictures = {os.path.splitext(name)[0] for name in names if _kind(name) in IMAGE_EXTENSIONS}
    paths = []
    for name in names:
        kind, path = _kind(name), os.path.join(folder, name)
        if kind in _NOTES or kind in _OTHER_DATA:
            continue
        if kind not in IMAGE_EXTENSIONS and pictures & {Path(name).stem, name.partition(".")[0]}:
            continue
        if kind == ARRAY_EXTENSION and pictures:
            raise UserError(
                f"{path} lies among pictures, so it may be an image or something else, such as a "
                "mask. Move the arrays out of that folder, or list the images in a CSV file."
            )
        paths.append(path)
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


def read_folder(folder: StrPath) -> ImageFiles:
    """List `folder/<class>/**/<image>`, with the classes sorted, or else `folder/<image>`."""
    root = os.path.abspath(folder)
    paths: list[str] = []
    # Both are keyed by the name of the subfolder, which is "." for the root's own files.
    counts: Counter[str] = Counter()
    other_data: dict[str, str] = {}
    for parent, names in walk(root):
        subfolder = class_name(os.path.relpath(parent, root).partition(os.sep)[0])
        if found := _images(parent, names):
            paths += found
            counts[subfolder] += len(found)
        for name in names:
            if _kind(name) in _OTHER_DATA:
                other_data[subfolder] = os.path.join(parent, name)
    formats = " ".join(FILE_EXTENSIONS)
    if not counts:
        raise UserError(f"{root} has no images. These are read: {formats}")
    if list(counts) == ["."]:
        return ImageFiles(paths)
    _refuse_splits(root, list(counts))
    if counts["."]:
        raise UserError(
            f"{root} has class folders, and {counts['.']} file(s) that are in none of them, such "
            f"as {paths[0]}. Move those into their classes' folders, or elsewhere."
        )
    for subfolder, path in other_data.items():
        if subfolder != "." and subfolder not in counts:
            raise UserError(
                f"The class {subfolder} has no images, only files such as {path}. Move the folder "
                f"away, or unpack or convert its files to one of these: {formats}"
            )
    return ImageFiles(paths, np.repeat(np.arange(len(counts)), list(counts.values())), list(counts))


def _refuse_splits(root: str, subfolders: list[str]) -> None:
    cures = [
        f"DATASETS.{key} {os.path.join(root, name)}"
        for key, usual in SPLIT_FOLDERS.items()
        for name in subfolders
        if name.lower() in usual
    ]
    if len(cures) > 1:
        raise UserError(f"{root} holds splits, not classes. Set {' '.join(cures)}")

"""Finding the files of a dataset whose annotations are named after its images."""

import os
from collections.abc import Iterable
from pathlib import Path

from toolkit.data import find_images
from toolkit.utils import UserError, did_you_mean


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        siblings = os.listdir(folder.parent) if folder.parent.is_dir() else []
        hint = did_you_mean(folder.name, siblings, list_up_to=0)
        raise UserError(f"There is no folder {folder}. {hint}".rstrip())


def child(folder: Path, *names: str) -> Path:
    """The path of `names` below `folder`, matching existing entries without regard to case."""
    for name in names:
        present = sorted(os.listdir(folder)) if folder.is_dir() else []
        alike = [entry for entry in present if entry.casefold() == name.casefold()]
        folder /= name if name in alike or not alike else alike[0]
    return folder


def images_by_name(folder: Path) -> dict[str, str]:
    """The images below `folder`, by their relative path without its extension."""
    require_folder(folder)
    return _by_name(find_images(folder), folder)


def files_by_name(folder: Path, extension: str) -> dict[str, str]:
    """Like `images_by_name`, for the files with this extension. Hidden files are left out."""
    require_folder(folder)
    paths = [
        os.path.join(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.lower().endswith(extension)
    ]
    hidden = (".", "__MACOSX")
    shown = (
        path
        for path in sorted(paths)
        if not any(part.startswith(hidden) for part in os.path.relpath(path, folder).split(os.sep))
    )
    return _by_name(shown, folder)


def _by_name(paths: Iterable[str], folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in paths:
        name = os.path.splitext(os.path.relpath(path, folder))[0].replace(os.sep, "/")
        if found.setdefault(name, path) != path:
            raise UserError(f"{found[name]} and {path} have one name. Rename or remove one.")
    return found

"""Finding the image file that a cell of a CSV file refers to."""

import contextlib
import functools
import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from toolkit.data.images.decoding import ARRAY_EXTENSION, FILE_EXTENSIONS
from toolkit.utils import UserError

logger = logging.getLogger(__name__)


class Locator:
    """Turns the cells of a CSV file's path column into the paths of image files.

    A cell may be a path, or an id without an extension. It may use another operating system's path
    separators or encoding of accents.

    Relative paths start at `images` if that is given, and otherwise at the CSV file's folder. If
    the first row's image is not in the CSV file's folder, the usual image folders beside the file
    are searched, and the one that has the image is used for all rows.

    Args:
        also: one more folder to include in that search, such as that of the training images.
    """

    def __init__(self, manifest: str, images: Path | None, also: Path | None, key: str) -> None:
        self._key, beside = key, Path(manifest).parent
        if images is not None and not images.is_dir():
            raise UserError(f"{key}.ARGS.images: there is no folder {images}.")
        stem = Path(manifest).stem
        bare = stem.lower().replace("labels", "").strip("_- ")
        names = stem, bare, f"{bare}_images", f"images/{bare}", "images"
        self._folder = os.fspath(images or beside)
        usual = [beside / name for name in names] + [also or beside]
        self._others = [] if images else usual
        self._extensions = functools.lru_cache(maxsize=1024)(_extensions_in)

    def __call__(self, where: str, written: str, allow_missing: bool) -> str:
        found = self._matches(self._folder, written)
        if not found and self._others:
            found = self._look_elsewhere(where, written)
        if len(found) > 1:
            raise UserError(
                f"{where}: {written!r} could mean {found[0]} or {found[1]}. Add the extension."
            )
        if found:
            self._others = []
            return found[0]
        path = next(_spellings(self._folder, written))
        if allow_missing:
            return path
        raise UserError(
            f"{where}: there is no file {path}, with or without an image extension. If the images "
            f"are in another folder, set {self._key}.ARGS.images to it. Otherwise correct the row, "
            "or set DATASETS.SKIP_UNREADABLE true."
        )

    def _look_elsewhere(self, where: str, written: str) -> list[str]:
        folders = dict.fromkeys(map(os.path.abspath, self._others))
        hits = [folder for folder in folders if self._matches(folder, written)]
        if len(hits) > 1:
            raise UserError(
                f"{where}: {written!r} is in {' and in '.join(hits)}. "
                f"Set {self._key}.ARGS.images to the folder that is meant."
            )
        if hits:
            self._folder = hits[0]
            logger.info("%s: the images are taken from %s.", self._key, self._folder)
        return self._matches(self._folder, written)

    def _matches(self, folder: str, written: str) -> list[str]:
        for path in _spellings(folder, written):
            if os.path.isfile(path):
                return [path]
            tried = (path + extension for extension in self._extensions(os.path.dirname(path)))
            found = list(filter(os.path.isfile, tried))
            if found:
                pictures = [each for each in found if not each.endswith(ARRAY_EXTENSION)]
                return pictures or found
        return []


def _spellings(folder: str, written: str) -> Iterator[str]:
    slashed = written.replace("\\", "/")
    accents = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for text in dict.fromkeys([written, slashed, *accents]):
        # Going through UTF-8 bytes makes a name with accents work in any locale.
        yield os.path.join(folder, os.path.expanduser(os.fsdecode(text.encode())))


def _extensions_in(folder: str) -> list[str]:
    """The image extensions that occur in `folder`, as they are spelt there."""
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        suffixes = {os.path.splitext(entry.name)[1] for entry in entries}
        return sorted(suffix for suffix in suffixes if suffix.lower() in FILE_EXTENSIONS)
    return []

"""Finding a dataset's files, and pairing those that are named after each other."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from toolkit.utils import StrPath, UserError, did_you_mean

#: The usual names of each split's folder, by the key of `DATASETS` that takes it.
SPLIT_FOLDERS = {
    "TRAIN": ("train", "training"),
    "VAL": ("val", "valid", "validation"),
    "TEST": ("test", "testing"),
}

_HIDDEN = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def composed(text: str) -> str:
    """Normalise `text` to Unicode NFC, because macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


def _folded(name: str) -> str:
    return composed(name).casefold()


def find_files(folder: StrPath, suffixes: Sequence[str] | None = None) -> list[str]:
    """List the files in a folder and all its subfolders, in the same order on every machine.

    Hidden files and folders are skipped. Symbolic links are followed.

    Args:
        folder: the folder to search.
        suffixes: the endings to look for, such as `[".txt"]`, which match in any letter case. None
            lists every file.

    Returns:
        The paths, each beginning with `folder`. A folder's own files come first and then its
        subfolders, both sorted by name.

    Raises:
        UserError: if a folder does not exist or cannot be listed.
    """
    endings = "" if suffixes is None else tuple(map(str.lower, suffixes))
    return [
        os.path.join(parent, name)
        for parent, names in walk(os.fspath(folder))
        for name in names
        if name.lower().endswith(endings)
    ]


def walk(folder: str, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """Yield `folder` and each folder below it with its files' names, in `find_files`' order."""
    real = os.path.realpath(folder)
    if real in parents:  # A symbolic link leads back to a parent folder.
        return
    try:
        are_folders = {entry.name: entry.is_dir() for entry in os.scandir(folder)}
    except FileNotFoundError:
        raise UserError(f"There is no folder {folder}. {similar(Path(folder))}".rstrip()) from None
    except OSError as error:
        raise UserError(f"Cannot list the folder {folder}: {error.strerror}.") from None
    names = sorted((name for name in are_folders if not name.startswith(_HIDDEN)), key=composed)
    yield folder, [name for name in names if not are_folders[name]]
    for name in filter(are_folders.get, names):
        yield from walk(os.path.join(folder, name), (*parents, real))


def _entries(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def similar(missing: Path) -> str:
    """Suggest a neighbour of a path that does not exist. The result may be empty."""
    return did_you_mean(missing.name, _entries(missing.parent), list_up_to=0)


def find_folder(root: StrPath, *names: str) -> Path:
    """Find a folder or a file below `root`, however its dataset spells the names.

    A name that does not exist as it is given matches in any letter case, and the name of a split
    matches its other usual names, so that `val` finds `valid`.

    Args:
        root: the folder to start from.
        *names: the name at each level below `root`.

    Returns:
        The path, which need not exist.
    """
    path = Path(root)
    for name in names:
        usual = (each for each in SPLIT_FOLDERS.values() if _folded(name) in each)
        spellings = next(usual, (_folded(name),))
        if not (path / name).exists():
            name = next((each for each in _entries(path) if _folded(each) in spellings), name)
        path /= name
    return path


def files_by_stem(paths: Iterable[str], folder: StrPath) -> dict[str, str]:
    """Key files by their stem, which is their path below a folder without its suffix.

    Args:
        paths: files in or below `folder`, as `find_files` gives them.
        folder: the folder that the stems are relative to.

    Returns:
        A dict from each stem, such as `2024/001`, to its path, in the order of `paths`.

    Raises:
        UserError: if two files have the same stem.
    """
    found: dict[str, str] = {}
    for path in paths:
        stem = os.path.splitext(os.path.relpath(path, folder))[0].replace(os.sep, "/")
        if found.setdefault(stem, path) != path:
            raise UserError(f"{found[stem]} and {path} have one name. Rename or remove one.")
    return found


def pair_by_stem(
    paths: Iterable[str],
    folder: StrPath,
    partners: Iterable[str],
    partner_folder: StrPath,
    *,
    ending: str = "",
    required: str = "",
) -> dict[str, str]:
    """Pair each file with the one that is named after it, such as an image with its mask.

    The partner of `folder/a/b.jpg` is `partner_folder/a/b.*` or `partner_folder/a/b.jpg.*`. Letter
    case and the encoding of accents matter only where they tell two files apart.

    Args:
        paths: files in or below `folder`, as `find_files` gives them.
        folder: the folder of `paths`.
        partners: files in or below `partner_folder`.
        partner_folder: the folder of `partners`, which may be `folder` too.
        ending: what a partner's name adds to the stem, such as `_mask`. Files with this ending are
            left out of `paths`, so that both kinds may come from one listing.
        required: what a partner is called, such as `mask`, if every file must have one.

    Returns:
        A dict from each of `paths` that has a partner to that partner, in the order of `paths`.

    Raises:
        UserError: if a file has two partners, two files have one, or a required one is missing.
    """
    by_stem = files_by_stem(partners, partner_folder)
    alike = defaultdict(list)
    for stem, partner in by_stem.items():
        alike[_folded(stem)].append(partner)
    owners: dict[str, str] = {}
    for stem, path in files_by_stem(paths, folder).items():
        if ending and _folded(stem).endswith(_folded(ending)):
            continue
        names = [stem + ending, stem + os.path.splitext(path)[1] + ending]
        found = [by_stem[name] for name in names if name in by_stem]
        found = found or [each for name in names for each in alike[_folded(name)]]
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} are both named after {path}. Keep one.")
        if found and owners.setdefault(found[0], path) != path:
            raise UserError(f"{owners[found[0]]} and {path} have one name. Rename or remove one.")
        if required and not found:
            wanted = os.path.join(partner_folder, names[0])
            raise UserError(f"{path} has no {required} {wanted}.*. Add it, or remove the file.")
    return {path: partner for partner, path in owners.items()}

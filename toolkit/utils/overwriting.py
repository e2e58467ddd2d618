"""Keeping a command from replacing a file that no command wrote."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .digests import digest
from .errors import RunError, UserError
from .file_io import cache_dir, check_writable, guarding_writes, write_text


@contextmanager
def protecting_files(
    overwrite: bool, output: str | Path | None = None, inputs: Iterable[str] = ()
) -> Iterator[None]:
    """Inside the block, let `atomic_write` replace only an earlier result that is still unchanged.

    The size and the modification time of each result are recorded in the cache, in one file for
    each folder. Without that record, a file counts as the user's.

    Args:
        overwrite: whether the user has allowed any file to be replaced.
        output: the file that the command will write, if any. It is checked before the block.
        inputs: the command's inputs. They are protected even if they are earlier results.
    """
    protected = set(map(os.path.realpath, inputs))
    record_of = cache(_read_record)
    before: dict[Path, dict[str, str]] = defaultdict(dict)

    def check(path: Path) -> None:
        folder = path.parent.resolve()
        name = path.name
        stamp = _stamp(path)
        is_result = stamp == record_of(folder).get(name) and os.path.realpath(path) not in protected
        if stamp and not (is_result or overwrite or name in before[folder]):
            raise UserError(
                f"This would replace {path}, which is an input, has been edited, or was not "
                "written by the toolkit. Choose another path, or add --overwrite."
            )
        before[folder].setdefault(name, stamp)

    try:
        with guarding_writes(check):
            if output:
                check_writable(output)
            yield
    finally:
        for folder, stamps in before.items():
            now = {name: _stamp(folder / name) for name in stamps}
            if written := dict(now.items() - stamps.items()):
                with suppress(RunError):  # The cache may be read-only.
                    write_text(_record_path(folder), json.dumps(_read_record(folder) | written))


def _stamp(path: Path) -> str:
    """Return what identifies the present contents of a file, or "" if there is no file."""
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.is_file() else ""


def _record_path(folder: Path) -> Path:
    return cache_dir() / f"results/{digest(str(folder))}.json"


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_record_path(folder).read_bytes()))
    except (OSError, ValueError):
        return {}

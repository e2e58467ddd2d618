"""Reading through iopath, and writing that never leaves half a file."""

import codecs
import contextlib
import hashlib
import os
import re
import shutil
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from iopath.common.file_io import PathHandler
from iopath.common.file_io import PathManager as IopathManager

from .download import download
from .errors import RunError, UserError

__all__ = ["PathManager", "atomic_write", "cache_dir", "local_path", "read_text", "write_text"]

TEMPORARY_SUFFIX = ".partial"
_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_guards: dict[Path, Callable[[], None]] = {}


def cache_dir() -> Path:
    """Where downloads and derived data are kept: `$TOOLKIT_CACHE`, else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "train-toolkit"
    return Path(os.environ.get("TOOLKIT_CACHE") or default).expanduser()


class _HttpHandler(PathHandler):
    """Downloads once. Unlike iopath's handler, it keys the cache by the whole URL."""

    def _get_supported_prefixes(self) -> list[str]:
        return ["http://", "https://"]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        name = Path(urllib.parse.urlparse(path).path).name[-100:] or "index"
        target = cache_dir() / "downloads" / hashlib.sha256(path.encode()).hexdigest()[:32] / name
        if force or not target.exists():
            try:
                # As for pip, an address may end in #sha256=... or #md5=...
                checksum = re.search(r"#((?:md5|sha256)=[0-9a-fA-F]+)$", path)
                with atomic_write(target) as file:
                    room = shutil.disk_usage(target.parent).free * 9 // 10
                    download(path, file, room, checksum[1] if checksum else "")
            except (OSError, RunError) as error:
                raise UserError(
                    f"Cannot download {path}: {error.__cause__ or error}. "
                    "Check the address, or download the file yourself and give its path."
                ) from None
        return str(target)


class _Manager(IopathManager):
    def knows(self, url: str) -> bool:
        return any(url.startswith(prefix) for prefix in self._path_handlers)


PathManager = _Manager()
"""The one manager for all that is read. A plugin adds a scheme with `register_handler`."""
PathManager.set_logging(False)
PathManager.register_handler(_HttpHandler())


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` on this machine: `~` is expanded, and a URL is fetched by its handler."""
    text = os.fspath(path)
    if not is_url(text):
        return Path(text).expanduser()
    if not PathManager.knows(text):
        raise UserError(
            f"Cannot read {text}: no handler knows this scheme. A plugin can add one with "
            "toolkit.utils.file_io.PathManager.register_handler."
        )
    return Path(PathManager.get_local_path(text))


def read_text(path: str | os.PathLike[str], max_bytes: int | None = None) -> str:
    """The text of a user's file: UTF-8, or UTF-16 with a byte-order mark."""
    try:
        with local_path(path).open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if max_bytes is not None and len(data) > max_bytes:
        raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


@contextlib.contextmanager
def guarding_writes(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Have `atomic_write` call `check`, which may raise, before it changes anything in `folder`."""
    _guards[folder.absolute()] = check
    try:
        yield
    finally:
        _guards.pop(folder.absolute(), None)


def _check_guards(path: Path) -> None:
    for folder, check in list(_guards.items()):
        if path.absolute().is_relative_to(folder):
            check()


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` only once it is whole and on disk."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    _check_guards(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _check_guards(path)
        os.replace(temporary, path)
    except OSError as error:
        reason = error.strerror or error
        raise RunError(f"Cannot write {path}: {reason}. Earlier files are intact.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(path.parent)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

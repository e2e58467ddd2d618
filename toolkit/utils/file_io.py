"""Reading local files and URLs through iopath, and writing files atomically."""

import base64
import contextlib
import hashlib
import http.client
import io
import json
import logging
import os
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from iopath.common.file_io import PathHandler
from iopath.common.file_io import PathManager as IopathManager

from . import credentials
from .errors import RunError, UserError

__all__ = [
    "PathManager",
    "atomic_write",
    "cache_dir",
    "check_writable",
    "local_path",
    "new_folder",
    "open_text",
    "read_text",
    "write_text",
]

logger = logging.getLogger(__name__)

TEMPORARY_SUFFIX = ".partial"
_TIMEOUT_S = 60
_SCHEME = re.compile(r"[a-zA-Z][\w+.-]*://")
_guards: list[Callable[[Path], None]] = []


def cache_dir() -> Path:
    """Return the folder in which downloads and derived data are kept. It may not exist yet.

    Returns:
        `$TOOLKIT_CACHE` if it is set, or else `train-toolkit` in `$XDG_CACHE_HOME` or `~/.cache`.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "train-toolkit"
    return Path(os.environ.get("TOOLKIT_CACHE") or default).expanduser()


def download(urls: Sequence[str], target: Path, checksum: str = "") -> None:
    """Save the first of `urls` that works as `target`, or raise a UserError.

    `checksum` is `md5=...` or `sha256=...`, if it is known. A failure leaves no file behind.
    """
    for url in urls:
        logger.info("Downloading %s to %s", target.name, target.parent)
        try:
            with atomic_write(target) as file:
                _receive(url, file, shutil.disk_usage(target.parent).free * 9 // 10, checksum)
            return
        except (RunError, ValueError, http.client.HTTPException) as error:
            failure = f"Cannot download {credentials.hide(url)}: {error.__cause__ or error}."
    raise UserError(failure)


def _request(url: str) -> urllib.request.Request:
    """urllib takes `user:password@` for part of the host's name, so it is sent as a header."""
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    )
    if parts.username:
        login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(login).decode()}"
        )
    return request


def _receive(url: str, file: IO[bytes], max_bytes: int, checksum: str) -> None:
    """Unlike the downloaders of torch and iopath, this limits both the wait and the size."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    algorithm, _, expected = checksum.lower().partition("=")
    digest, size = hashlib.new(algorithm or "md5", usedforsecurity=False), 0
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urllib.request.urlopen(_request(url), timeout=_TIMEOUT_S) as response,
        Progress(*columns, console=Console(stderr=True), transient=True) as progress,
    ):
        announced = getattr(response, "length", None)
        bar = progress.add_task("Downloading", total=announced)
        while chunk := response.read(2**16):
            size += file.write(chunk)
            if max(size, announced or 0) > max_bytes:
                raise OSError(f"it is larger than the {max_bytes:,} bytes that the disk can spare")
            digest.update(chunk)
            progress.update(bar, completed=size)
    if announced and size < announced:
        raise OSError(f"the connection closed {announced - size} bytes early")
    if expected and digest.hexdigest() != expected:
        raise OSError(f"it has the checksum {digest.hexdigest()}, not {expected}")


class _HttpHandler(PathHandler):
    """Downloads a file once. Unlike iopath's handler, it uses the whole URL as the cache's key."""

    def _get_supported_prefixes(self) -> list[str]:
        return ["http://", "https://"]

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        name = Path(urllib.parse.urlparse(path).path).name[-100:] or "index"
        # The key is the address as a saved config has it, so that such a config finds the file too.
        key = hashlib.sha256(credentials.hide(path).encode()).hexdigest()[:32]
        target = cache_dir() / "downloads" / key / name
        if force or not target.exists():
            if credentials.has_mark(path):
                raise UserError(
                    f"Cannot download {path}, since a saved config holds no secret. Give its key "
                    "the whole address again, on the command line."
                )
            # As for pip, an address may end in #sha256=... or #md5=...
            checksum = re.search(r"#((?:md5|sha256)=[0-9a-fA-F]+)$", path)
            try:
                download([path], target, checksum[1] if checksum else "")
            except UserError as error:
                raise UserError(
                    f"{error} Check the address, or download the file yourself and give its path."
                ) from None
        return str(target)


class _Manager(IopathManager):
    def knows(self, url: str) -> bool:
        return url.startswith(tuple(self._path_handlers))


PathManager = _Manager()
"""The iopath `PathManager` through which the toolkit fetches URLs.

It handles `http://` and `https://`. A plugin can add a scheme with `register_handler`.
"""
PathManager.set_logging(False)
PathManager.register_handler(_HttpHandler())


def is_url(path: str) -> bool:
    return _SCHEME.match(path) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return a path on this machine for a path or a URL.

    Args:
        path: A local path, in which `~` is expanded, or a URL, which its `PathManager` handler
            fetches. An HTTP URL is downloaded only once, and may end in `#sha256=...` or `#md5=...`
            to have the download verified.

    Returns:
        The local path. For a URL, this is the downloaded copy.

    Raises:
        UserError: If no handler knows the URL's scheme, or the download fails.
    """
    text = os.fspath(path)
    if not is_url(text):
        return Path(text).expanduser()
    if not PathManager.knows(text):
        raise UserError(
            f"Cannot read {text}: no handler knows this scheme. A plugin can add one with "
            "toolkit.utils.file_io.PathManager.register_handler."
        )
    return Path(PathManager.get_local_path(text))


@contextlib.contextmanager
def open_text(path: str | os.PathLike[str]) -> Iterator[IO[str]]:
    """Open a text file in UTF-8 or UTF-16, to read it a part at a time.

    Args:
        path: A path or a URL, as for `local_path`.

    Yields:
        The open file. It gives no byte-order mark, and ends every line with a line feed.

    Raises:
        UserError: If the file cannot be read, or has another encoding.
    """
    try:
        with (
            local_path(path).open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file,
        ):
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise UserError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None


def read_text(path: str | os.PathLike[str], max_bytes: int | None = None) -> str:
    """Read a whole text file through `open_text`.

    Args:
        path: A path or a URL, as for `local_path`.
        max_bytes: The largest size to accept, or None for no limit.

    Returns:
        The text.

    Raises:
        UserError: If the file cannot be read, is too large, or has another encoding.
    """
    with open_text(path) as file:
        if max_bytes is not None and os.fstat(file.fileno()).st_size > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes:,} bytes.")
        return file.read()


@contextlib.contextmanager
def guarding_writes(check: Callable[[Path], None]) -> Iterator[None]:
    """Inside the block, make `check_writable` call `check`, which may raise."""
    _guards.append(check)
    try:
        yield
    finally:
        _guards.remove(check)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now if `atomic_write` would refuse a path, so that no work is done in vain.

    Args:
        path: The file that is to be written.

    Raises:
        UserError: If the running command may not replace the file that is there.
    """
    for check in list(_guards):
        check(Path(path).expanduser().absolute())


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk.

    If the block raises an error or the process is killed, an existing file at `path` is unchanged.

    Args:
        path: The file to write. Missing folders are created.

    Yields:
        A file that is open for writing bytes.

    Raises:
        RunError: If the file cannot be written, for example because the disk is full.
    """
    path = Path(path)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    check_writable(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_writable(path)
        os.replace(temporary, path)
    except OSError as error:
        reason = error.strerror or error
        raise RunError(f"Cannot write {path}: {reason}. Earlier files are intact.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(path.parent)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Make a temporary folder that becomes `path` once it is complete.

    Args:
        path: The folder to create. If it exists, it must be empty.

    Yields:
        The folder to fill. It is removed if the block raises an error.

    Raises:
        UserError: If `path` exists and is not an empty folder.
        RunError: If the folder cannot be written.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists and is not an empty folder. Choose another.")
    parent = path.absolute().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", parent) as scratch:
            draft = Path(scratch, "folder")  # Only its owner may read `scratch` itself.
            draft.mkdir()
            yield draft
            draft.replace(path.absolute())
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write a text file in UTF-8, through `atomic_write`.

    Args:
        path: The file to write. Missing folders are created.
        text: The whole contents of the file.

    Raises:
        RunError: If the file cannot be written.
    """
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

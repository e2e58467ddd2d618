"""Reading local files and URLs through iopath, and writing files atomically."""

import base64
import hashlib
import io
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlparse, urlsplit
from urllib.request import Request, urlopen

import iopath

from . import credentials
from .aliases import StrPath
from .errors import RunError, UserError
from .log import logger

__all__ = [
    "PathManager",
    "atomic_write",
    "cache_dir",
    "check_writable",
    "local_path",
    "new_folder",
    "open_text",
    "read_text",
    "write_bytes",
    "write_text",
]


TEMPORARY_SUFFIX = ".partial"
_TIMEOUT_S = 60
_CHUNK = 2**16
_guards: list[Callable[[Path], None]] = []

PathManager = iopath.PathManager()
"""The iopath `PathManager` that fetches URLs other than `http://` and `https://`.

A plugin can add a scheme with `register_handler`.
"""
PathManager.set_logging(False)


def cache_dir() -> Path:
    """Return the folder in which downloads and derived data are kept. It may not exist yet.

    Returns:
        `$TOOLKIT_CACHE` if it is set, or else `train-toolkit` in `$XDG_CACHE_HOME` or `~/.cache`.
    """
    default = Path(os.getenv("XDG_CACHE_HOME", "~/.cache"), "train-toolkit")
    return Path(os.getenv("TOOLKIT_CACHE") or default).expanduser()


def download(urls: Sequence[str], target: Path, checksum: str = "", cure: str = "") -> None:
    """Save the first of `urls` that works as `target`, or raise a UserError that ends in `cure`.

    `checksum` is `md5=...` or `sha256=...`, if it is known. A failure leaves no file behind.
    """
    for url in urls:
        logger.info("Downloading %s to %s", target.name, target.parent)
        try:
            with atomic_write(target) as file:
                _receive(url, file, shutil.disk_usage(target.parent).free * 9 // 10, checksum)
            return
        except (RunError, ValueError, HTTPException) as error:
            failure = f"Cannot download {credentials.hide(url)}: {error.__cause__ or error}.{cure}"
    raise UserError(failure)


def _receive(url: str, file: IO[bytes], max_bytes: int, checksum: str) -> None:
    """Unlike the downloaders of torch and iopath, this limits both the wait and the size."""
    from rich.console import Console
    from rich.progress import track

    # urllib would take `user:password@` for part of the host's name, so it is sent as a header.
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = Request(parts._replace(netloc=host).geturl())
    if login:
        token = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
        request.add_unredirected_header("Authorization", f"Basic {token.decode()}")
    algorithm, _, expected = checksum.lower().partition("=")
    digest = hashlib.new(algorithm or "md5", usedforsecurity=False)
    with urlopen(request, timeout=_TIMEOUT_S) as response:
        announced = int(response.headers.get("Content-Length", 0))
        chunks = iter(lambda: response.read(_CHUNK), b"")
        total = math.ceil(announced / _CHUNK)
        console = Console(stderr=True)
        for chunk in track(chunks, "Downloading", total or None, console=console, transient=True):
            file.write(chunk)
            digest.update(chunk)
            if max(file.tell(), announced) > max_bytes:
                raise OSError(f"it is larger than the {max_bytes:,} bytes that the disk can spare")
    if file.tell() < announced:
        raise OSError(f"the connection closed {announced - file.tell()} bytes early")
    if expected and digest.hexdigest() != expected:
        raise OSError(f"it has the checksum {digest.hexdigest()}, not {expected}")


def _downloaded(url: str) -> Path:
    """Download a file once. Unlike iopath's handler, this uses the whole URL as the cache's key."""
    # The key is the address as a saved config has it, so that such a config finds the file too.
    key = hashlib.sha256(credentials.hide(url).encode()).hexdigest()[:32]
    target = cache_dir() / "downloads" / key / (Path(urlparse(url).path).name[-100:] or "index")
    if target.exists():
        return target
    if credentials.has_mark(url):
        raise UserError(
            f"Cannot download {url}, since a saved config holds no secret. Give its key the whole "
            "address again, on the command line."
        )
    # As for pip, an address may end in #sha256=... or #md5=...
    checksum = re.search(r"#((?:md5|sha256)=[0-9a-fA-F]+)$", url)
    cure = " Check the address, or download the file yourself and give its path."
    download([url], target, checksum[1] if checksum else "", cure)
    return target


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]*://", path) is not None


def local_path(path: StrPath) -> Path:
    """Return a path on this machine for a path or a URL.

    Args:
        path: A local path, in which `~` is expanded, or a URL. An HTTP URL is downloaded only
            once, and may end in `#sha256=...` or `#md5=...` to have the download verified. Any
            other URL is fetched by its `PathManager` handler.

    Returns:
        The local path. For a URL, this is the downloaded copy.

    Raises:
        UserError: If no handler knows the URL's scheme, or the download fails.
    """
    text = os.fspath(path)
    if not is_url(text):
        return Path(text).expanduser()
    if text.startswith(("http://", "https://")):
        return _downloaded(text)
    fetched = PathManager.get_local_path(text)
    if fetched == text:
        raise UserError(
            f"Cannot read {text}: no handler knows this scheme. A plugin can add one with "
            "toolkit.utils.file_io.PathManager.register_handler."
        )
    return Path(fetched)


@contextmanager
def open_text(path: StrPath) -> Iterator[IO[str]]:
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


def read_text(path: StrPath, max_bytes: int | None = None) -> str:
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


@contextmanager
def guarding_writes(check: Callable[[Path], None]) -> Iterator[None]:
    """Inside the block, make `check_writable` call `check`, which may raise."""
    _guards.append(check)
    try:
        yield
    finally:
        _guards.remove(check)


def check_writable(path: StrPath) -> None:
    """Raise now if `atomic_write` would refuse a path, so that no work is done in vain.

    Args:
        path: The file that is to be written.

    Raises:
        UserError: If the running command may not replace the file that is there.
    """
    for check in list(_guards):
        check(Path(path).expanduser().absolute())


@contextmanager
def atomic_write(path: StrPath) -> Iterator[IO[bytes]]:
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
        temporary.replace(path)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Earlier files are intact."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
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


def write_text(path: StrPath, text: str) -> None:
    """Write a text file in UTF-8, through `atomic_write`.

    Args:
        path: The file to write. Missing folders are created.
        text: The whole contents of the file.

    Raises:
        RunError: If the file cannot be written.
    """
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: StrPath, data: bytes) -> None:
    """Write a file through `atomic_write`.

    Args:
        path: The file to write. Missing folders are created.
        data: The whole contents of the file.

    Raises:
        RunError: If the file cannot be written.
    """
    with atomic_write(path) as file:
        file.write(data)

"""Fetching one file over HTTP."""

import hashlib
import http.client
import urllib.request
from typing import IO

_TIMEOUT_S = 60


def download(url: str, file: IO[bytes], max_bytes: int, checksum: str = "") -> None:
    """Download `url` into `file`. Unlike torchvision's function, this limits the wait and size.

    Args:
        url: The address to download.
        file: A file that is open for writing bytes.
        max_bytes: The largest size to accept.
        checksum: The expected checksum, such as `md5=...` or `sha256=...`, if there is one.

    Raises:
        OSError: If the transfer fails or ends early, or the file has the wrong size or checksum.
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    algorithm, _, expected = checksum.lower().partition("=")
    digest, size = hashlib.new(algorithm or "md5", usedforsecurity=False), 0
    columns = (*Progress.get_default_columns(), DownloadColumn())
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response,
            Progress(*columns, console=Console(stderr=True), transient=True) as progress,
        ):
            announced = getattr(response, "length", None)
            bar = progress.add_task("Downloading", total=announced)
            while chunk := response.read(2**16):
                size += file.write(chunk)
                if max(size, announced or 0) > max_bytes:
                    raise OSError(f"it is larger than the limit of {max_bytes:,} bytes")
                digest.update(chunk)
                progress.update(bar, completed=size)
    except (ValueError, http.client.HTTPException) as error:
        raise OSError(str(error)) from None
    if expected and digest.hexdigest() != expected:
        raise OSError(f"{url} has the checksum {digest.hexdigest()}, not {expected}")
    if announced and size < announced:
        raise OSError(f"the connection closed {announced - size} bytes early")

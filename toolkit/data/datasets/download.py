"""Where the standard datasets live, and how missing files get there."""

import hashlib
import http.client
import logging
import os
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from toolkit.config import CfgNode
from toolkit.utils import UserError, file_io
from toolkit.utils.errors import RunError

logger = logging.getLogger(__name__)

_TIMEOUT_S = 30
_MAX_BYTES = 2**30  # far more than any of these files; a wrong server cannot fill the disk


def datasets_root(cfg: CfgNode) -> Path:
    """`DATASETS.ROOT`, else `$TOOLKIT_DATASETS`, else `datasets` in the toolkit's cache."""
    root = cfg.DATASETS.ROOT or os.environ.get("TOOLKIT_DATASETS")
    return file_io.local_path(root).absolute() if root else file_io.cache_dir() / "datasets"


def download(cfg: CfgNode, files: dict[str, str], sources: Sequence[str], folder: Path) -> None:
    """Fetch those of `files` (name: MD5) that `folder` lacks, from the first source that works.

    A source is a URL that the file's name is appended to. `DATASETS.MIRROR` replaces them all.
    """
    if cfg.DATASETS.MIRROR:
        sources = [cfg.DATASETS.MIRROR.rstrip("/") + "/"]
    for name, md5 in files.items():
        if (folder / name).is_file():
            continue
        failure = "DATASETS.DOWNLOAD is off"
        if cfg.DATASETS.DOWNLOAD:
            failure = _try_sources([source + name for source in sources], md5, folder / name)
        if failure:
            missing = [name for name in files if not (folder / name).is_file()]
            raise UserError(
                f"Cannot download {name}: {failure}.\nPut these files in {folder}, or point "
                "DATASETS.ROOT or $TOOLKIT_DATASETS to the folder that has them:\n"
                + "\n".join(f"  {sources[0]}{name}" for name in missing)
            )


def _try_sources(urls: list[str], md5: str, target: Path) -> str:
    """Why the last URL failed, or nothing once one has worked."""
    failure = ""
    for url in urls:
        try:
            _fetch(url, md5, target)
        except (OSError, ValueError, RunError, http.client.HTTPException) as error:
            failure = str(error.__cause__ or error)
        else:
            return ""
    return failure


def _fetch(url: str, md5: str, target: Path) -> None:
    # torchvision's download_url has no timeout, and leaves half a file under the final name.
    logger.info("Downloading %s to %s", url, target.parent)
    digest, size = hashlib.md5(usedforsecurity=False), 0
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_S) as response,
        file_io.atomic_write(target) as file,
        Progress(*columns, console=Console(stderr=True)) as progress,
    ):
        bar = progress.add_task(target.name, total=getattr(response, "length", None))
        while size <= _MAX_BYTES and (chunk := response.read(2**16)):
            size += file.write(chunk)
            digest.update(chunk)
            progress.update(bar, completed=size)
        if digest.hexdigest() != md5:
            raise ValueError(f"{url} has the checksum {digest.hexdigest()}, not {md5}")

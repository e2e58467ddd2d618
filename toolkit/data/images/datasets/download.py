"""The folder of the standard datasets, and the downloading of missing files into it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.utils import UserError, file_io
from toolkit.utils.download import download as fetch
from toolkit.utils.errors import RunError

logger = logging.getLogger(__name__)

# The limit is far above the size of these files, and keeps a faulty server from filling the disk.
_MAX_BYTES = 2**30


def datasets_root(cfg: CfgNode) -> Path:
    """Find the folder in which the standard datasets are kept.

    Args:
        cfg: the run's config.

    Returns:
        `DATASETS.ROOT` if it is set, else `$TOOLKIT_DATASETS`, else the folder `datasets` in the
        toolkit's cache. The folder need not exist yet.
    """
    root = cfg.DATASETS.ROOT or os.environ.get("TOOLKIT_DATASETS")
    return file_io.local_path(root).absolute() if root else file_io.cache_dir() / "datasets"


def download(cfg: CfgNode, files: dict[str, str], sources: Sequence[str], folder: Path) -> None:
    """Download the `files` that `folder` lacks, each from the first source that works.

    `files` maps a file's name to its MD5. A source is a URL to which the file's name is appended.
    If `DATASETS.MIRROR` is set, it is the only source.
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
    """Try each URL in turn. Returns "" once one works, or else why the last one failed."""
    failure = ""
    for url in urls:
        try:
            logger.info("Downloading %s to %s", url, target.parent)
            with file_io.atomic_write(target) as file:
                fetch(url, file, _MAX_BYTES, f"md5={md5}")
        except RunError as error:
            failure = str(error.__cause__ or error)
        else:
            return ""
    return failure

"""Where the standard datasets live, and how missing files get there."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.utils import UserError, file_io
from toolkit.utils.download import download as fetch
from toolkit.utils.errors import RunError

logger = logging.getLogger(__name__)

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
            logger.info("Downloading %s to %s", url, target.parent)
            with file_io.atomic_write(target) as file:
                fetch(url, file, _MAX_BYTES, f"md5={md5}")
        except RunError as error:
            failure = str(error.__cause__ or error)
        else:
            return ""
    return failure

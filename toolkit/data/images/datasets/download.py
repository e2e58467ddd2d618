"""The folder of the standard datasets, and the downloading of missing files into it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.utils import UserError, file_io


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


def download_files(
    cfg: CfgNode, folder: Path, files: Mapping[str, tuple[str, Sequence[str]]]
) -> None:
    """Download those of a dataset's files that a folder lacks.

    Args:
        cfg: the run's config. `DATASETS.DOWNLOAD` may forbid downloads, and `DATASETS.MIRROR`
            followed by a file's name replaces the file's URLs.
        folder: the folder that the files belong in, usually under `datasets_root(cfg)`.
        files: for each file's name, its checksum as `md5=...` or `sha256=...`, and the URLs to try.

    Raises:
        UserError: if a file cannot be downloaded. The message says where to put which files.
    """
    mirror = cfg.DATASETS.MIRROR.rstrip("/")
    missing = {name: file for name, file in files.items() if not (folder / name).is_file()}
    for name, (checksum, urls) in list(missing.items()):
        try:
            if not cfg.DATASETS.DOWNLOAD:
                raise UserError(f"Cannot download {name}: DATASETS.DOWNLOAD is off.")
            file_io.download([f"{mirror}/{name}"] if mirror else urls, folder / name, checksum)
        except UserError as error:
            listing = "".join(f"\n  {each}: {file[1][0]}" for each, file in missing.items())
            raise UserError(
                f"{error}\nPut these files in {folder}, or point DATASETS.ROOT or "
                f"$TOOLKIT_DATASETS to the folder that has them:{listing}"
            ) from None
        del missing[name]

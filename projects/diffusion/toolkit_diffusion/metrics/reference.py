"""The statistics of real images: read from a `.npz` file, or computed once and cached as one."""

import hashlib
import logging
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, comm, file_io

from .distances import Statistics
from .extractors import Extractor

logger = logging.getLogger(__name__)


def read_statistics(path: str | Path) -> Statistics:
    """Read reference statistics from a `.npz` file.

    Args:
        path: A file with the arrays `mu` (D,) and `sigma` (D, D). KID also needs `features` (N, D).

    Raises:
        UserError: If the file cannot be read, if an array has the wrong shape, or if `mu` or
            `sigma` is not finite.
    """
    try:
        with np.load(file_io.local_path(path), allow_pickle=False) as file:
            mean, covariance = (file[name].astype(np.float64) for name in ("mu", "sigma"))
            features = file["features"].astype(np.float32) if "features" in file else None
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "it is no .npz file of the arrays mu and sigma"
        raise UserError(f"Cannot read the statistics in {path}: {reason}.") from None
    if mean.ndim != 1 or covariance.shape != mean.shape * 2:
        raise UserError(
            f"{path}: mu must have the shape (D,) and sigma (D, D), not {mean.shape} and "
            f"{covariance.shape}."
        )
    if features is not None and (features.shape[1:] != mean.shape or len(features) < 2):
        raise UserError(f"{path}: features must be two or more rows of {len(mean)} values.")
    if not (np.isfinite(mean).all() and np.isfinite(covariance).all()):
        raise UserError(f"{path} holds values that are not finite. Compute it again.")
    rows = None if features is None else torch.from_numpy(features)
    return Statistics(torch.from_numpy(mean), torch.from_numpy(covariance), rows)


def write_statistics(statistics: Statistics, path: Path) -> None:
    """Write `statistics` to `path` atomically, as a `.npz` file that `read_statistics` reads."""
    extra = {} if statistics.features is None else {"features": statistics.features.numpy()}
    with file_io.atomic_write(path) as file:
        np.savez(
            file,
            mu=statistics.mean.numpy(),
            sigma=statistics.covariance.numpy(),
            allow_pickle=False,
            **extra,
        )


def extract(extractor: Extractor, pixels: Tensor) -> Tensor:
    """Return features on the CPU. They are always float32, so that runs' scores are comparable."""
    with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False):
        return extractor(pixels).float().cpu()


def gather_rows(parts: list[Tensor]) -> Tensor:
    """Every rank's parts, joined in rank order."""
    return torch.cat([part for shard in comm.all_gather(parts) for part in shard])


def reference_statistics(
    extractor: Extractor, batches: Callable[[], Iterable[Tensor]]
) -> Statistics:
    """Return the statistics of all ranks' real images, from the cache if possible.

    Every rank must call this. The cache is keyed by the pixels and the extractor's weights, so it
    cannot become stale. Reading the images to compute that key costs little compared with running a
    network on them.

    Args:
        extractor: The network that computes the features.
        batches: Returns this rank's uint8 images (B, C, H, W) in batches. It may be called twice.
    """
    hashes = b"".join(
        hashlib.blake2s(repr(image.shape).encode() + image.tobytes()).digest()
        for pixels in comm.interruptible(batches())
        for image in pixels.cpu().numpy()
    )
    key = hashlib.sha256(b"".join([extractor.fingerprint(), *comm.all_gather(hashes)]))
    path = file_io.cache_dir() / "fid" / f"{key.hexdigest()[:32]}.npz"
    cached = _read_cache(path)
    if all(comm.all_gather(cached is not None)) and cached:  # machines may not share a cache
        return cached
    parts = [extract(extractor, pixels) for pixels in comm.interruptible(batches())]
    statistics = Statistics.of(gather_rows(parts))
    if comm.get_local_rank() == 0:
        _write_cache(statistics, path)
    return statistics


def _read_cache(path: Path) -> Statistics | None:
    try:
        return read_statistics(path)
    except UserError:
        return None


def _write_cache(statistics: Statistics, path: Path) -> None:
    try:
        write_statistics(statistics, path)
        logger.info("Cached the reference statistics as %s.", path)
    except RuntimeError as error:  # A read-only cache must not make the evaluation fail.
        logger.warning("The reference statistics are not cached. %s", error)

"""The statistics of real images: read from a `.npz` file, or computed once and cached as one."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, cached, comm, digest, file_io
from toolkit.utils.device import without_autocast

from .distances import Statistics
from .extractors import Extractor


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
    if not np.isfinite(covariance + mean).all():
        raise UserError(f"{path} holds values that are not finite. Compute it again.")
    rows = None if features is None else torch.from_numpy(features)
    return Statistics(torch.from_numpy(mean), torch.from_numpy(covariance), rows)


def extract(extractor: Extractor, pixels: Tensor) -> Tensor:
    """Return features on the CPU. They are always float32, so that runs' scores are comparable."""
    with torch.no_grad(), without_autocast(pixels.device):
        return extractor(pixels).float().cpu()


def reference_statistics(
    extractor: Extractor, batches: Callable[[], Iterable[Tensor]], probe: Tensor
) -> Statistics:
    """Return the statistics of all ranks' real images, from the cache if possible.

    Every rank must call this. The cache is keyed by the pixels and the extractor's weights. Reading
    the images to compute that key costs little compared with running a network on them.

    Args:
        extractor: The network that computes the features.
        batches: Returns this rank's uint8 images (B, C, H, W) in batches. It may be called twice.
        probe: The features of a fixed image, which show whether the extractor's code has changed.
    """

    def compute() -> dict[str, Tensor]:
        (features,) = comm.gather_outputs(lambda pixels: [extract(extractor, pixels)], batches())
        statistics = Statistics.of(features)
        return {"mu": statistics.mean, "sigma": statistics.covariance, "features": features}

    own = "".join(
        digest(image) for pixels in comm.interruptible(batches()) for image in pixels.cpu()
    )
    images = "".join(comm.all_gather(own))
    key = digest(extractor.name, *extractor.state_dict().values(), images)
    arrays = cached(key, compute, file_io.cache_dir() / "fid", probe)
    return Statistics(arrays["mu"], arrays["sigma"], arrays["features"])

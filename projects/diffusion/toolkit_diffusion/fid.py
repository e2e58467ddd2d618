"""FID and KID between the features of generated and of real images, in double precision."""

import math
import zipfile
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.evaluation import GatheringEvaluator
from toolkit.utils import Metrics, UserError, cached, comm, digest, file_io
from toolkit.utils.device import without_autocast

from .data import Batch
from .extractors import Extractor
from .pictures import to_uint8


class Statistics(NamedTuple):
    """The statistics of N feature vectors of size D, by their names in a `.npz` file.

    Attributes:
        mu: The mean (D,), in float64.
        sigma: The covariance (D, D), in float64.
        features: The vectors themselves (N, D), which only KID needs.
    """

    mu: Tensor
    sigma: Tensor
    features: Tensor | None = None


def statistics_of(features: Tensor) -> Statistics:
    precise = features.double()
    return Statistics(precise.mean(dim=0), torch.atleast_2d(precise.T.cov()), features)


def read_statistics(path: str) -> Statistics:
    """Read a `.npz` file, and refuse it if its arrays are missing, misshapen or not finite."""
    try:
        with np.load(file_io.local_path(path), allow_pickle=False) as file:
            mu, sigma = (torch.tensor(file[name].astype(float)) for name in ("mu", "sigma"))
            features = torch.tensor(file["features"].astype("f4")) if "features" in file else None
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "it is no .npz file of the arrays mu and sigma"
        raise UserError(f"Cannot read the statistics in {path}: {reason}.") from None
    if mu.ndim != 1 or sigma.shape != mu.shape * 2:
        raise UserError(
            f"{path}: mu must have the shape (D,) and sigma (D, D), not {tuple(mu.shape)} and "
            f"{tuple(sigma.shape)}."
        )
    if features is not None and (features.shape[1:] != mu.shape or len(features) < 2):
        raise UserError(f"{path}: features must be two or more rows of {len(mu)} values.")
    if not (sigma + mu).isfinite().all():
        raise UserError(f"{path} holds values that are not finite. Compute it again.")
    return Statistics(mu, sigma, features)


def frechet_distance(first: Statistics, second: Statistics) -> float:
    """Return FID: the squared Fréchet distance between two Gaussians (Heusel et al., 2017).

    `first` and `second` give the Gaussians' means and covariances, for features of the same size.
    """
    jitter = 1e-8 * torch.eye(len(first.mu), dtype=torch.double)
    one = first.sigma + jitter
    other = second.sigma + jitter
    values, vectors = torch.linalg.eigh(one)
    root = vectors * values.abs().sqrt() @ vectors.T
    shared = torch.linalg.eigvalsh(root @ other @ root).abs().sqrt().sum()
    offset = (first.mu - second.mu).square().sum()
    return float(offset + one.trace() + other.trace() - 2 * shared)


def kernel_distance(first: Tensor, second: Tensor, chunk: int = 5000) -> float:
    """Return KID: the unbiased squared MMD under a cubic kernel (Bińkowski et al., 2018).

    Both sets are cut into the same number of consecutive parts, and the parts' estimates are
    averaged. The result can be negative.

    Args:
        first: Features (N, D), with N at least 2.
        second: Features (M, D), with M at least 2.
        chunk: The most rows in one part.
    """
    sizes = len(first), len(second)
    parts = min(math.ceil(max(sizes) / chunk), min(sizes) // 2)
    total = 0.0
    for x, y in zip(first.tensor_split(parts), second.tensor_split(parts), strict=True):
        # If one set is far larger than the other, its parts exceed `chunk`, and are cut short.
        x, y = x[:chunk].double(), y[:chunk].double()
        total += float(_mean_within(x) + _mean_within(y) - 2 * _kernel(x, y).mean())
    return total / parts


def _kernel(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T).div_(x.shape[1]).add_(1).pow_(3)


def _mean_within(x: Tensor) -> Tensor:
    return _kernel(x, x).fill_diagonal_(0).sum() / (len(x) * (len(x) - 1))


class FidEvaluator(GatheringEvaluator):
    """Computes FID, KID and class accuracy of generated images.

    Args:
        extractor: The network whose features are compared.
        probe: One fixed image (1, C, H, W), whose features show whether the extractor's code has
            changed since statistics were cached.
        classes: The generator's class names. If the extractor knows them all, it also classifies
            each sample, and the results include `class_accuracy`.
        statistics: A `.npz` file to compare with in place of the real images, or an empty string.

    Attributes:
        real_batches: Returns this rank's batches of real images and their labels. It must be set
            before each evaluation, which may call it twice.
    """

    higher_is_better = ("class_accuracy",)
    real_batches: Callable[[], Iterable[Sequence[Tensor]]]

    def __init__(
        self, extractor: Extractor, probe: Tensor, classes: list[str], statistics: str
    ) -> None:
        self.extractor = extractor
        self.classes = classes
        self.lower_is_better = f"fid_{extractor.name}", f"kid_{extractor.name}"
        self.probe = self._features(probe)
        self.supplied = read_statistics(statistics) if statistics else None
        if self.supplied and len(self.supplied.mu) != self.probe.shape[1]:
            raise UserError(
                f"FID.STATISTICS describes {len(self.supplied.mu)} features, but {extractor.name} "
                f"gives {self.probe.shape[1]}. Set FID.EXTRACTOR to the file's extractor."
            )

    def _features(self, images: Tensor) -> Tensor:
        """Return features on the CPU. They are always float32, so that runs' scores compare."""
        with torch.no_grad(), without_autocast(images.device):
            return self.extractor.to(images.device)(to_uint8(images)).float().cpu()

    def select(self, inputs: Batch, outputs: Tensor) -> tuple[Tensor, ...]:
        """Keep the features of samples (B, C, H, W), and whether each shows its class."""
        features = self._features(outputs)
        known = self.extractor.classes
        if not self.classes or set(self.classes) - set(known):
            return (features,)
        asked = torch.tensor([known.index(self.classes[label]) for label in inputs["label"]])
        with without_autocast(outputs.device):
            return features, self.extractor.classify(to_uint8(outputs)).cpu() == asked

    def compute(self, features: Tensor, *hits: Tensor) -> Metrics:
        """Return the metrics on rank 0. KID needs a reference that has its features."""
        real = self.supplied or self.real_statistics()
        if not comm.is_main_process():
            return {}
        fid, kid = self.lower_is_better
        results = {fid: frechet_distance(statistics_of(features), real)}
        counts = {"num_samples": len(features)}
        if real.features is not None:
            counts["num_reference"] = len(real.features)
            results[kid] = kernel_distance(features, real.features)
        if hits:
            results["class_accuracy"] = float(hits[0].double().mean())
        return results | counts

    def real_statistics(self) -> Statistics:
        """Return the statistics of all ranks' real images, from the cache if possible.

        Every rank must call this. The cache is keyed by the pixels and the extractor's weights.
        Reading the images to compute that key costs little compared with running a network on them.
        """

        def compute() -> dict[str, Tensor]:
            (features,) = comm.gather_outputs(
                lambda batch: [self._features(batch[0])], self.real_batches()
            )
            return statistics_of(features)._asdict()

        batches = comm.interruptible(self.real_batches())
        own = "".join(digest(image) for images, _ in batches for image in to_uint8(images).cpu())
        weights = self.extractor.state_dict().values()
        key = digest(self.extractor.name, *weights, "".join(comm.all_gather(own)))
        return Statistics(**cached(key, compute, file_io.cache_dir() / "fid", self.probe))

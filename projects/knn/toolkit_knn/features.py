"""Extracting a dataset's features on all ranks, and caching them in memory and on disk."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.checkpoint import read_checkpoint
from toolkit.data import BatchPlan, ImageFiles, ImageSpec, ResidentImages, image_eval_batches
from toolkit.modeling import forward_features, get_head
from toolkit.utils import UserError, comm, digest, file_io

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30
# How many cached images are recomputed as a check, and the relative error that is allowed. The
# tolerance is loose enough for bfloat16 at a different batch size.
_SPOT_CHECKED, _SPOT_TOLERANCE = 4, 0.02


class Extracted(NamedTuple):
    """A dataset's features on the CPU: `vectors` for the kNN, and `embeddings` for the head."""

    vectors: Tensor
    embeddings: Tensor
    labels: Tensor


@dataclasses.dataclass
class Extractor:
    """Computes features with the model's current weights.

    Every rank must make the same calls, in eval mode. The latest features of each dataset stay in
    memory. If `folder` is given, they are also cached on disk.
    """

    model: nn.Module
    spec: ImageSpec
    pool: Literal["avg", "max"]
    num_classes: int
    channels_last: bool = True
    folder: Path | None = None

    # These attributes are only caches, so `toolkit check` need not compare them.
    transient_state = ("_fingerprints", "_latest")

    def __post_init__(self) -> None:
        # Both are keyed by `id(dataset)`. Keeping a reference to a dataset stops Python from
        # reusing its id.
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        self._latest: dict[int, tuple[str, Extracted]] = {}

    def backbone_digest(self) -> str:
        """Return a digest of the preprocessing, the pooling, and every weight outside the head."""
        head = {id(tensor) for tensor in get_head(self.model).state_dict(keep_vars=True).values()}
        state = self.model.state_dict(keep_vars=True).values()
        return digest(self.spec, self.pool, *(value for value in state if id(value) not in head))

    def key(self, dataset: Any, plan: BatchPlan) -> str:
        """Return a digest of everything that the features of `dataset` depend on."""
        if id(dataset) not in self._fingerprints:
            self._fingerprints[id(dataset)] = dataset, self._fingerprint(dataset, plan)
        device = plan.device.type
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        count = min(len(dataset), plan.max_test_samples or len(dataset))
        data = self._fingerprints[id(dataset)][1]
        return comm.broadcast(digest(self.backbone_digest(), data, count, precision))

    def __call__(self, dataset: Any, plan: BatchPlan) -> Extracted:
        """Return the features of the samples that `plan` evaluates. Every rank gets them all."""
        key = self.key(dataset, plan)
        if self._latest.get(id(dataset), ("",))[0] != key:
            self._latest.pop(id(dataset), None)
            features = self._read(key, dataset, plan)
            if not all(comm.all_gather(features is not None)) or features is None:
                features = self._extract(dataset, plan)
                self._write(key, features)
            self._latest[id(dataset)] = key, features
        return self._latest[id(dataset)][1]

    def _batches(self, dataset: Any, plan: BatchPlan) -> Iterator[tuple[Tensor, Tensor]]:
        return image_eval_batches(
            dataset, plan, self.spec, num_classes=self.num_classes, channels_last=self.channels_last
        )

    def _forward(self, images: Tensor, labels: Tensor) -> Extracted:
        found = forward_features(self.model, images)
        vectors, embeddings = found.pooled(self.pool).float(), found.embedding.float()
        return Extracted(vectors.cpu(), embeddings.cpu(), labels.cpu())

    def _extract(self, dataset: Any, plan: BatchPlan) -> Extracted:
        batches = _with_progress(self._batches(dataset, plan), len(plan.test_shard(len(dataset))))
        own = [self._forward(*batch) for batch in comm.interruptible(batches)]
        parts = [part for shard in comm.all_gather(own) for part in shard]
        vectors, embeddings, labels = map(torch.cat, zip(*parts, strict=True))
        if not (vectors.isfinite().all() and embeddings.isfinite().all()):
            raise UserError(
                "MODEL gives features that are NaN or infinite. Check its weights and the images, "
                "and try without SOLVER.AMP."
            )
        return Extracted(embeddings if vectors.equal(embeddings) else vectors, embeddings, labels)

    def _fingerprint(self, dataset: Any, plan: BatchPlan) -> str:
        """Identify image files by path, size and modification time, and other data by pixels."""
        read = type(dataset).__getitem__
        if read is ResidentImages.__getitem__:
            return digest(dataset.images, dataset.targets)
        if read is ImageFiles.__getitem__:
            return digest(torch.tensor(dataset.labels), *map(_stamp, dataset.paths))
        own = [
            digest(image, label)
            for images, labels in comm.interruptible(self._batches(dataset, plan))
            for image, label in zip(images, labels, strict=True)
        ]
        return digest([each for shard in comm.all_gather(own) for each in shard])

    def _read(self, key: str, dataset: Any, plan: BatchPlan) -> Extracted | None:
        if self.folder is None or not (path := self.folder / f"{key}.pth").exists():
            return None
        try:
            stored: Mapping[str, Any] = read_checkpoint(path)
            features = Extracted(*(stored[name] for name in Extracted._fields))
        except (UserError, KeyError):
            logger.warning("%s is damaged, so its features are extracted again.", path)
            return None
        if not self._still_holds(features, dataset, plan):
            logger.info("The model no longer gives the features in %s; replacing them.", path)
            return None
        logger.info("Read the features of %d images from %s", len(features.labels), path)
        return features

    def _still_holds(self, features: Extracted, dataset: Any, plan: BatchPlan) -> bool:
        """Recompute a few images, because the key does not cover the model's code or arguments."""
        count = min(_SPOT_CHECKED, len(features.labels))
        first = dataclasses.replace(
            plan, rank=0, world_size=1, num_workers=0, max_test_samples=count, test_batch_size=count
        )
        (fresh,) = (self._forward(*batch) for batch in self._batches(dataset, first))
        return all(
            new.shape == old[:count].shape
            and (new - old[:count]).norm() <= _SPOT_TOLERANCE * new.norm()
            for new, old in zip(fresh[:2], features[:2], strict=True)
        )

    def _write(self, key: str, features: Extracted) -> None:
        if self.folder is not None and comm.is_main_process():
            try:
                with file_io.atomic_write(self.folder / f"{key}.pth") as file:
                    torch.save(features._asdict(), file)
            except RuntimeError as error:
                logger.warning("%s Going on without the cache; see KNN.CACHE_DIR.", error)


def _stamp(path: str) -> tuple[Any, ...]:
    try:
        status = os.stat(path)
    except OSError:  # The problem is reported when the image is read.
        return (path,)
    return os.path.abspath(path), status.st_size, status.st_mtime_ns


def _with_progress(batches: Iterable[Any], total: int) -> Iterator[Any]:
    done, reported = 0, time.monotonic()
    for batch in batches:
        yield batch
        done += len(batch[1])
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            logger.info("Extracting features: %d%% of a dataset", 100 * done // total)
            reported = time.monotonic()

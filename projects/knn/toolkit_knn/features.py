"""Running a backbone over a dataset, on all ranks, and not doing it twice."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.checkpoint import digest, read_checkpoint
from toolkit.data import BatchPlan, ImageFiles, ImageSpec, ResidentImages, image_eval_batches
from toolkit.modeling import forward_features, get_head
from toolkit.utils import UserError, comm, file_io

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30
_SPOT_CHECKED, _SPOT_TOLERANCE = 4, 0.02  # images; loose enough for bfloat16 at another batch size


class Extracted(NamedTuple):
    """A dataset's features in its order, on the CPU: the kNN's `vectors` and the head's input."""

    vectors: Tensor
    embeddings: Tensor
    labels: Tensor


@dataclasses.dataclass
class Extractor:
    """The features that `model` gives now. Every rank must make the same calls, in eval mode.

    The latest features of each dataset stay in memory. With a `folder` they are also kept on disk.
    """

    model: nn.Module
    spec: ImageSpec
    pool: Literal["avg", "max"]
    num_classes: int
    channels_last: bool = True
    folder: Path | None = None

    transient_state = ("_fingerprints", "_latest")  # for `toolkit check`: these only save time

    def __post_init__(self) -> None:
        # By the datasets' ids. Holding a dataset keeps its id from being reused.
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        self._latest: dict[int, tuple[str, Extracted]] = {}

    def backbone_digest(self) -> str:
        """Changes with the preprocessing, the pooling, and any weight outside the head."""
        head = {id(tensor) for tensor in get_head(self.model).state_dict(keep_vars=True).values()}
        state = self.model.state_dict(keep_vars=True).values()
        return digest(self.spec, self.pool, *(value for value in state if id(value) not in head))

    def key(self, dataset: Any, plan: BatchPlan) -> str:
        """Names all that the features of `dataset` depend on."""
        if id(dataset) not in self._fingerprints:
            self._fingerprints[id(dataset)] = dataset, self._fingerprint(dataset, plan)
        device = plan.device.type
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        count = min(len(dataset), plan.max_test_samples or len(dataset))
        data = self._fingerprints[id(dataset)][1]
        return comm.broadcast(digest(self.backbone_digest(), data, count, precision))

    def __call__(self, dataset: Any, plan: BatchPlan) -> Extracted:
        """The features of all that `plan` scores of `dataset`, whole on every rank."""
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
        """Files are known by their size and time of change, and all else by its pixels."""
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
        """Redo a few images: the key cannot see a change in the model's code or arguments."""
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
    except OSError:  # reading it will say what is wrong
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

"""Extracting a dataset's features on all ranks, and caching them in memory and on disk."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.data import (
    BatchPlan,
    DatasetLike,
    ImageFiles,
    ImageSpec,
    LabelledImages,
    MapDataset,
    ResidentImages,
    index_of,
)
from toolkit.modeling import evaluation_mode, forward_features, get_head
from toolkit.utils import UserError, cached, comm, digest, seeding


class Extracted(NamedTuple):
    """A dataset's features on the CPU: `vectors` for the kNN, and `embeddings` for the head."""

    vectors: Tensor
    embeddings: Tensor
    labels: Tensor


@dataclass
class Extractor:
    """Computes features with the model's current weights.

    Every rank must make the same calls, in eval mode. The latest features of each dataset stay in
    memory. If `folder` is given, they are also cached on disk. `batches` is the evaluation loader.
    """

    model: nn.Module
    spec: ImageSpec
    pool: Literal["avg", "max"]
    batches: Callable[[DatasetLike, BatchPlan], Iterable[LabelledImages]]
    folder: Path | None = None
    tries_channels_last: bool = False

    # These attributes are only caches, so `toolkit check` need not compare them.
    transient_state = ("_fingerprints", "_latest")

    def __post_init__(self) -> None:
        # Both are keyed by `id(dataset)`, and a fingerprint also by the number of samples that it
        # covers. Keeping a reference to a dataset stops Python from reusing its id.
        self._fingerprints: dict[tuple[int, int], tuple[object, str]] = {}
        self._latest: dict[int, dict[str, Extracted]] = {}

    def backbone_digest(self) -> str:
        """Return a digest of the preprocessing, the pooling, and every weight outside the head."""
        head = set(map(id, get_head(self.model).state_dict(keep_vars=True).values()))
        state = self.model.state_dict(keep_vars=True).values()
        return digest(self.spec, self.pool, *(value for value in state if id(value) not in head))

    def key(self, dataset: MapDataset, plan: BatchPlan) -> str:
        """Return a digest of everything that the features of `dataset` depend on."""
        count = min(len(dataset), plan.max_test_samples or len(dataset))
        part = id(dataset), count
        device = plan.device.type
        if part not in self._fingerprints:
            self._fingerprints[part] = dataset, self._fingerprint(dataset, plan)
        _, data = self._fingerprints[part]
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return comm.broadcast(digest(self.backbone_digest(), data, count, str(precision)))

    def __call__(self, dataset: MapDataset, plan: BatchPlan) -> Extracted:
        """Return the features of the samples that `plan` evaluates. Every rank gets them all."""

        def compute() -> dict[str, Tensor]:
            layout = self._layout(plan)
            vectors, embeddings, labels = comm.gather_outputs(
                lambda batch: (*self._forward(batch[0], layout), batch[1]),
                self.batches(dataset, plan),
            )
            if not (vectors.isfinite().all() and embeddings.isfinite().all()):
                raise UserError(
                    "MODEL gives features that are NaN or infinite. Check its weights and the "
                    "images, and try without SOLVER.AMP."
                )
            tensors = {"embeddings": embeddings, "labels": labels}
            return tensors if vectors.equal(embeddings) else tensors | {"vectors": vectors}

        key = self.key(dataset, plan)
        latest = self._latest.setdefault(id(dataset), {})
        if key not in latest:
            latest.clear()
            found = (
                cached(key, compute, self.folder, self._probe(plan)) if self.folder else compute()
            )
            found.setdefault("vectors", found["embeddings"])
            latest[key] = Extracted(**found)
        return latest[key]

    def _forward(self, images: Tensor, layout: torch.memory_format) -> list[Tensor]:
        # An image of one channel counts as contiguous in both layouts, so it takes a copy.
        found = forward_features(self.model, images.clone(memory_format=layout))
        return [found.pooled(self.pool).float(), found.embedding.float()]

    def _probe(
        self, plan: BatchPlan, layout: torch.memory_format = torch.contiguous_format
    ) -> Tensor:
        """Return the features of fixed images, which show whether the model's code has changed."""
        shape = 2, self.spec.in_channels, *self.spec.image_size
        images = torch.randn(shape, generator=seeding.generator("probe"))
        return torch.cat(self._forward(images.to(plan.device), layout), 1)

    def _layout(self, plan: BatchPlan) -> torch.memory_format:
        """Return channels-last, which is faster, if it gives the probe's features too.

        The trainer's proof cannot decide this, as a frozen backbone is no part of a step.
        """
        if self.tries_channels_last:
            with suppress(RuntimeError):
                plain = self._probe(plan)
                if plain.dist(self._probe(plan, torch.channels_last)) <= 2e-3 * plain.norm():
                    return torch.channels_last
        return torch.contiguous_format

    def _fingerprint(self, dataset: Any, plan: BatchPlan) -> str:
        """Identify image files by their index, and other data by every pixel.

        An index samples large arrays and cannot see a dataset's code, which a cache must follow.
        """
        read = type(dataset).__getitem__
        if read is ResidentImages.__getitem__:
            return digest(dataset.images, dataset.targets)
        if read is ImageFiles.__getitem__:
            return index_of(dataset).digest
        own: list[str] = []
        for batch in comm.interruptible(self.batches(dataset, plan)):
            own += map(digest, *batch)
        return digest(comm.all_gather_items(own))


def unlimited(plan: BatchPlan) -> BatchPlan:
    """Lift `TEST.MAX_BATCHES` from `plan`. It limits what is scored, but never the bank."""
    return replace(plan, max_test_samples=None)


def check_head(model: nn.Module, spec: ImageSpec, num_classes: int) -> None:
    """Check that the head alone turns embeddings into the model's logits.

    The task computes logits from stored embeddings, which would otherwise give wrong results.
    """
    with evaluation_mode(model, seed=0):
        found = forward_features(model, torch.randn(2, spec.in_channels, *spec.image_size))
        head = get_head(model)
        logits = None if isinstance(head, nn.Conv2d) else head(found.embedding)
    if logits is None or not (
        logits.shape == found.logits.shape == (2, num_classes)
        and torch.allclose(logits.softmax(1), found.logits.softmax(1), atol=1e-5, equal_nan=True)
    ):
        raise UserError(
            f"The knn task needs a MODEL whose last layer maps one vector per image to the "
            f"{num_classes} logits, and {head} does not. Choose another model, or give yours a "
            "get_classifier() method that returns that layer."
        )

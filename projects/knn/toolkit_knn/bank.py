"""The training images' features and labels, and the vote of a query's neighbours among them."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .search import Neighbours, search, vote

_TENSORS = ("entries", "labels", "mean")


class FeatureBank(nn.Module):
    """One unit vector and label per training image. An image's id is its row.

    The tensors are saved as extra state, since their size is unknown until the bank is filled.
    They are replaced and never changed in place, so that two banks can share them.

    Attributes:
        notes: plain values that are saved with the bank, such as what it was made from.
    """

    entries: Tensor
    labels: Tensor
    mean: Tensor

    def __init__(
        self,
        num_classes: int,
        center: bool = True,
        similarity: Literal["distance", "cosine"] = "distance",
    ) -> None:
        super().__init__()
        self.num_classes, self.center, self.similarity = num_classes, center, similarity
        self.notes: dict[str, Any] = {}
        for name in _TENSORS:
            self.register_buffer(name, torch.empty(0), persistent=False)

    @property
    def size(self) -> int:
        return len(self.labels)

    def fill(self, features: Tensor, labels: Tensor) -> None:
        """Replace the contents with raw `features` (N, D) and their `labels` (N,)."""
        entries = features.to(self.entries.device, torch.float32, copy=True)
        self.mean = entries.mean(0) if self.center else torch.zeros_like(entries[0])
        self.entries = F.normalize(entries.sub_(self.mean), out=entries)
        self.labels = labels.to(entries.device)

    def neighbours(self, features: Tensor, k: int, own: Tensor | None = None) -> Neighbours:
        """The `k` nearest entries to raw `features`, leaving out each query's `own` id if given."""
        queries = F.normalize(features.detach().to(self.mean) - self.mean)
        return search(queries, self.entries, k, own)

    def vote(self, found: Neighbours, k: int, temperature: float) -> Tensor:
        """Class probabilities from the first `k` of the neighbours that were `found`."""
        cosines = found.cosines[:, :k]
        # Between unit vectors, the negative squared distance is 2 cos − 2.
        similarities = cosines if self.similarity == "cosine" else 2 * cosines - 2
        return vote(similarities, self.labels[found.indices[:, :k]], temperature, self.num_classes)

    def forward(
        self, features: Tensor, k: int, temperature: float, own: Tensor | None = None
    ) -> Tensor:
        """p_kNN (queries, classes) for raw `features`. No gradient flows through it."""
        return self.vote(self.neighbours(features, k, own), k, temperature)

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _TENSORS} | {"notes": dict(self.notes)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in _TENSORS:
            setattr(self, name, state[name].to(self.entries.device))
        self.notes = dict(state["notes"])

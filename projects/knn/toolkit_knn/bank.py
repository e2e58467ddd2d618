"""The feature bank: the training images' features and labels, among which neighbours vote."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.utils import State

from .search import over_rows, search

_TENSORS = ("entries", "labels", "mean")


class FeatureBank(nn.Module):
    """Stores one unit vector and one label for each training image. An image's id is its row.

    The tensors are saved as extra state, because their size is unknown until the bank is filled.
    They are always replaced and never changed in place, so that two banks can share them.

    Args:
        num_classes: The number of classes, C.
        center: Whether to subtract the bank's mean from features before scaling them to unit
            length.
        similarity: `distance` weights votes by the negative squared distance between unit vectors,
            and `cosine` by their dot product.

    Attributes:
        entries: The unit vectors (N, D).
        labels: The class index of each entry (N,).
        mean: The vector (D,) that is subtracted from features. It is zero unless `center` is set.
        notes: Plain values that are saved with the bank, such as digests of what it was built from.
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
        self.num_classes = num_classes
        self.center = center
        self.similarity = similarity
        self.notes: State = {}
        for name in _TENSORS:
            self.register_buffer(name, torch.empty(0), persistent=False)

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.labels)

    def fill(self, features: Tensor, labels: Tensor) -> None:
        """Replace the contents with unnormalised `features` (N, D) and their `labels` (N,)."""
        entries = features.to(self.mean.device, torch.float32, copy=True)
        self.mean = entries.mean(0) if self.center else torch.zeros_like(entries[0])
        self.entries = F.normalize(entries.sub_(self.mean), out=entries)
        self.labels = labels.to(entries.device)

    def neighbours(
        self, features: Tensor, k: int, own: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Find the entries nearest to each of Q queries.

        Args:
            features: The unnormalised queries (Q, D).
            k: The number of neighbours. It is lowered if the bank has too few entries.
            own: For queries that are in the bank, each one's id (Q,), to leave out of its results.

        Returns:
            The neighbours' cosines and ids, both (Q, k), nearest first.
        """
        queries = F.normalize(features.detach().to(self.mean) - self.mean)
        return search(queries, self.entries, k, own)

    def vote(self, found: Sequence[Tensor], k: int, temperature: float) -> Tensor:
        """Turn neighbours into class probabilities.

        Args:
            found: The result of `neighbours`.
            k: How many of the nearest neighbours in `found` vote.
            temperature: Votes are weighted by softmax(similarity / temperature).

        Returns:
            Class probabilities (Q, C).
        """
        cosines, ids = (each[:, :k] for each in found)
        # Between unit vectors, the negative squared distance is 2 cos − 2.
        similarities = cosines if self.similarity == "cosine" else 2 * cosines - 2
        weights = (similarities / temperature).softmax(1)
        votes = weights.new_zeros(weights.shape[0], self.num_classes)
        return votes.scatter_add(1, self.labels[ids], weights)

    def forward(
        self, features: Tensor, k: int, temperature: float, own: Tensor | None = None
    ) -> Tensor:
        """Return the kNN's class probabilities (Q, C) for unnormalised `features` (Q, D).

        This calls `neighbours` and then `vote`, which describe the arguments. No gradient flows
        through the result.
        """
        return self.vote(self.neighbours(features, k, own), k, temperature)

    def classify(self, features: Tensor, k: int, temperature: float, are_entries: bool) -> Tensor:
        """Return the likeliest class (Q,) of any number of queries. Every rank must pass them all.

        With `are_entries`, query i is entry i of the bank, and is left out of its own vote.
        """

        def guess(ids: Tensor) -> list[Tensor]:
            return [self(features[ids], k, temperature, ids if are_entries else None).argmax(1)]

        return over_rows(guess, len(features))[0]

    def get_extra_state(self) -> State:
        """Return the tensors and `notes`, for the state dict."""
        return {name: getattr(self, name) for name in _TENSORS} | {"notes": dict(self.notes)}

    def set_extra_state(self, state: State) -> None:
        """Replace the contents with a result of `get_extra_state`."""
        for name in _TENSORS:
            setattr(self, name, state[name].to(self.entries.device))
        self.notes = dict(state["notes"])

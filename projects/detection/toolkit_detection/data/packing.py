"""Packing many small values into one tensor, which workers share under any start method."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def starts_of(lengths: Iterable[int]) -> Tensor:
    """The offsets of consecutive runs with these lengths, followed by the total length."""
    return torch.tensor(list(itertools.accumulate(lengths, initial=0)))


class PackedTexts(Sequence[str]):
    """A read-only list of strings, stored as one tensor of bytes."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [os.fsencode(text) for text in texts]
        self._starts = starts_of(map(len, encoded))
        self._bytes = torch.tensor(np.frombuffer(b"".join(encoded), np.uint8))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        starts = self._starts.numpy()
        return os.fsdecode(self._bytes.numpy()[starts[place] : starts[place + 1]].tobytes())

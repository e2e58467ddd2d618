"""Noise that depends only on a seed and a sample's number, not on its batch or process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit.utils.seeding import derive_seed


class SampleNoise:
    """Each call returns the next standard normal draw of every sample, as (B, *shape).

    The draws are made on the CPU, so they are also the same on any device.
    """

    def __init__(
        self,
        seed: int,
        indices: Sequence[int],
        shape: Sequence[int],
        device: torch.device | str = "cpu",
    ) -> None:
        # Consecutive seeds after one hash cannot collide, whereas a hash for each sample could.
        first = derive_seed(seed, "sample noise")
        self._generators = [torch.Generator().manual_seed((first + i) % 2**32) for i in indices]
        self._shape, self._device = tuple(shape), device

    def __call__(self) -> Tensor:
        draws = [torch.randn(self._shape, generator=generator) for generator in self._generators]
        return torch.stack(draws).to(self._device, non_blocking=True)

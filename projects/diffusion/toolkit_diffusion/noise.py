"""The noise of numbered samples, and noise that is paired with training images."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toolkit.utils import comm, require, seeding
from toolkit.utils.device import without_autocast

Noise = Callable[[], Tensor]
"""A function that returns new standard normal noise, in the shape of the batch, on each call."""


def sample_noise(seed: int, indices: range, shape: Sequence[int], device: torch.device) -> Noise:
    """Return the noise of samples, which depends only on `seed` and each sample's number.

    The draws are made on the CPU, so they are also the same on any device.
    """
    # Consecutive seeds after one hash cannot collide, whereas a hash for each sample could.
    first = seeding.derive_seed(seed, "sample noise")
    generators = [torch.Generator().manual_seed((first + i) % 2**32) for i in indices]

    def noise() -> Tensor:
        draws = [torch.randn(shape, generator=generator) for generator in generators]
        return torch.stack(draws).to(device, non_blocking=True)

    return noise


def paired_noise(images: Tensor, noise: Tensor) -> Tensor:
    """Reassign all ranks' noise to the images, so that their total L2 distance is smallest.

    This follows Li et al. (2024). Every rank must call it. The assignment is solved on the host,
    which waits for the device.

    Returns:
        The noise for this rank's `images`, in their shape.
    """
    pool = comm.all_gather_with_grad(noise)
    with without_autocast(images.device):
        distances = torch.cdist(images.flatten(1).float(), pool.flatten(1))
    by_rank = comm.all_gather(distances.cpu())
    optimize = require("scipy.optimize", extra="diffusion")
    _, columns = optimize.linear_sum_assignment(torch.cat(by_rank).numpy())
    own = torch.from_numpy(columns).split(list(map(len, by_rank)))[comm.get_rank()]
    return pool[own.to(pool.device)]

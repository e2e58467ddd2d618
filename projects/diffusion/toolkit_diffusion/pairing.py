"""Pairing each image with a nearby noise sample from its batch (Li et al., 2024)."""

import torch
from torch import Tensor

from toolkit.utils import comm, require
from toolkit.utils.device import without_autocast


def paired_noise(images: Tensor, noise: Tensor) -> Tensor:
    """Reassign all ranks' noise to the images, so that their total L2 distance is smallest.

    Every rank must call it. The assignment is solved on the host, which waits for the device.

    Returns:
        The noise for this rank's `images`, in their shape.
    """
    pool = comm.all_gather_with_grad(noise)
    with without_autocast(images.device):
        distances = torch.cdist(images.flatten(1).float(), pool.flatten(1))
    by_rank = comm.all_gather(distances.cpu())
    optimize = require("scipy.optimize", extra="diffusion")
    _, columns = optimize.linear_sum_assignment(torch.cat(by_rank).numpy())
    own = torch.from_numpy(columns).split([len(rows) for rows in by_rank])[comm.get_rank()]
    return pool[own.to(pool.device)]

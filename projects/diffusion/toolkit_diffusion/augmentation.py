"""Non-leaking augmentation: the network is told each change, so samples do not show the changes.

This follows Karras et al. (2022), appendix F.2. A "draw" is a row of eight numbers: x-flip, y-flip,
zoom, rotation, the angle and amount of a stretch, and shifts in x and y. A row of zeros leaves the
image unchanged.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils.device import without_autocast


def draw_augmentations(count: int, probability: float, device: torch.device) -> Tensor:
    """Return draws (count, 8). Half flip in x, and each other change occurs with `probability`."""
    draws = torch.randn(count, 8, device=device)
    draws[:, :2] = draws[:, :2] > 0
    draws[:, 3:5] = torch.pi * (2 * torch.rand(count, 2, device=device) - 1)
    active = torch.rand(count, 6, device=device) < probability
    active[:, 0] = True
    # The stretch and the shift have two columns each.
    return draws * torch.cat([active[:, :4], active[:, 4:].repeat_interleave(2, dim=1)], dim=1)


def augment(images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Warp (B, C, H, W) floats about their centre: bicubic, with reflection, not clipped.

    Returns:
        The images, and the draws as the network's input (B, 9), in a form that is continuous at
        angles of ±pi.
    """
    height, width = images.shape[2:]
    flip_x, flip_y, zoom, angle, axis, stretch, shift_x, shift_y = draws.T
    turns = [angle.cos() - 1, angle.sin(), stretch * axis.cos(), stretch * axis.sin()]
    description = torch.stack([flip_x, flip_y, zoom, *turns, shift_x, shift_y], dim=1)
    # Half precision would make the sampling grid inexact.
    with without_autocast(images.device):
        # grid_sample maps output pixels to input positions, so each factor is inverted.
        inverse = (
            _rotation(axis)
            @ torch.diag_embed(torch.stack([2 ** (-0.2 * stretch), 2 ** (0.2 * stretch)], 1))
            @ _rotation(angle - axis)
            @ torch.diag_embed((1 - 2 * draws[:, :2]) / 2 ** (0.2 * zoom[:, None]))
        )
        sides = torch.tensor([width, height]).to(images, non_blocking=True)
        shift = draws[:, 6:] * sides / 8
        radii = (sides - 1) / 2
        affine = torch.cat([inverse * radii, -shift[:, :, None]], dim=2) / radii[:, None]
        grid = F.affine_grid(affine, list(images.shape), align_corners=True)
        return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=True), description


def _rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)

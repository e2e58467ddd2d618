"""RoIAlign as a weighted sum of pixels, which torch's `embedding_bag` computes with vectors.

torchvision's CPU kernel works on one number at a time, and takes about four times as long. Shapes:
K regions, S cells on a side, C channels.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign

from toolkit.tasks import Shortcut


class FastPooling(Shortcut):
    """Replaces the RoIAlign of a model's R-CNN heads, while they train on a CPU."""

    name = "RoIAlign by embedding_bag"

    def __init__(self, model: nn.Module) -> None:
        pools = [each for each in model.modules() if isinstance(each, MultiScaleRoIAlign)]
        self.pools = [pool for pool in pools if pool.sampling_ratio == 2 and pool.scales]

    def switch(self, on: bool) -> None:
        for pool in self.pools:
            pool.forward = functools.partial(_pool if on else MultiScaleRoIAlign.forward, pool)


def _pool(
    pool: MultiScaleRoIAlign,
    features: Mapping[str, Tensor],
    boxes: list[Tensor],
    image_shapes: Sequence[tuple[int, int]],
) -> Tensor:
    maps = [each for name, each in features.items() if name in pool.featmap_names]
    if not (pool.training and maps[0].is_cpu):
        return MultiScaleRoIAlign.forward(pool, features, boxes, image_shapes)
    # The pixels of all levels and images are the rows of one table.
    tables = [each.permute(0, 2, 3, 1).flatten(0, 2) for each in maps]
    first_rows = torch.tensor([0, *map(len, tables)]).cumsum(0)
    levels = pool.map_levels(boxes).clamp(0, len(maps) - 1)
    images = torch.repeat_interleave(torch.tensor([len(each) for each in boxes]))
    height, width = torch.tensor([each.shape[2:] for each in maps])[levels].T[:, :, None, None]
    left, top, right, bottom = torch.cat(boxes).T * torch.tensor(pool.scales)[levels]
    ys, y_weights = _neighbours(top, bottom, pool.output_size[0], height)
    xs, x_weights = _neighbours(left, right, pool.output_size[1], width)
    starts = first_rows[levels, None, None] + (images[:, None, None] * height + ys) * width
    rows = starts[:, :, None, :, None] + xs[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    table = torch.cat(tables)
    cells = embedding_bag(
        rows.view(-1, 16), table.float(), mode="sum", per_sample_weights=weights.view(-1, 16)
    )
    return cells.view(*rows.shape[:3], table.shape[1]).permute(0, 3, 1, 2).to(table.dtype)


def _neighbours(start: Tensor, stop: Tensor, cells: int, length: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, return the two pixels around each cell's two samples, and their weights.

    Both are (K, S, 4). As in torchvision, a sample more than a pixel outside the map counts as 0.
    """
    fractions = (torch.arange(2 * cells).view(cells, 2) + 0.5) / (2 * cells)
    places = start[:, None, None] + (stop - start).clamp(min=1)[:, None, None] * fractions
    share = ((places >= -1) & (places <= length)) / 2
    places = places.clamp(min=0).minimum(length - 1)
    below, beyond = places.long(), places.frac()
    pixels = torch.cat([below, (below + 1).minimum(length - 1)], 2)
    return pixels, torch.cat([share * (1 - beyond), share * beyond], 2)

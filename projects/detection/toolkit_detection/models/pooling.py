"""RoIAlign as a weighted sum of pixels, which torch's `embedding_bag` computes with vectors.

torchvision's CPU kernel works on one number at a time, and takes about four times as long. Shapes:
K regions, S cells on a side, C channels.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign

from toolkit.tasks import Shortcut
from toolkit.utils import Size


class FastPooling(Shortcut):
    """Replaces the RoIAlign of a model's R-CNN heads, while they train on a CPU."""

    name = "RoIAlign by embedding_bag"

    def __init__(self, model: nn.Module) -> None:
        self.pools = [
            pool
            for pool in model.modules()
            if isinstance(pool, MultiScaleRoIAlign) and pool.sampling_ratio == 2 and pool.scales
            if len(set(pool.output_size)) == 1
        ]

    def switch(self, on: bool) -> None:
        for pool in self.pools:
            pool.forward = partial(_pool if on else MultiScaleRoIAlign.forward, pool)


def _pool(
    pool: MultiScaleRoIAlign,
    features: Mapping[str, Tensor],
    boxes: list[Tensor],
    image_shapes: Sequence[Size],
) -> Tensor:
    maps = [each for name, each in features.items() if name in pool.featmap_names]
    if not (pool.training and maps[0].is_cpu):
        return MultiScaleRoIAlign.forward(pool, features, boxes, image_shapes)
    # The pixels of all levels and images are the rows of one table.
    tables = [each.movedim(1, 3).flatten(0, 2) for each in maps]
    levels = pool.map_levels(boxes).clamp(0, len(maps) - 1)
    sides = torch.tensor([each.shape[2:] for each in maps])[levels]
    images = torch.repeat_interleave(torch.tensor(list(map(len, boxes))))
    first_rows = torch.tensor([0, *map(len, tables)]).cumsum(0)[levels] + images * sides.prod(1)
    corners = torch.cat(boxes) * torch.tensor(pool.scales)[levels, None]
    start, stop = corners.view(-1, 2, 2, 1, 1).unbind(1)

    # Each cell has two samples along each axis, which gives the shape (K, 2 axes, S, 2 samples). As
    # in torchvision, a sample more than a pixel outside the map counts as 0.
    samples = 2 * pool.output_size[0]
    length = sides.flip(1)[..., None, None]
    places = start + (stop - start).clamp(1) * (torch.arange(0.5, samples).view(-1, 2) / samples)
    share = ((places >= -1) & (places <= length)) / 2
    places = places.relu().minimum(length - 1)
    below = places.long()
    beyond = places.frac()
    xs, ys = torch.cat([below, (below + 1).minimum(length - 1)], 3).unbind(1)
    x_weights, y_weights = torch.cat([share * (1 - beyond), share * beyond], 3).unbind(1)

    lines = first_rows[:, None, None] + ys * length[:, 0]
    rows = lines[:, :, None, :, None] + xs[:, None, :, None]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
    cells = embedding_bag(
        rows.view(-1, 16),
        torch.cat(tables).float(),
        mode="sum",
        per_sample_weights=weights.view(-1, 16),
    )
    return cells.unflatten(0, rows.shape[:3]).movedim(3, 1).to(maps[0].dtype)

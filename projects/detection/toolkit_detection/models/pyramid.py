"""A feature pyramid on any classifier, in the form that torchvision's detectors take."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from toolkit.config import CfgNode
from toolkit.modeling import crashes_in_channels_last

from .backbone import build_backbone

_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


class Pyramid(nn.Module):
    """Maps of `channels` channels at each of `strides`, in float32, by the names "0", "1", ...

    Strides beyond the backbone's last come from convolutions of stride 2, as RetinaNet's P6 and P7
    do. The sides of the images must be multiples of the largest stride.

    Args:
        backbone: any entry of the model registry.
        freeze_norm: keep the backbone's BatchNorm layers as they are, because a detector's batches
            are small. By default they are frozen if the backbone is a library's pretrained one.
    """

    def __init__(
        self,
        cfg: CfgNode,
        backbone: CfgNode,
        strides: Sequence[int],
        channels: int,
        freeze_norm: bool | None = None,
    ) -> None:
        super().__init__()
        doubling = all(later == 2 * earlier for earlier, later in itertools.pairwise(strides))
        if not (strides and strides[0] in (2, 4, 8, 16, 32) and doubling):
            raise ValueError(f"strides must be powers of two in a row, as [8, 16], not {strides}")
        if channels < 1:
            raise ValueError(f"channels must be at least 1, not {channels}")
        self.strides, self.out_channels = list(strides), channels
        self.body, self.read_maps = build_backbone(backbone, cfg, strides)
        wanted = cfg.MODEL.CHANNELS_LAST is not False
        self.channels_last = wanted and not crashes_in_channels_last(self.body)
        self.fpn = FeaturePyramidNetwork(self.read_maps.channels, channels)
        self.coarser = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, 2, 1) for _ in strides[len(self.read_maps.channels) :]
        )
        if freeze_norm is None:
            is_published = backbone.NAME.lower().startswith(("timm/", "torchvision/"))
            freeze_norm = is_published and backbone.ARGS.get("pretrained", True)
        for module in self.body.modules():
            if freeze_norm and isinstance(module, _BATCH_NORMS):
                module.requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        maps = OrderedDict()
        for level, found in enumerate(self.read_maps(self.body, images)):
            size = tuple(side // self.strides[level] for side in images.shape[2:])
            fits = found.shape[2:] == size
            maps[str(level)] = found if fits else F.interpolate(found, size, mode="bilinear")
        levels = list(self.fpn(maps).values())
        for index, convolution in enumerate(self.coarser):
            levels.append(convolution(levels[-1].relu() if index else levels[-1]))
        # torchvision gives anchors the maps' type, and bfloat16 cannot count pixels beyond 256.
        return OrderedDict((str(level), each.float()) for level, each in enumerate(levels))

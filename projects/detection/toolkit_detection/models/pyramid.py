"""A feature pyramid on any classifier, in the form that torchvision's detectors take."""

import itertools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from toolkit.config import CfgNode
from toolkit.modeling import model_preprocessing

from .backbone import build_backbone


class Pyramid(nn.Module):
    """A feature pyramid on any image classifier, for use as a torchvision detector's backbone.

    Levels that are coarser than the classifier's last map are computed by convolutions of stride 2,
    as RetinaNet's P6 and P7 are.

    Args:
        cfg: the run's config.
        backbone: `{NAME, ARGS}` of any entry of the model registry.
        strides: the stride of each level in pixels. They must be consecutive powers of two, the
            first from 2 to 32.
        channels: the number of channels at each level.
        freeze_norm: freeze the backbone's BatchNorm layers, since a detector's batches are too
            small for good statistics. By default they are frozen if the backbone is a pretrained
            model of timm or torchvision.
        in_channels: the number of channels in an image.

    Raises:
        ValueError: if `strides` is invalid.
        UserError: if the backbone cannot be built, or gives no feature map.
    """

    def __init__(
        self,
        cfg: CfgNode,
        backbone: CfgNode,
        strides: Sequence[int],
        channels: int,
        freeze_norm: bool | None = None,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        doubling = all(later == 2 * earlier for earlier, later in itertools.pairwise(strides))
        if not (strides and strides[0] in (2, 4, 8, 16, 32) and doubling):
            raise ValueError(f"strides must be powers of two in a row, as [8, 16], not {strides}")
        self.strides, self.out_channels = strides, channels
        self.body, self.read_maps = build_backbone(backbone, cfg, strides, in_channels)
        self.expected = model_preprocessing(backbone.NAME)
        self.fpn = FeaturePyramidNetwork(self.read_maps.channels, channels)
        self.coarser = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, 2, 1) for _ in strides[len(self.read_maps.channels) :]
        )
        if freeze_norm is None:
            is_published = backbone.NAME.lower().startswith(("timm/", "torchvision/"))
            freeze_norm = is_published and backbone.ARGS.get("pretrained", True)
        for module in self.body.modules():
            if freeze_norm and isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Compute the levels of the pyramid.

        Args:
            images: a normalised batch (N, C, H, W). H and W must be multiples of the largest
                stride.

        Returns:
            A float32 map (N, `channels`, H / stride, W / stride) for each stride, under the keys
            "0", "1" and so on.
        """
        maps = {}
        for level, found in enumerate(self.read_maps(self.body, images)):
            size = tuple(side // self.strides[level] for side in images.shape[2:])
            fits = found.shape[2:] == size
            maps[str(level)] = found if fits else F.interpolate(found, size, mode="bilinear")
        levels = list(self.fpn(maps).values())
        for index, convolution in enumerate(self.coarser):
            levels.append(convolution(levels[-1].relu() if index else levels[-1]))
        # Return float32, because torchvision creates anchors in the maps' dtype, and bfloat16
        # cannot represent every pixel coordinate above 256.
        return {str(level): each.float() for level, each in enumerate(levels)}

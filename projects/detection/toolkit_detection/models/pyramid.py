"""A feature pyramid on any image classifier, in the form that torchvision's detectors take."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from toolkit.config import CfgNode, build_component
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode, model_preprocessing
from toolkit.utils import UserError, logger

_KEY = "MODEL.ARGS.backbone"
_PROBE = (128, 192)
# The options that let timm's transformers take images of any size: ViT's first, then Swin's.
_ANY_SIZE = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})
_MISFIT = (RuntimeError, AssertionError)  # what models raise for an unsupported image size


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
        doubling = all(later == 2 * earlier for earlier, later in pairwise(strides))
        if not (strides and strides[0] in (2, 4, 8, 16, 32) and doubling):
            raise ValueError(f"strides must be powers of two in a row, as [8, 16], not {strides}")
        self.strides = strides
        self.out_channels = channels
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
            if found.shape[2:] != size:
                found = F.interpolate(found, size, mode="bilinear")
            maps[str(level)] = found
        levels = list(self.fpn(maps).values())
        for index, convolution in enumerate(self.coarser):
            levels.append(convolution(levels[-1].relu() if index else levels[-1]))
        # Return float32, because torchvision creates anchors in the maps' dtype, and bfloat16
        # cannot represent every pixel coordinate above 256.
        return {str(level): each.float() for level, each in enumerate(levels)}


def build_backbone(
    spec: CfgNode, cfg: CfgNode, strides: Sequence[int], in_channels: int
) -> tuple[nn.Module, "MapReader"]:
    """Build the classifier that `spec` names, and a reader of its maps nearest to `strides`.

    No layer is removed from the classifier, so that its own checkpoints still load. The layers that
    the maps do not depend on are frozen and never run.
    """
    native = model_preprocessing(spec.NAME).get("image_size")
    size = tuple(native or _PROBE)

    def build(named: Mapping[str, object]) -> nn.Module:
        return build_component(
            MODEL_REGISTRY,
            named,
            _KEY,
            cfg=cfg,
            num_classes=1,
            in_channels=in_channels,
            image_size=size,
        )

    plain = build(spec)
    try:
        return plain, MapReader(plain, strides, in_channels)
    except _MISFIT as error:
        if not native:
            raise UserError(
                f"{_KEY}: {spec.NAME} fails on an image of {_PROBE}: {error}"
            ) from error
    if spec.NAME.lower().startswith("timm/"):
        for options in _ANY_SIZE:
            with suppress(UserError, *_MISFIT):
                arguments = {**spec.ARGS, "options": {**options, **spec.ARGS.get("options", {})}}
                model = build({"NAME": spec.NAME, "ARGS": arguments})
                return model, MapReader(model, strides, in_channels)
    logger.info(f"{spec.NAME} takes only images of {size}, so each batch is stretched for it.")
    return plain, MapReader(plain, strides, in_channels, size)


class MapReader:
    """Runs a classifier only until it has computed the maps (N, C, H, W) of the wanted strides.

    timm's models report their maps through `forward_intermediates`. Any other model is run once on
    a blank image, to find the last of the outermost modules that outputs a map of each stride.

    Attributes:
        channels: the number of channels of each map. There is a map for each wanted stride that the
            model reaches, and at least one. A ViT has a single stride, so its map is also used for
            the finer strides.
    """

    def __init__(
        self,
        model: nn.Module,
        strides: Sequence[int],
        in_channels: int,
        fixed_size: tuple[int, ...] | None = None,
    ) -> None:
        self.fixed_size = fixed_size
        with evaluation_mode(model):
            probe = torch.zeros(1, in_channels, *(fixed_size or _PROBE))
            found = _last_maps(model, probe)
            if not found:
                raise UserError(f"{_KEY}: {type(model).__name__} makes no map (N, C, H, W).")
            reached = [stride for stride in strides if stride <= max(found)] or strides[:1]
            self.sources = [
                found[min(found, key=lambda own: abs(math.log2(own / stride)))]
                for stride in reached
            ]
            with torch.enable_grad():
                maps = self(model, probe)
                total: Any = sum(map(torch.sum, maps))
                if total.requires_grad:
                    total.backward()
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        model.zero_grad()
        self.channels = [each.shape[1] for each in maps]

    def __call__(self, model: Any, images: Tensor) -> list[Tensor]:
        if self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        wanted = list(dict.fromkeys(self.sources))
        if hasattr(model, "forward_intermediates"):
            maps = model.forward_intermediates(
                images, indices=wanted, stop_early=True, intermediates_only=True
            )
            return [maps[wanted.index(source)] for source in self.sources]
        outputs = {}

        def keep(name: str, output: Tensor) -> None:
            outputs[name] = output
            if len(outputs) == len(wanted):
                raise _Enough

        _watch(model, images, wanted, keep)
        return [outputs[source] for source in self.sources]


class _Enough(Exception):
    """Raised to end a forward pass once the last wanted map has been computed."""


def _watch(
    model: nn.Module, images: Tensor, names: Iterable[str], note: Callable[[str, Tensor], None]
) -> None:
    """Run the model, and pass the name and the output of each named module to `note`."""
    with ExitStack() as hooks, suppress(_Enough):
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(
                module.register_forward_hook(lambda *call, name=name: note(name, call[2]))
            )
        model(images)


def _last_maps(model: Any, probe: Tensor) -> dict[int, Any]:
    """For the last map of each stride, its index in timm's list, or else its module's name."""
    if hasattr(model, "forward_intermediates"):
        maps = model.forward_intermediates(probe, intermediates_only=True)
        return {_stride(probe, each): index for index, each in enumerate(maps)}
    seen = []

    def note(name: str, output: Tensor) -> None:
        is_map = getattr(output, "ndim", 0) == 4 and output.shape[2] > 1
        # Skip pooled maps and (N, H, W, C) maps, whose aspect ratio differs from the probe's.
        if name and is_map and _stride(probe.mT, output.mT) == _stride(probe, output):
            seen.append((name, _stride(probe, output)))

    names = [n for n, each in model.named_modules() if not isinstance(each, nn.AdaptiveAvgPool2d)]
    _watch(model, probe, names, note)
    calls = Counter(name for name, _ in seen)
    seen.sort(key=lambda entry: -entry[0].count("."))  # The outermost modules come last.
    return {stride: name for name, stride in seen if calls[name] == 1}


def _stride(images: Tensor, feature_map: Tensor) -> int:
    """A map's stride, rounded to a power of two because unpadded convolutions shrink the map."""
    return 2 ** round(math.log2(images.shape[3] / feature_map.shape[3]))

"""Using any image classifier as a source of feature maps."""

import collections
import contextlib
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import CfgNode, build_component
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode, model_preprocessing
from toolkit.utils import UserError

logger = logging.getLogger(__name__)

_KEY = "MODEL.ARGS.backbone"
_PROBE = (128, 192)
# The options that let timm's transformers take images of any size: ViT's first, then Swin's.
_ANY_SIZE = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})
_MISFIT = (RuntimeError, AssertionError)  # what models raise for an unsupported image size


def build_backbone(
    spec: CfgNode, cfg: CfgNode, strides: Sequence[int], in_channels: int
) -> tuple[nn.Module, "MapReader"]:
    """Build the classifier that `spec` names, and a reader of its maps nearest to `strides`.

    No layer is removed from the classifier, so that its own checkpoints still load. The layers that
    the maps do not depend on are frozen and never run.
    """
    native = model_preprocessing(spec.NAME).get("image_size")

    def build(options: dict[str, Any]) -> nn.Module:
        given = {**options, **spec.ARGS.get("options", {})}
        named = {"NAME": spec.NAME, "ARGS": {**spec.ARGS, "options": given}} if options else spec
        facts = {
            "num_classes": 1,
            "in_channels": in_channels,
            "image_size": tuple(native or _PROBE),
        }
        model: nn.Module = build_component(MODEL_REGISTRY, named, _KEY, cfg=cfg, **facts)
        return model

    plain = build({})
    try:
        return plain, MapReader(plain, strides, in_channels)
    except _MISFIT as error:
        if not native:
            raise UserError(
                f"{_KEY}: {spec.NAME} fails on an image of {_PROBE}: {error}"
            ) from error
    if spec.NAME.lower().startswith("timm/"):
        for options in _ANY_SIZE:
            with contextlib.suppress(UserError, *_MISFIT):
                model = build(options)
                return model, MapReader(model, strides, in_channels)
    logger.info(
        "%s takes only images of %d×%d pixels, so each batch is stretched to that size for it.",
        spec.NAME,
        *native,
    )
    return plain, MapReader(plain, strides, in_channels, tuple(native))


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
        self.listed = hasattr(model, "forward_intermediates")
        with evaluation_mode(model):
            probe = torch.zeros(1, in_channels, *(fixed_size or _PROBE))
            found = _listed_maps(model, probe) if self.listed else _module_maps(model, probe)
            if not found:
                raise UserError(f"{_KEY}: {type(model).__name__} makes no map (N, C, H, W).")
            reached = [stride for stride in strides if stride <= max(found)] or strides[:1]
            self.sources = [
                found[min(found, key=lambda own: abs(math.log2(own / stride)))]
                for stride in reached
            ]
            with torch.enable_grad():
                maps = self(model, probe)
                _freeze_unused(model, maps)
        self.channels = [each.shape[1] for each in maps]

    def __call__(self, model: Any, images: Tensor) -> list[Tensor]:
        if self.fixed_size:
            images = F.interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        wanted = list(dict.fromkeys(self.sources))
        if self.listed:
            maps = model.forward_intermediates(
                images, indices=wanted, stop_early=True, intermediates_only=True
            )
        else:
            maps = _outputs_of(model, wanted, images)
        return [maps[wanted.index(source)] for source in self.sources]


class _Enough(Exception):
    """Raised to end a forward pass once the last wanted map has been computed."""


def _outputs_of(model: nn.Module, names: Sequence[str], images: Tensor) -> list[Tensor]:
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, _: Any, output: Tensor) -> None:
        outputs[module] = output
        if len(outputs) == len(names):
            raise _Enough

    modules = [model.get_submodule(name) for name in names]
    with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        model(images)
    return [outputs[module] for module in modules]


def _listed_maps(model: Any, probe: Tensor) -> dict[int, Any]:
    """The index of the last map of each stride."""
    maps = model.forward_intermediates(probe, intermediates_only=True)
    return {_stride(probe, each): index for index, each in enumerate(maps)}


def _module_maps(model: nn.Module, probe: Tensor) -> dict[int, Any]:
    """The name of the module that makes the last map of each stride."""
    names = {module: name for name, module in model.named_modules() if name}
    seen: list[tuple[str, int]] = []

    def note(module: nn.Module, _: Any, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] > 1
        # Skip pooled maps and (N, H, W, C) maps, whose aspect ratio differs from the probe's.
        if is_map and _stride(probe.mT, output.mT) == _stride(probe, output):
            seen.append((names[module], _stride(probe, output)))

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, nn.AdaptiveAvgPool2d):
                hooks.enter_context(module.register_forward_hook(note))
        model(probe)
    calls = collections.Counter(name for name, _ in seen)
    outermost_last = sorted(seen, key=lambda entry: -entry[0].count("."))
    return {stride: name for name, stride in outermost_last if calls[name] == 1}


def _stride(images: Tensor, feature_map: Tensor) -> int:
    """A map's stride, rounded to a power of two because unpadded convolutions shrink the map."""
    return int(2 ** round(math.log2(images.shape[3] / feature_map.shape[3])))


def _freeze_unused(model: nn.Module, maps: Sequence[Tensor]) -> None:
    total = torch.stack([each.sum() for each in maps]).sum()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients: Sequence[Tensor | None] = [None] * len(trained)
    if total.requires_grad:
        gradients = torch.autograd.grad(total, trained, allow_unused=True)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)

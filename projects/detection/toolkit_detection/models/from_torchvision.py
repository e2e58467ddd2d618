"""torchvision's Faster R-CNN, RetinaNet and FCOS, on a feature pyramid over any backbone."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY, model_preprocessing
from toolkit.utils import did_you_mean

from .batching import Batching, count_boxes
from .heads import ClassLayer
from .pyramid import Pyramid

_BACKBONE = CfgNode({"NAME": "timm/resnet18.a1_in1k", "ARGS": {}})
_POOLED = 7
_SET_ELSEWHERE = {"self", "kwargs", "min_size", "max_size", "image_mean", "image_std"}


@MODEL_REGISTRY.register()
def faster_rcnn(
    cfg: CfgNode,
    num_classes: int,
    backbone: CfgNode = _BACKBONE,
    strides: Sequence[int] = (4, 8, 16, 32, 64),
    channels: int = 256,
    freeze_norm: bool | None = None,
    anchor_scales: Sequence[float] = (8,),
    aspect_ratios: Sequence[float] = (0.5, 1, 2),
    head_width: int = 1024,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Faster R-CNN (Ren et al., 2015) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
        strides: the strides of the pyramid's levels in pixels, as consecutive powers of two.
        channels: the number of channels at each level of the pyramid.
        freeze_norm: freeze the backbone's BatchNorm layers. By default they are frozen if the
            backbone is a pretrained model of timm or torchvision.
        anchor_scales: the side of a square anchor, as multiples of its level's stride.
        aspect_ratios: the anchors' ratios of height to width. Each scale gets every ratio.
        head_width: the width of the two linear layers that process each region.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.

    Returns:
        A torchvision `FasterRCNN` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm)
    pooled = [stride for stride in strides if stride <= 32]
    pool = MultiScaleRoIAlign([str(level) for level in range(len(pooled))], _POOLED, 2)
    # If these were left unset, torchvision would infer them from the first batch, and would infer
    # them wrongly from a batch with much padding.
    pool.scales = [1 / stride for stride in pooled]
    pool.map_levels = LevelMapper(int(math.log2(pooled[0])), int(math.log2(pooled[-1])))
    parts = {
        "num_classes": None,
        "rpn_anchor_generator": _anchors(strides, anchor_scales, aspect_ratios),
        "box_roi_pool": pool,
        "box_head": TwoMLPHead(channels * _POOLED**2, head_width),
        "box_predictor": FastRCNNPredictor(head_width, num_classes + 1),
    }
    model = _assemble(FasterRCNN, cfg, backbone, pyramid, parts, options, "box_")
    model.rpn.head.register_forward_hook(_in_float32)
    model.roi_heads.box_predictor.register_forward_hook(_in_float32)
    model.class_layers = [
        ClassLayer(f"roi_heads.box_predictor.{layer}.{kind}", background="first")
        for layer in ("cls_score", "bbox_pred")
        for kind in ("weight", "bias")
    ]
    return model


@MODEL_REGISTRY.register()
def retinanet(
    cfg: CfgNode,
    num_classes: int,
    backbone: CfgNode = _BACKBONE,
    strides: Sequence[int] = (8, 16, 32, 64, 128),
    channels: int = 256,
    freeze_norm: bool | None = None,
    anchor_scales: Sequence[float] = (4, 5.04, 6.35),
    aspect_ratios: Sequence[float] = (0.5, 1, 2),
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """RetinaNet (Lin et al., 2017) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
        strides: the strides of the pyramid's levels in pixels, as consecutive powers of two.
        channels: the number of channels at each level of the pyramid.
        freeze_norm: freeze the backbone's BatchNorm layers. By default they are frozen if the
            backbone is a pretrained model of timm or torchvision.
        anchor_scales: the side of a square anchor, as multiples of its level's stride.
        aspect_ratios: the anchors' ratios of height to width. Each scale gets every ratio.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.

    Returns:
        A torchvision `RetinaNet` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm)
    anchors = _anchors(strides, anchor_scales, aspect_ratios)
    parts = {"num_classes": num_classes, "anchor_generator": anchors}
    return _with_dense_head(_assemble(RetinaNet, cfg, backbone, pyramid, parts, options))


@MODEL_REGISTRY.register()
def fcos(
    cfg: CfgNode,
    num_classes: int,
    backbone: CfgNode = _BACKBONE,
    strides: Sequence[int] = (8, 16, 32, 64, 128),
    channels: int = 256,
    freeze_norm: bool | None = None,
    head_depth: int = 4,
    options: Mapping[str, Any] | None = None,
) -> nn.Module:
    """FCOS (Tian et al., 2019), a detector without anchors, on any backbone.

    Its losses are divided by nine times the number of boxes, where torchvision divides by the
    number of matched points. This keeps the gradient independent of how a batch is split.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
        strides: the strides of the pyramid's levels in pixels, as consecutive powers of two.
        channels: the number of channels at each level of the pyramid, a multiple of 32.
        freeze_norm: freeze the backbone's BatchNorm layers. By default they are frozen if the
            backbone is a pretrained model of timm or torchvision.
        head_depth: the number of convolutions in each of the head's two towers.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.

    Returns:
        A torchvision `FCOS` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    if channels % 32:
        raise ValueError(f"channels must be a multiple of 32 for GroupNorm, not {channels}")
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm)
    parts = {
        "num_classes": num_classes,
        "anchor_generator": _anchors(strides, [1], [1]),
        "head": _PerBoxHead(channels, 1, num_classes, head_depth),
    }
    model = _with_dense_head(_assemble(FCOS, cfg, backbone, pyramid, parts, options))
    model.count = count_boxes
    return model


class _PerBoxHead(FCOSHead):
    """Divides the losses by nine points per box, where torchvision divides by the matched points.

    A box matches about the 3×3 points around its centre, so the two numbers are close. Unlike the
    matched points, the boxes can be counted before the forward pass, which the trainer needs to
    weight chunks and processes exactly.
    """

    def compute_loss(
        self, targets: Any, head_outputs: Any, anchors: Any, matched_idxs: list[Tensor]
    ) -> dict[str, Tensor]:
        losses = super().compute_loss(targets, head_outputs, anchors, matched_idxs)
        matched: Any = sum((indices >= 0).sum() for indices in matched_idxs)
        factor = matched.clamp(1) / (9 * count_boxes(targets))
        return {name: loss * factor for name, loss in losses.items()}


def _anchors(
    strides: Sequence[int], scales: Sequence[float], ratios: Sequence[float]
) -> AnchorGenerator:
    if min(scales, default=0) <= 0 or min(ratios, default=0) <= 0:
        raise ValueError("anchor_scales and aspect_ratios must each list positive numbers")
    sizes = tuple(tuple(scale * stride for scale in scales) for stride in strides)
    return AnchorGenerator(sizes, (tuple(ratios),) * len(strides))


def _assemble(
    kind: Any,
    cfg: CfgNode,
    backbone: CfgNode,
    pyramid: Pyramid,
    parts: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    prefix: str = "",
) -> Any:
    fixed = {
        "backbone": pyramid,
        f"{prefix}score_thresh": cfg.DETECTION.SCORE_THRESHOLD,
        f"{prefix}nms_thresh": cfg.DETECTION.NMS_THRESHOLD,
        f"{prefix}detections_per_img": cfg.DETECTION.MAX_DETECTIONS,
        **parts,
    }
    # Check the names here, because torchvision's classes silently ignore unknown keywords.
    known = inspect.signature(kind).parameters.keys() - fixed.keys() - _SET_ELSEWHERE
    if unknown := [name for name in options or {} if name not in known]:
        raise ValueError(
            f"options cannot hold {unknown[0]!r}. Sizes and normalisation are INPUT keys, and "
            f"thresholds DETECTION keys. {did_you_mean(unknown[0], known, 20)}"
        )
    model = kind(**fixed, **(options or {}))
    model.transform = Batching(cfg, model_preprocessing(backbone.NAME), pyramid.strides[-1])
    return model


def _with_dense_head(model: Any) -> Any:
    model.head.register_forward_hook(_in_float32)
    anchors = model.anchor_generator.num_anchors_per_location()[0]
    model.class_layers = [
        ClassLayer(f"head.classification_head.cls_logits.{kind}", groups=anchors)
        for kind in ("weight", "bias")
    ]
    return model


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Cast a head's outputs to float32, because torchvision decodes boxes in the outputs' dtype."""
    if isinstance(outputs, Tensor):
        return outputs.float()
    if isinstance(outputs, dict):
        return {name: each.float() for name, each in outputs.items()}
    return type(outputs)(_in_float32(module, inputs, each) for each in outputs)

"""torchvision's Faster R-CNN, RetinaNet and FCOS, on a pyramid over any backbone.

The builders share `backbone`, `strides`, `channels` and `freeze_norm`, which `Pyramid` describes,
and `options`: further arguments of torchvision's class.
"""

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
    """Faster R-CNN (Ren et al., 2015). An anchor's side is a scale times its level's stride."""
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm)
    pooled = [stride for stride in strides if stride <= 32]
    pool = MultiScaleRoIAlign([str(level) for level in range(len(pooled))], _POOLED, 2)
    # Left open, these are guessed from the first batch, and wrongly if it has much padding.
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
    """RetinaNet (Lin et al., 2017). An anchor's side is a scale times its level's stride."""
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
    """FCOS (Tian et al., 2019), with `head_depth` convolutions in each of its two towers."""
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
    """Divides the losses by nine points a box, where torchvision divides by the matched points.

    A box matches about the 3×3 points around its centre, so the two are close. But the boxes can be
    counted before the forward pass, which keeps accumulation and several processes exact.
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
    # torchvision's classes take any keyword, and ignore those that they do not know.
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
    """torchvision decodes boxes in the type of a head's outputs, which AMP would leave coarse."""
    if isinstance(outputs, Tensor):
        return outputs.float()
    if isinstance(outputs, dict):
        return {name: each.float() for name, each in outputs.items()}
    return type(outputs)(_in_float32(module, inputs, each) for each in outputs)

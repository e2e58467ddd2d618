"""torchvision's R-CNNs, RetinaNet and FCOS, on a feature pyramid over any backbone."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FCOS, FasterRCNN, KeypointRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.ssd import SSD
from torchvision.ops import MultiScaleRoIAlign, box_area
from torchvision.ops.poolers import LevelMapper

from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import UserError, did_you_mean

from .batching import Batching, count_boxes
from .heads import ClassLayer
from .pyramid import Pyramid

_BACKBONE = CfgNode({"NAME": "timm/resnet18.a1_in1k", "ARGS": {}})
_POOLED = 7
_SET_ELSEWHERE = re.compile(
    r"backbone|kwargs|num_classes|num_keypoints|(min_|max_)?size|image_(mean|std)"
    r"|(box_)?(score_thresh|nms_thresh|detections_per_img)"
)
# The parameters that have rows for each class, in R-CNNs and in the one-stage detectors.
_REGION_CLASSES = re.compile(r"box_predictor|mask_fcn_logits")
_DENSE_CLASSES = re.compile(r"classification_head\.(cls_logits|module_list\.\d+(\.1)?)\.\w+$")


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
    in_channels: int = 3,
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
        in_channels: the number of channels in an image. The task supplies it.

    Returns:
        A torchvision `FasterRCNN` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm, in_channels)
    parts = _region_parts(pyramid, num_classes, anchor_scales, aspect_ratios, head_width)
    return _assemble(FasterRCNN, cfg, pyramid, parts, options)


@MODEL_REGISTRY.register()
def mask_rcnn(
    cfg: CfgNode,
    num_classes: int,
    backbone: CfgNode = _BACKBONE,
    strides: Sequence[int] = (4, 8, 16, 32, 64),
    channels: int = 256,
    freeze_norm: bool | None = None,
    anchor_scales: Sequence[float] = (8,),
    aspect_ratios: Sequence[float] = (0.5, 1, 2),
    head_width: int = 1024,
    mask_widths: Sequence[int] = (256,) * 4,
    mask_size: int = 28,
    options: Mapping[str, Any] | None = None,
    in_channels: int = 3,
) -> nn.Module:
    """Mask R-CNN (He et al., 2017) with a feature pyramid on any backbone.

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
        mask_widths: the channels of each convolution in the mask head.
        mask_size: the even number of cells along each side of a predicted mask.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.
        in_channels: the number of channels in an image. The task supplies it.

    Returns:
        A torchvision `MaskRCNN` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm, in_channels)
    parts = _region_parts(pyramid, num_classes, anchor_scales, aspect_ratios, head_width)
    width = (channels, *mask_widths)[-1]
    parts |= {
        "mask_roi_pool": _pool(strides, mask_size // 2),
        "mask_head": MaskRCNNHeads(channels, mask_widths, 1),
        "mask_predictor": MaskRCNNPredictor(width, width, num_classes + 1),
    }
    return _assemble(MaskRCNN, cfg, pyramid, parts, options)


@MODEL_REGISTRY.register()
def keypoint_rcnn(
    cfg: CfgNode,
    num_classes: int,
    keypoint_names: Sequence[str] = (),
    backbone: CfgNode = _BACKBONE,
    strides: Sequence[int] = (4, 8, 16, 32, 64),
    channels: int = 256,
    freeze_norm: bool | None = None,
    anchor_scales: Sequence[float] = (8,),
    aspect_ratios: Sequence[float] = (0.5, 1, 2),
    head_width: int = 1024,
    keypoint_widths: Sequence[int] = (512,) * 8,
    options: Mapping[str, Any] | None = None,
    in_channels: int = 3,
) -> nn.Module:
    """Keypoint R-CNN (He et al., 2017) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        keypoint_names: the name of each keypoint. The task supplies them.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
        strides: the strides of the pyramid's levels in pixels, as consecutive powers of two.
        channels: the number of channels at each level of the pyramid.
        freeze_norm: freeze the backbone's BatchNorm layers. By default they are frozen if the
            backbone is a pretrained model of timm or torchvision.
        anchor_scales: the side of a square anchor, as multiples of its level's stride.
        aspect_ratios: the anchors' ratios of height to width. Each scale gets every ratio.
        head_width: the width of the two linear layers that process each region.
        keypoint_widths: the channels of each convolution in the keypoint head.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.
        in_channels: the number of channels in an image. The task supplies it.

    Returns:
        A torchvision `KeypointRCNN` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map, or the data has no
            keypoints.
    """
    if not keypoint_names:
        raise UserError(
            "MODEL learns keypoints, so all of DATASETS.TRAIN must have the same ones. A dataset "
            "of your own must list its `keypoint_names`."
        )
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm, in_channels)
    parts = _region_parts(pyramid, num_classes, anchor_scales, aspect_ratios, head_width)
    width = (channels, *keypoint_widths)[-1]
    parts |= {
        "keypoint_roi_pool": _pool(strides, 2 * _POOLED),
        "keypoint_head": KeypointRCNNHeads(channels, keypoint_widths),
        "keypoint_predictor": KeypointRCNNPredictor(width, len(keypoint_names)),
    }
    return _assemble(KeypointRCNN, cfg, pyramid, parts, options)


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
    in_channels: int = 3,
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
        in_channels: the number of channels in an image. The task supplies it.

    Returns:
        A torchvision `RetinaNet` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm, in_channels)
    anchors = _anchors(strides, anchor_scales, aspect_ratios)
    parts = {"num_classes": num_classes, "anchor_generator": anchors}
    return _assemble(RetinaNet, cfg, pyramid, parts, options)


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
    in_channels: int = 3,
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
        in_channels: the number of channels in an image. The task supplies it.

    Returns:
        A torchvision `FCOS` that does not resize its images.

    Raises:
        ValueError: if an argument is out of range, or `options` has a name that is not allowed.
        UserError: if the backbone cannot be built, or gives no feature map.
    """
    if channels % 32:
        raise ValueError(f"channels must be a multiple of 32 for GroupNorm, not {channels}")
    pyramid = Pyramid(cfg, backbone, strides, channels, freeze_norm, in_channels)
    parts = {
        "num_classes": num_classes,
        "anchor_generator": _anchors(strides, [1], [1]),
        "head": _PerBoxHead(channels, 1, num_classes, head_depth),
    }
    model = _assemble(FCOS, cfg, pyramid, parts, options)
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


def _pool(strides: Sequence[int], size: int) -> MultiScaleRoIAlign:
    pooled = [stride for stride in strides if stride <= 32]
    pool = MultiScaleRoIAlign([str(level) for level in range(len(pooled))], size, 2)
    # If these were left unset, torchvision would infer them from the first batch, and would infer
    # them wrongly from a batch with much padding.
    pool.scales = [1 / stride for stride in pooled]
    pool.map_levels = LevelMapper(int(math.log2(pooled[0])), int(math.log2(pooled[-1])))
    return pool


def _region_parts(
    pyramid: Pyramid, num_classes: int, scales: Sequence[float], ratios: Sequence[float], width: int
) -> dict[str, Any]:
    """The arguments that all of torchvision's R-CNNs share."""
    return {
        "num_classes": None,
        "rpn_anchor_generator": _anchors(pyramid.strides, scales, ratios),
        "box_roi_pool": _pool(pyramid.strides, _POOLED),
        "box_head": TwoMLPHead(pyramid.out_channels * _POOLED**2, width),
        "box_predictor": FastRCNNPredictor(width, num_classes + 1),
    }


def _assemble(
    kind: type, cfg: CfgNode, pyramid: Pyramid, parts: Mapping[str, Any], options: Any
) -> Any:
    check_options(kind, options or {}, parts)
    model = kind(pyramid, **parts, **(options or {}))
    model.transform = Batching(cfg, pyramid.expected, pyramid.strides[-1], pyramid.in_channels)
    return prepare(model, cfg)


def check_options(kind: type, options: Iterable[str], taken: Iterable[str] = ()) -> None:
    """Refuse the keywords that one of torchvision's detector classes would silently ignore."""
    names = inspect.signature(kind).parameters.keys() - set(taken)
    known = [name for name in names if not _SET_ELSEWHERE.fullmatch(name)]
    for name in options:
        if name not in known:
            raise ValueError(
                f"options cannot hold {name!r}. Sizes and normalisation are INPUT keys, and "
                f"thresholds DETECTION keys. {did_you_mean(name, known, 20)}"
            )


def prepare(model: Any, cfg: CfgNode) -> Any:
    """Give a detector of torchvision our thresholds, and the attributes that the task reads."""
    heads = getattr(model, "roi_heads", model)
    heads.score_thresh, heads.nms_thresh = (
        cfg.DETECTION.SCORE_THRESHOLD,
        cfg.DETECTION.NMS_THRESHOLD,
    )
    heads.detections_per_img = cfg.DETECTION.MAX_DETECTIONS
    for name, module in model.named_modules():
        if name in ("head", "rpn.head") or name.endswith("_predictor"):
            module.register_forward_hook(_in_float32)
    if heads is not model:
        model.rpn.box_similarity = _box_iou
    model.learns = {MaskRCNN: ["masks"], KeypointRCNN: ["keypoints"]}.get(type(model), [])
    model.class_layers = []
    for name, weight in model.named_parameters():
        if _REGION_CLASSES.search(name):
            model.class_layers.append(ClassLayer(name, background="first"))
        elif _DENSE_CLASSES.search(name):
            head, is_ssd = model.head.classification_head, isinstance(model, SSD)
            anchors = len(weight) // (head.num_columns if is_ssd else head.num_classes)
            model.class_layers.append(ClassLayer(name, anchors, "first" if is_ssd else None))
    return model


def _box_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    """torchvision's `box_iou` to the bit. Keeping x and y apart lets a CPU use its vectors."""
    ours, theirs = boxes.T[:, :, None], anchors.T.contiguous()[:, None]
    across, down = (ours[2:].minimum(theirs[2:]) - ours[:2].maximum(theirs[:2])).clamp_(0)
    shared = across * down
    return shared / (box_area(boxes)[:, None] + box_area(anchors) - shared)


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Cast a head's outputs to float32, because torchvision decodes boxes in the outputs' dtype."""
    if isinstance(outputs, Tensor):
        return outputs.float().contiguous()
    if isinstance(outputs, dict):
        return {name: each.float() for name, each in outputs.items()}
    return type(outputs)(_in_float32(module, inputs, each) for each in outputs)

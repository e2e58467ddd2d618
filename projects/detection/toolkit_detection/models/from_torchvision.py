"""torchvision's R-CNNs, RetinaNet and FCOS, on a feature pyramid over any backbone."""

import inspect
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar

from torch import Tensor, nn
from torchvision.models.detection import faster_rcnn, fcos, keypoint_rcnn, mask_rcnn, retinanet, ssd
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_area, poolers

from toolkit.config import CfgNode, Count, Positive
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import Settings, UserError, did_you_mean, map_tensors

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

_Parts = dict[str, object]
"""Keyword arguments for the constructor of a torchvision detector."""


@dataclass(kw_only=True)
class _Detector:
    """The arguments that all these detectors take. A subclass adds its own, and its `parts`."""

    kind: ClassVar[type]

    cfg: CfgNode
    num_classes: int
    backbone: CfgNode | None = None
    strides: Sequence[int] = (8, 16, 32, 64, 128)
    channels: Count = 256
    freeze_norm: bool | None = None
    options: Settings | None = None
    in_channels: int = 3

    def __init_subclass__(cls, name: str) -> None:
        """Register a function that takes the subclass's fields, and returns the model."""

        @wraps(dataclass(cls, kw_only=True), updated=())
        def build(**fields: Any) -> nn.Module:
            return cls(**fields).build()

        MODEL_REGISTRY.register(build, name=name)

    def parts(self) -> _Parts:
        """The arguments of `kind`, besides the pyramid and the user's `options`."""
        raise NotImplementedError

    def build(self) -> nn.Module:
        cfg = self.cfg
        backbone = self.backbone or _BACKBONE
        options = self.options or {}
        pyramid = Pyramid(
            cfg, backbone, self.strides, self.channels, self.freeze_norm, self.in_channels
        )
        parts = self.parts()
        check_options(self.kind, options, parts)
        model = self.kind(pyramid, **parts, **options)
        model.transform = Batching(cfg, pyramid.expected, self.strides[-1], self.in_channels)
        if self.kind is fcos.FCOS:
            model.count = count_boxes
        return prepare(model, cfg)

    def anchors(self, scales: Sequence[float], ratios: Sequence[float]) -> AnchorGenerator:
        if not (scales and ratios):
            raise ValueError("anchor_scales and aspect_ratios must each list positive numbers")
        sizes = tuple(tuple(scale * stride for scale in scales) for stride in self.strides)
        return AnchorGenerator(sizes, [ratios] * len(sizes))


class _FasterRcnn(_Detector, name="faster_rcnn"):
    """Faster R-CNN (Ren et al., 2015) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
            The default is `timm/resnet18.a1_in1k`.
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

    kind = faster_rcnn.FasterRCNN

    strides: Sequence[int] = (4, 8, 16, 32, 64)
    anchor_scales: Sequence[Positive] = (8,)
    aspect_ratios: Sequence[Positive] = (0.5, 1, 2)
    head_width: int = 1024

    def parts(self) -> _Parts:
        return {
            "num_classes": None,
            "rpn_anchor_generator": self.anchors(self.anchor_scales, self.aspect_ratios),
            "box_roi_pool": self.pool(_POOLED),
            "box_head": faster_rcnn.TwoMLPHead(self.channels * _POOLED**2, self.head_width),
            "box_predictor": faster_rcnn.FastRCNNPredictor(self.head_width, self.num_classes + 1),
        }

    def pool(self, size: int) -> MultiScaleRoIAlign:
        pooled = [stride for stride in self.strides if stride <= 32]
        pool = MultiScaleRoIAlign(list(map(str, range(len(pooled)))), size, 2)
        # If these were left unset, torchvision would infer them from the first batch, and would
        # infer them wrongly from a batch with much padding.
        pool.scales = [1 / stride for stride in pooled]
        pool.map_levels = poolers.LevelMapper(int(math.log2(pooled[0])), int(math.log2(pooled[-1])))
        return pool


class _MaskRcnn(_FasterRcnn, name="mask_rcnn"):
    """Mask R-CNN (He et al., 2017) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
            The default is `timm/resnet18.a1_in1k`.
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

    kind = mask_rcnn.MaskRCNN

    mask_widths: Sequence[int] = (256,) * 4
    mask_size: int = 28

    def parts(self) -> _Parts:
        width = (self.channels, *self.mask_widths)[-1]
        return super().parts() | {
            "mask_roi_pool": self.pool(self.mask_size // 2),
            "mask_head": mask_rcnn.MaskRCNNHeads(self.channels, self.mask_widths, 1),
            "mask_predictor": mask_rcnn.MaskRCNNPredictor(width, width, self.num_classes + 1),
        }


class _KeypointRcnn(_FasterRcnn, name="keypoint_rcnn"):
    """Keypoint R-CNN (He et al., 2017) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        keypoint_names: the name of each keypoint. The task supplies them.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
            The default is `timm/resnet18.a1_in1k`.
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

    kind = keypoint_rcnn.KeypointRCNN

    keypoint_names: Sequence[str] = ()
    keypoint_widths: Sequence[int] = (512,) * 8

    def parts(self) -> _Parts:
        if not self.keypoint_names:
            raise UserError(
                "MODEL learns keypoints, so all of DATASETS.TRAIN must have the same ones. A "
                "dataset of your own must list its `keypoint_names`."
            )
        width = (self.channels, *self.keypoint_widths)[-1]
        return super().parts() | {
            "keypoint_roi_pool": self.pool(2 * _POOLED),
            "keypoint_head": keypoint_rcnn.KeypointRCNNHeads(self.channels, self.keypoint_widths),
            "keypoint_predictor": keypoint_rcnn.KeypointRCNNPredictor(
                width, len(self.keypoint_names)
            ),
        }


class _RetinaNet(_Detector, name="retinanet"):
    """RetinaNet (Lin et al., 2017) with a feature pyramid on any backbone.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
            The default is `timm/resnet18.a1_in1k`.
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

    kind = retinanet.RetinaNet

    anchor_scales: Sequence[Positive] = (4, 5.04, 6.35)
    aspect_ratios: Sequence[Positive] = (0.5, 1, 2)

    def parts(self) -> _Parts:
        anchors = self.anchors(self.anchor_scales, self.aspect_ratios)
        return {"num_classes": self.num_classes, "anchor_generator": anchors}


class _Fcos(_Detector, name="fcos"):
    """FCOS (Tian et al., 2019), a detector without anchors, on any backbone.

    Its losses are divided by nine times the number of boxes, where torchvision divides by the
    number of matched points. This keeps the gradient independent of how a batch is split.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        num_classes: the number of object classes, without a background class. The task supplies it.
        backbone: the image classifier under the feature pyramid, as a name or `{NAME, ARGS}`.
            The default is `timm/resnet18.a1_in1k`.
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

    kind = fcos.FCOS

    head_depth: int = 4

    def parts(self) -> _Parts:
        if self.channels % 32:
            raise ValueError(
                f"channels must be a multiple of 32 for GroupNorm, not {self.channels}"
            )
        return {
            "num_classes": self.num_classes,
            "anchor_generator": self.anchors([1], [1]),
            "head": _PerBoxHead(self.channels, 1, self.num_classes, self.head_depth),
        }


class _PerBoxHead(fcos.FCOSHead):
    """Divides the losses by nine points per box, where torchvision divides by the matched points.

    A box matches about the 3×3 points around its centre, so the two numbers are close. Unlike the
    matched points, the boxes can be counted before the forward pass, which the trainer needs to
    weight chunks and processes exactly.
    """

    def compute_loss(
        self, targets: Any, head_outputs: object, anchors: object, matched_idxs: list[Tensor]
    ) -> dict[str, Tensor]:
        losses = super().compute_loss(targets, head_outputs, anchors, matched_idxs)
        matched: Any = sum((indices >= 0).sum() for indices in matched_idxs)
        factor = matched.clamp(1) / (9 * count_boxes(targets))
        return {name: loss * factor for name, loss in losses.items()}


def check_options(kind: type, options: Iterable[str], taken: Iterable[str] = ()) -> None:
    """Refuse the keywords that one of torchvision's detector classes would silently ignore."""
    names = inspect.signature(kind).parameters.keys() - taken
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
    heads.score_thresh = cfg.DETECTION.SCORE_THRESHOLD
    heads.nms_thresh = cfg.DETECTION.NMS_THRESHOLD
    heads.detections_per_img = cfg.DETECTION.MAX_DETECTIONS
    for name, module in model.named_modules():
        if name in ("head", "rpn.head") or name.endswith("_predictor"):
            module.register_forward_hook(_in_float32)
    if heads is not model:
        model.rpn.box_similarity = _box_iou
    model.learns = [
        f"{part}s" for part in ("mask", "keypoint") if getattr(heads, f"{part}_predictor", None)
    ]
    model.class_layers = []
    for name, weight in model.named_parameters():
        if _REGION_CLASSES.search(name):
            model.class_layers.append(ClassLayer(name, background="first"))
        elif _DENSE_CLASSES.search(name):
            head = model.head.classification_head
            is_ssd = isinstance(model, ssd.SSD)
            anchors = len(weight) // (head.num_columns if is_ssd else head.num_classes)
            model.class_layers.append(ClassLayer(name, anchors, "first" if is_ssd else None))
    return model


def _box_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    """torchvision's `box_iou` to the bit. Keeping x and y apart lets a CPU use its vectors."""
    ours, theirs = boxes.T[:, :, None], anchors.T.contiguous()[:, None]
    across, down = (ours[2:].minimum(theirs[2:]) - ours[:2].maximum(theirs[:2])).clamp_(0)
    shared = across * down
    return shared / (box_area(boxes)[:, None] + box_area(anchors) - shared)


def _in_float32(module: nn.Module, inputs: object, outputs: object) -> Any:
    """Cast a head's outputs to float32, because torchvision decodes boxes in the outputs' dtype."""
    return map_tensors(lambda each: each.float().contiguous(), outputs)

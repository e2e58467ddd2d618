"""What to suggest for a key that does not exist."""

from collections.abc import Iterator, Mapping

from toolkit.utils import did_you_mean
from toolkit.utils.arguments import USUAL_NAMES

from .plugins import installed_plugins

_NONE = "no equivalent; remove it"
_OPTION = "MODEL.ARGS.options."
_STRIDES = "MODEL.ARGS.strides, the strides of the pyramid's levels"
_CLASSES = "no need: the classes are read from the data"
_MASK_WIDTHS = "MODEL.ARGS.mask_widths, the channels of each convolution"
_AUGMENTATIONS = " in INPUT.AUGMENTATIONS"

# The keys of Detectron2 and pytorch_image_classification, with what this toolkit has for each. A
# section's entry covers all keys under it that have no entry of their own.
FOREIGN_KEYS = {
    "VERSION": _NONE,
    "GLOBAL": _NONE,
    "CUDNN_BENCHMARK": "CUDA.BENCHMARK, with DETERMINISTIC false",
    "VIS_PERIOD": "TENSORBOARD.IMAGES",
    "MODEL.META_ARCHITECTURE": "MODEL.NAME. For a detector, start from `_BASE_: detection/coco`",
    "MODEL.MASK_ON": "MODEL.NAME mask_rcnn for masks, and faster_rcnn for boxes alone",
    "MODEL.KEYPOINT_ON": "MODEL.NAME keypoint_rcnn",
    "MODEL.NUM_CLASSES": _CLASSES,
    "MODEL.LOAD_PROPOSALS": _NONE,
    "MODEL.PIXEL_MEAN": "INPUT.MEAN, in RGB order on the 0-1 scale",
    "MODEL.PIXEL_STD": "INPUT.STD, in RGB order on the 0-1 scale",
    "MODEL.BACKBONE": "MODEL.NAME, or for a detector MODEL.ARGS.backbone",
    "MODEL.BACKBONE.FREEZE_AT": "SOLVER.FREEZE, which names the layers",
    "MODEL.RESNETS": _NONE,
    "MODEL.RESNETS.DEPTH": "MODEL.ARGS.backbone, such as torchvision/resnet50",
    "MODEL.RESNETS.NUM_GROUPS": "MODEL.ARGS.backbone, such as torchvision/resnext101_32x8d",
    "MODEL.RESNETS.NORM": "MODEL.ARGS.freeze_norm and DISTRIBUTED.SYNC_BN",
    "MODEL.RESNETS.OUT_FEATURES": _STRIDES,
    "MODEL.FPN": _NONE,
    "MODEL.FPN.IN_FEATURES": _STRIDES,
    "MODEL.FPN.OUT_CHANNELS": "MODEL.ARGS.channels",
    "MODEL.PROPOSAL_GENERATOR": _NONE,
    "MODEL.ANCHOR_GENERATOR": _NONE,
    "MODEL.ANCHOR_GENERATOR.SIZES": "MODEL.ARGS.anchor_scales, as multiples of a level's stride",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": "MODEL.ARGS.aspect_ratios, one list for all levels",
    "MODEL.RPN": _NONE,
    "MODEL.RPN.IN_FEATURES": _STRIDES,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": f"{_OPTION}rpn_pre_nms_top_n_train",
    "MODEL.RPN.PRE_NMS_TOPK_TEST": f"{_OPTION}rpn_pre_nms_top_n_test",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": f"{_OPTION}rpn_post_nms_top_n_train",
    "MODEL.RPN.POST_NMS_TOPK_TEST": f"{_OPTION}rpn_post_nms_top_n_test",
    "MODEL.RPN.NMS_THRESH": f"{_OPTION}rpn_nms_thresh",
    "MODEL.RPN.IOU_THRESHOLDS": f"{_OPTION}rpn_bg_iou_thresh and rpn_fg_iou_thresh",
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": f"{_OPTION}rpn_batch_size_per_image",
    "MODEL.RPN.POSITIVE_FRACTION": f"{_OPTION}rpn_positive_fraction",
    "MODEL.ROI_HEADS": _NONE,
    "MODEL.ROI_HEADS.NUM_CLASSES": _CLASSES,
    "MODEL.ROI_HEADS.IOU_THRESHOLDS": f"{_OPTION}box_bg_iou_thresh and box_fg_iou_thresh",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": f"{_OPTION}box_batch_size_per_image",
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": f"{_OPTION}box_positive_fraction",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "DETECTION.SCORE_THRESHOLD",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "DETECTION.NMS_THRESHOLD",
    "MODEL.ROI_BOX_HEAD": _NONE,
    "MODEL.ROI_BOX_HEAD.FC_DIM": "MODEL.ARGS.head_width",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": f"{_OPTION}bbox_reg_weights",
    "MODEL.ROI_BOX_CASCADE_HEAD": _NONE,
    "MODEL.ROI_MASK_HEAD": _NONE,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": _MASK_WIDTHS,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": _MASK_WIDTHS,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": "MODEL.ARGS.mask_size, which is twice that",
    "MODEL.ROI_KEYPOINT_HEAD": _NONE,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": "MODEL.ARGS.keypoint_widths",
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": "no need: the keypoints are read from the data",
    "MODEL.SEM_SEG_HEAD": _NONE,
    "MODEL.PANOPTIC_FPN": _NONE,
    "MODEL.RETINANET": _NONE,
    "MODEL.RETINANET.NUM_CLASSES": _CLASSES,
    "MODEL.RETINANET.IN_FEATURES": _STRIDES,
    "MODEL.RETINANET.IOU_THRESHOLDS": f"{_OPTION}bg_iou_thresh and fg_iou_thresh",
    "MODEL.RETINANET.TOPK_CANDIDATES_TEST": f"{_OPTION}topk_candidates",
    "MODEL.RETINANET.SCORE_THRESH_TEST": "DETECTION.SCORE_THRESHOLD",
    "MODEL.RETINANET.NMS_THRESH_TEST": "DETECTION.NMS_THRESHOLD",
    "INPUT.RANDOM_FLIP": f"RandomHorizontalFlip or RandomVerticalFlip{_AUGMENTATIONS}",
    "INPUT.CROP": f"RandomCrop{_AUGMENTATIONS}",
    "INPUT.MIN_SIZE_TRAIN": f"the min_size of RandomShortestSize{_AUGMENTATIONS}",
    "INPUT.MAX_SIZE_TRAIN": f"the max_size of RandomShortestSize{_AUGMENTATIONS}",
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": _NONE,
    "INPUT.MIN_SIZE_TEST": "INPUT.SIZE, as [shorter side, limit of the longer side]",
    "INPUT.MAX_SIZE_TEST": "INPUT.SIZE, as [shorter side, limit of the longer side]",
    "INPUT.FORMAT": "no need: colour images are RGB",
    "INPUT.MASK_FORMAT": "no need: polygons and run-length masks are both read",
    "DATASETS.PROPOSAL_FILES_TRAIN": _NONE,
    "DATASETS.PROPOSAL_FILES_TEST": _NONE,
    "DATALOADER.SAMPLER_TRAIN": "DATALOADER.SAMPLER",
    "DATALOADER.ASPECT_RATIO_GROUPING": "DATALOADER.SAMPLER grouped, with by: aspect_ratios",
    "DATALOADER.REPEAT_THRESHOLD": "DATALOADER.SAMPLER repeat_factor, with threshold",
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": "no equivalent: images without objects are trained on",
    "SOLVER.LR_SCHEDULER_NAME": "SOLVER.SCHEDULER.NAME, such as multistep or cosine",
    "SOLVER.STEPS": "SOLVER.SCHEDULER.ARGS.milestones, with the scheduler multistep",
    "SOLVER.GAMMA": "SOLVER.SCHEDULER.ARGS.gamma, with the scheduler multistep",
    "SOLVER.BASE_LR_END": "SOLVER.SCHEDULER.ARGS.min_factor, as a share of BASE_LR",
    "SOLVER.NESTEROV": "SOLVER.OPTIMIZER.ARGS.nesterov",
    "SOLVER.WARMUP_ITERS": "SOLVER.WARMUP",
    "SOLVER.WARMUP_METHOD": "SOLVER.WARMUP_POWER, where 1 is linear",
    "SOLVER.WEIGHT_DECAY_NORM": "SOLVER.DECAY_NORMS_AND_BIASES",
    "SOLVER.WEIGHT_DECAY_BIAS": "SOLVER.DECAY_NORMS_AND_BIASES",
    "SOLVER.BIAS_LR_FACTOR": "SOLVER.LR_MULTIPLIERS, as {'*.bias': 2}",
    "SOLVER.CLIP_GRADIENTS": "no clipping by value or by each parameter's norm. "
    "SOLVER.CLIP_GRAD_NORM limits the norm of all gradients together",
    "SOLVER.REFERENCE_WORLD_SIZE": "no need: IMS_PER_BATCH is the same for any process count",
    "TEST.DETECTIONS_PER_IMAGE": "DETECTION.MAX_DETECTIONS",
    "TEST.EXPECTED_RESULTS": _NONE,
    "TEST.KEYPOINT_OKS_SIGMAS": "DETECTION.KEYPOINT_SIGMAS",
    "TEST.AUG": "TEST.FLIP and DETECTION.TEST_SIZES",
    "TEST.PRECISE_BN": "precise_bn in HOOKS, with steps",
    "TEST.BATCH_SIZE": "TEST.IMS_PER_BATCH",
    "TRAIN.SUBDIVISION": "SOLVER.ACCUMULATION_STEPS",
}


def describe_unknown_key(
    prefix: str, name: str, value: object, section: Mapping[str, object]
) -> str:
    """Return the error for the unknown key `name` of `section`, whose dotted path is `prefix`.

    A section of another toolkit gets a line for each key under it.
    """
    if not prefix and name.lower() in installed_plugins():
        return f"There is no key {name}. Add {name.lower()} to PLUGINS."
    close = did_you_mean(name, section, list_up_to=0)
    hints = {path: _foreign_hint(path) for path in _leaves(prefix + name, value)}
    # Under a section that is only mistyped, such as SOLVR, the keys themselves may be right.
    is_mistyped_section = close and isinstance(value, Mapping) and not _foreign_hint(prefix + name)
    if any(hints.values()) and not is_mistyped_section:
        return "\n".join(f"There is no key {path}. {hint}".rstrip() for path, hint in hints.items())
    hint = close or did_you_mean(name, section, list_up_to=30)
    if "ARGS" in section and not close:
        # Arguments are written in lower case, so a key in capitals is probably not meant as one.
        place = f"write {prefix}ARGS.{name}" if name.islower() else f"it goes under {prefix}ARGS"
        hint = f"If it is an argument that `toolkit list` shows for the component, {place}."
    for inner, child in section.items():
        if isinstance(child, Mapping) and name.upper() in child and name.upper() != "NAME":
            hint = f"Did you mean {prefix}{inner}.{name.upper()}?"
            break
    return f"There is no key {prefix}{name}. {hint}".rstrip()


def _foreign_hint(path: str) -> str:
    parts = path.upper().split(".")
    for length in range(len(parts), 0, -1):
        if ours := FOREIGN_KEYS.get(".".join(parts[:length])):
            return f"For that, this toolkit has {ours}."
    # A plugin's section may have a rate or a batch size of its own.
    is_general = len(parts) == 1 or parts[0] in ("SOLVER", "TRAIN", "SCHEDULER", "DATALOADER")
    ours = USUAL_NAMES.get(parts[-1].lower())
    return f"Did you mean {ours}?" if ours and is_general else ""


def _leaves(path: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, child in value.items():
            yield from _leaves(f"{path}.{name}", child)
    else:
        yield path

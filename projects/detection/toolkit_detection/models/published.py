"""torchvision's detectors with their COCO weights, as `torchvision/maskrcnn_resnet50_fpn[.TAG]`."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torchvision import models
from torchvision.ops import MultiScaleRoIAlign

from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode, pretrained_weights_wanted
from toolkit.utils import Settings, UserError

from .batching import Batching
from .from_torchvision import check_options, prepare
from .heads import for_classes, published_facts

# The first weights of these were trained with nothing added to BatchNorm's variances.
_WITHOUT_EPSILON = "fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet"
_PROBE = (64, 64)
_COCO_KEYPOINTS = 17


def published_detector(
    name: str,
    weights: models.WeightsEnum,
    /,
    cfg: CfgNode,
    classes: Sequence[str] = (),
    keypoint_names: Sequence[str] = (),
    pretrained: bool = True,
    options: Settings | None = None,
) -> nn.Module:
    """One of torchvision's detectors that were trained on COCO.

    Args:
        name: torchvision's name for the architecture.
        weights: torchvision's entry for the weights.
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        classes: the class names, which the task supplies. A class that COCO has too keeps its
            weights. By default the classes are COCO's.
        keypoint_names: the name of each keypoint, which the task supplies. The last layer for
            keypoints is replaced unless there are 17, as in COCO.
        pretrained: start from the published weights, which are downloaded once and cached, and
            freeze the BatchNorm layers.
        options: further arguments of torchvision's class. Image sizes, normalisation and the
            thresholds for detections are refused here, because `INPUT` and `DETECTION` set them.

    Returns:
        torchvision's own module. Only an SSD resizes its images, to the one size that it takes.

    Raises:
        UserError: if the weights cannot be downloaded.
        ValueError: if `options` has a name that is not allowed.
    """
    # The one-stage detectors with sigmoids have a row for the background too, but never use it.
    first = int(not name.startswith(("retinanet", "fcos")))
    facts = published_facts(dict(enumerate(weights.meta["categories"][first:], first)))
    old = facts["classes"]
    new = list(classes) or old
    arguments = {"weights_backbone": None, "num_classes": first + len(new), **(options or {})}
    if "keypoint_names" in weights.meta:
        facts["keypoint_names"] = weights.meta["keypoint_names"]
        arguments["num_keypoints"] = len(keypoint_names or facts["keypoint_names"])
    model = prepare(models.get_model(name, **arguments), cfg)
    check_options(type(model), options or {})
    own = model.transform
    facts["shorter_side"] = own.min_size[-1]
    if own.fixed_size is None:
        model.transform = Batching(cfg, {"mean": own.image_mean, "std": own.image_std}, 32)
    for module in model.modules():
        if pretrained and isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
            if name.removesuffix("_resnet50_fpn") in _WITHOUT_EPSILON and weights.name == "COCO_V1":
                module.eps = torch.finfo().tiny  # torch refuses 0.
        if isinstance(module, MultiScaleRoIAlign):
            # Its first call fixes its scales, and a batch with much padding would give wrong ones.
            with evaluation_mode(model):
                module(model.backbone(torch.zeros(1, 3, *_PROBE)), [torch.zeros(0, 4)], [_PROBE])
    if pretrained:
        model.published = facts
    if pretrained and pretrained_weights_wanted():
        try:
            state = weights.get_state_dict(check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The weights of torchvision/{name} could not be downloaded or read ({error}). Run "
                f"once with a connection, or copy {weights.url} into "
                f"{torch.hub.get_dir()}/checkpoints."
            ) from error
        if arguments.get("num_keypoints", _COCO_KEYPOINTS) != _COCO_KEYPOINTS:
            state |= model.roi_heads.keypoint_predictor.state_dict(
                prefix="roi_heads.keypoint_predictor."
            )
        model.load_state_dict(for_classes(state, model, old, new, name))
    return model


for _name in models.list_models(models.detection):
    for _tag, _weights in models.get_model_weights(_name).__members__.items():
        MODEL_REGISTRY.register(
            partial(published_detector, _name, _weights),
            name=f"torchvision/{_name}.{_tag}".removesuffix(".DEFAULT"),
        )

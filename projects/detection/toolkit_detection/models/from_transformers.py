"""The detectors of Hugging Face's transformers, such as DETR."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, clip_boxes_to_image

from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY, pretrained_weights_wanted
from toolkit.utils import UserError, did_you_mean, require

from .batching import Batching, count_boxes
from .heads import ClassLayer, for_classes, report_new_head

# These models take a mask of the unpadded pixels, and predict boxes relative to that region. For
# the other models, each image is stretched to fill the padded size.
_TAKING_A_MASK = {"detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer"}
_COARSEST_STRIDE = 32
_CLASSES, _BOXES = "classification", "bbox_regression"


@MODEL_REGISTRY.register(name="hf_detector")
class TransformersDetector(nn.Module):
    """A detector from Hugging Face's transformers, such as DETR.

    It wraps a model of `AutoModelForObjectDetection`, so that the model is called as torchvision's
    detectors are.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        classes: the class names. The task supplies them.
        name: a model's name on the hub, or a folder that `save_pretrained` wrote.
        pretrained: start from the published weights. If the classes differ, the class layers are
            replaced, except for the rows of classes with the same name.
        options: changes to the model's config, such as `num_queries` or `auxiliary_loss`.
        blueprint: the model's config and normalisation as JSON. The task stores this in checkpoints
            and supplies it again, so that rebuilding needs neither the hub nor the folder.

    Attributes:
        detector: transformers' own model.

    Raises:
        UserError: if transformers or scipy is not installed, or `name` cannot be loaded.
        ValueError: if `name` is not a detector, or an option is unknown or does not fit the
            pretrained weights.
    """

    def __init__(
        self,
        cfg: CfgNode,
        classes: Sequence[str],
        name: str,
        pretrained: bool = True,
        options: Mapping[str, Any] | None = None,
        blueprint: str | None = None,
    ) -> None:
        super().__init__()
        library = require("transformers", extra="detection")
        require("scipy", extra="detection")  # for the matching in the loss
        name = os.path.expanduser(name)
        self.blueprint = blueprint or _read_blueprint(library, name)
        described = json.loads(self.blueprint)
        published = library.AutoConfig.for_model(**described["config"])
        config = _changed(published, options or {})
        self.detector = _build(library, config, classes)
        layers = _class_layers(library, config, self.detector, classes)
        self.class_layers = [layer._replace(name=f"detector.{layer.name}") for layer in layers]
        self.takes_mask = config.model_type in _TAKING_A_MASK
        self.has_background = all(layer.background for layer in layers)
        self.batching = Batching(cfg, described, 1 if self.takes_mask else _COARSEST_STRIDE)
        self.threshold, self.limit = cfg.DETECTION.SCORE_THRESHOLD, cfg.DETECTION.MAX_DETECTIONS
        if pretrained and pretrained_weights_wanted():
            self._load(library, name, published, layers, classes)

    def _load(
        self, library: Any, name: str, config: Any, layers: list[ClassLayer], classes: Sequence[str]
    ) -> None:
        try:
            source = library.AutoModelForObjectDetection.from_pretrained(name, config=config)
        except OSError as error:
            raise _unavailable(name, error) from error
        old = [config.id2label.get(label, "") for label in range(config.num_labels)]
        if old != list(classes):
            report_new_head(name, old, classes)
        weights = for_classes(source.state_dict(), self.detector.state_dict(), layers, old, classes)
        try:
            self.detector.load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"with these options, its weights no longer fit: {error}") from error

    def forward(self, images: Sequence[Tensor], targets: Sequence[Any] | None = None) -> Any:
        """Compute the losses if there are targets, and the detections otherwise.

        Args:
            images: RGB images (3, H, W) of any sizes, with values from 0 to 1.
            targets: for each image, a dict of `boxes` (N, 4: corners in pixels) and `labels` (N,).

        Returns:
            A dict of scalar losses, or a list with each image's `boxes`, `scores` and `labels`.
        """
        batch, _ = self.batching(images, targets)
        pixels, sizes = batch.tensors, batch.image_sizes
        if self.takes_mask:
            mask = torch.zeros_like(pixels[:, 0], dtype=torch.int64)
            for own, (height, width) in zip(mask, sizes, strict=True):
                own[:height, :width] = 1
            inputs = {"pixel_values": pixels, "pixel_mask": mask}
        else:
            parts = (each[None, :, :h, :w] for each, (h, w) in zip(pixels, sizes, strict=True))
            stretched = [F.interpolate(part, pixels.shape[2:], mode="bilinear") for part in parts]
            inputs = {"pixel_values": torch.cat(stretched)}
        if targets is None:
            outputs = self.detector(**inputs)
            return list(map(self._detections, outputs.logits, outputs.pred_boxes, sizes))
        labels = [
            {
                "class_labels": target["labels"],
                "boxes": box_convert(target["boxes"], "xyxy", "cxcywh") / _sides(size, pixels),
            }
            for target, size in zip(targets, sizes, strict=True)
        ]
        return self._losses(self.detector(**inputs, labels=labels), targets)

    def _losses(self, outputs: Any, targets: Sequence[Any]) -> dict[str, Tensor]:
        """Split the model's total loss into terms that each have one denominator in `count`."""
        per_box = max(sum(len(target["labels"]) for target in targets), 1) / count_boxes(targets)
        if not self.has_background:
            return {"total": outputs.loss * per_box}
        classes = sum(v for name, v in outputs.loss_dict.items() if name.startswith("loss_ce"))
        return {_CLASSES: classes, _BOXES: (outputs.loss - classes) * per_box}

    def count(self, targets: Sequence[Any]) -> Any:
        """Compute the denominators of the losses, by which the chunks of a batch are weighted.

        Args:
            targets: the targets of one chunk.

        Returns:
            The number of boxes, with an empty image counted as one. For a model with a background
            class, such as DETR, a dict with a count for each loss: its class loss is a mean over
            queries, in which an unmatched query has the weight `eos_coefficient`.
        """
        if not self.has_background:
            return count_boxes(targets)
        config = self.detector.config
        queries = getattr(config, "num_queries", None) or config.num_detection_tokens
        matched = sum(min(len(target["labels"]), queries) for target in targets)
        unmatched = queries * len(targets) - matched
        return {
            _CLASSES: matched + config.eos_coefficient * unmatched,
            _BOXES: count_boxes(targets),
        }

    def _detections(self, logits: Tensor, boxes: Tensor, size: tuple[int, int]) -> dict[str, Any]:
        if self.has_background:  # a query has one class, or none
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            scores, queries = scores.topk(min(self.limit, len(scores)))
            labels = labels[queries]
        else:
            scores, places = logits.sigmoid().flatten().topk(min(self.limit, logits.numel()))
            queries, labels = places // logits.shape[1], places % logits.shape[1]
        corners = box_convert(boxes[queries], "cxcywh", "xyxy") * _sides(size, boxes)
        found = {"boxes": clip_boxes_to_image(corners, size), "scores": scores, "labels": labels}
        return {key: value[scores > self.threshold] for key, value in found.items()}


def _sides(size: tuple[int, int], like: Tensor) -> Tensor:
    return torch.tensor([size[1], size[0]] * 2).to(like.device, non_blocking=True)


def _read_blueprint(library: Any, name: str) -> str:
    """The model's config, and the `mean` and `std` that it expects, as JSON."""
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unavailable(name, error) from error
    if type(config) not in library.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ValueError(f"{name} is a {config.model_type}, which is no detector")
    described = {"config": json.loads(config.to_json_string(use_diff=False))}
    # The detector's weights include the backbone's, so do not download those separately.
    if "use_pretrained_backbone" in described["config"]:
        described["config"]["use_pretrained_backbone"] = False
    if os.path.isdir(name) and not any("processor" in each for each in os.listdir(name)):
        return json.dumps(described)
    processor, _ = library.ImageProcessingMixin.get_image_processor_dict(name)
    if processor.get("do_normalize", True):
        described |= {"mean": processor.get("image_mean"), "std": processor.get("image_std")}
    else:
        described |= {"mean": [0.0], "std": [1.0]}
    return json.dumps(described)


def _unavailable(name: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0]
    return UserError(
        f"MODEL.ARGS.name: cannot load {name} ({reason}). Check the name and the connection, or "
        "give a folder that save_pretrained wrote."
    )


def _changed(config: Any, options: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for option, value in options.items():
        if not hasattr(config, option):
            hint = did_you_mean(option, config.to_dict())
            raise ValueError(f"its config has no option {option!r}. {hint}")
        setattr(config, option, value)
    return config


def _build(library: Any, config: Any, classes: Sequence[str]) -> Any:
    names = dict(enumerate(classes))
    labels = {"id2label": names, "label2id": {name: label for label, name in names.items()}}
    return library.AutoModelForObjectDetection.from_config(_changed(config, labels)).float()


def _class_layers(
    library: Any, config: Any, model: Any, classes: Sequence[str]
) -> list[ClassLayer]:
    """Find the class layers: the weights whose shape changes when one class is added."""
    with torch.device("meta"):
        wider = _build(library, config, [*classes, ""]).state_dict()
    return [
        ClassLayer(name, background="last" if len(weight) > len(classes) else None)
        for name, weight in model.state_dict().items()
        if weight.shape != wider[name].shape
    ]

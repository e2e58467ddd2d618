"""The detectors and instance segmenters of Hugging Face's transformers."""

import json
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, clip_boxes_to_image

from toolkit.config import CfgNode
from toolkit.modeling import MODEL_REGISTRY, hub, pretrained_weights_wanted
from toolkit.utils import Settings, Size, did_you_mean, require

from ..geometry import Objects
from .batching import Batching, count_boxes, round_up
from .heads import ClassLayer, for_classes, published_facts

# These models take a mask of the unpadded pixels, and predict boxes relative to that region. For
# the other models, each image is stretched to fill the input.
_TAKING_A_MASK = {"detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer"}
_SEGMENTERS = {"maskformer", "mask2former"}
_COARSEST_STRIDE = 32


@MODEL_REGISTRY.register("hf_detector")
class TransformersDetector(nn.Module):
    """A detector or an instance segmenter of transformers, such as RT-DETR or Mask2Former.

    It wraps a model of `AutoModelForObjectDetection`, or a MaskFormer or Mask2Former, so that the
    model is called as torchvision's detectors are. If the model's image processor stretches all
    images to one size, so does this class: to `INPUT.SIZE`, or else to the processor's size.

    Args:
        cfg: the config, for the `DETECTION` thresholds and the normalisation. The task supplies it.
        name: a model's name on the hub, or a folder that `save_pretrained` wrote.
        classes: the class names. The task supplies them. By default they are the model's own.
        pretrained: start from the published weights. If the classes differ, the class layers are
            replaced, except for the rows of classes with the same name.
        options: changes to the model's config, such as `num_queries` or `auxiliary_loss`.
        blueprint: the model's config and preprocessing as JSON. The task stores this in checkpoints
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
        name: str,
        classes: Sequence[str] = (),
        pretrained: bool = True,
        options: Settings | None = None,
        blueprint: str | None = None,
    ) -> None:
        super().__init__()
        library = require("transformers", extra="detection")
        require("scipy", extra="detection")  # for the matching in the loss
        self.blueprint = blueprint or _read_blueprint(library, name)
        described = json.loads(self.blueprint)
        original = hub.build_config(library, described["config"])
        self.segments = original.model_type in _SEGMENTERS
        self.learns = ["masks"] if self.segments else []
        self.loader = library.AutoModelForObjectDetection
        if self.segments:
            self.loader = library.AutoModelForUniversalSegmentation
        elif type(original) not in library.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise ValueError(f"{name} is a {original.model_type}, which is no detector")
        for option in options or {}:
            if not hasattr(original, option):
                hint = did_you_mean(option, original.to_dict())
                raise ValueError(f"its config has no option {option!r}. {hint}")

        self.processor = described.get("processor", {})
        size = self.processor["size"] if self.processor.get("do_resize") else {}
        self.fixed_size = None
        if "height" in size:
            sides = cfg.INPUT.SIZE or (size["height"], size["width"])
            self.fixed_size = [round_up(side, _COARSEST_STRIDE) for side in (sides[0], sides[-1])]
        names = {label: original.id2label.get(label, "") for label in range(original.num_labels)}
        facts = published_facts(names, size.get("shortest_edge") or size.get("height") or 800)
        old = facts["classes"]
        new = list(classes) or old

        def build(classes: Sequence[str]) -> Any:
            config = hub.build_config(library, described["config"])
            config.update({**(options or {}), "id2label": dict(enumerate(classes))})
            config.label2id = {name: label for label, name in enumerate(classes)}
            return self.loader.from_config(config).float()

        self.detector = build(new)
        # The class layers are the weights whose shape changes when one class is added.
        with torch.device("meta"):
            wider = build([*new, ""]).state_dict(prefix="detector.")
        self.class_layers = [
            ClassLayer(key, background="last" if len(weight) > len(new) else None)
            for key, weight in self.state_dict().items()
            if weight.shape != wider[key].shape
        ]
        self.has_background = all(layer.background for layer in self.class_layers)
        self._shape_term = "mask" if self.segments else "bbox_regression"
        self.takes_mask = original.model_type in _TAKING_A_MASK and not self.fixed_size
        self.batching = Batching(cfg, described, 1 if self.takes_mask else _COARSEST_STRIDE)
        self.score_thresh = cfg.DETECTION.SCORE_THRESHOLD
        self.limit = cfg.DETECTION.MAX_DETECTIONS
        if pretrained:
            self.published = facts
        if pretrained and pretrained_weights_wanted():
            source, _ = hub.load_model(self.loader, name, config=original)
            weights = source.state_dict(prefix="detector.")
            try:
                self.load_state_dict(for_classes(weights, self, old, new, name))
            except RuntimeError as error:
                raise ValueError(f"with these options, its weights do not fit: {error}") from error

    def forward(self, images: Sequence[Tensor], targets: Sequence[Objects] | None = None) -> Any:
        """Compute the losses if there are targets, and the detections otherwise.

        Args:
            images: RGB images (3, H, W) of any sizes, with values from 0 to 1.
            targets: for each image, a dict of `boxes` (N, 4: corners in pixels), `labels` (N,) and,
                for a segmenter, `masks` (N, H, W).

        Returns:
            A dict of scalar losses, or a list with each image's `boxes`, `scores` and `labels`, and
            a segmenter's `masks`.
        """
        batch, _ = self.batching(images, targets)
        pixels = batch.tensors
        sizes = batch.image_sizes
        shape = self.fixed_size or pixels.shape[2:]
        inputs = {}
        if self.takes_mask:
            masks = [
                F.pad(torch.ones_like(image[0]), (0, shape[1] - w, 0, shape[0] - h))
                for image, (h, w) in zip(images, sizes, strict=True)
            ]
            inputs["pixel_mask"] = torch.stack(masks).long()
        else:
            parts = (pixels[row, None, :, :h, :w] for row, (h, w) in enumerate(sizes))
            pixels = torch.cat([F.interpolate(part, shape, mode="bilinear") for part in parts])
        if targets is None:
            outputs = self.detector(pixels, **inputs)
            return [self._detections(outputs, row, size) for row, size in enumerate(sizes)]

        labels = [target["labels"] for target in targets]
        terms = []
        if self.segments:
            masks = [
                F.interpolate(target["masks"][:, None].float(), shape, mode="bilinear")[:, 0]
                for target in targets
            ]
            # A segmenter returns only the total, so the terms are taken from its criterion.
            with self.detector.criterion.register_forward_hook(lambda *call: terms.append(call[2])):
                outputs = self.detector(pixels, mask_labels=masks, class_labels=labels)
        else:
            truths = [
                {
                    "class_labels": target["labels"],
                    "boxes": box_convert(target["boxes"], "xyxy", "cxcywh") / _sides(size, pixels),
                }
                for target, size in zip(targets, sizes, strict=True)
            ]
            outputs = self.detector(pixels, **inputs, labels=truths)
            terms.append(outputs.loss_dict)
        # The model's total loss is split into terms that each have one denominator in `count`.
        total = outputs.loss.sum()
        per_box = (sum(map(len, labels)) or 1) / count_boxes(targets)
        if not self.has_background:
            return {"total": total * per_box}
        prefixes = "loss_ce", "loss_cross_entropy"
        classes = sum(own[name] for own in terms for name in own if name.startswith(prefixes))
        return {"classification": classes, self._shape_term: (total - classes) * per_box}

    def count(self, targets: Sequence[Objects]) -> int | dict[str, float]:
        """Compute the denominators of the losses, by which the chunks of a batch are weighted.

        Args:
            targets: the targets of one chunk.

        Returns:
            The number of objects, with an empty image counted as one. For a model with a background
            class, such as DETR, a dict with a count for each loss: its class loss is a mean over
            queries, in which an unmatched query has a lower weight.
        """
        if not self.has_background:
            return count_boxes(targets)
        config = self.detector.config
        decoder = getattr(config, "decoder_config", config)
        queries = getattr(decoder, "num_queries", None) or config.num_detection_tokens
        weight = config.no_object_weight if self.segments else config.eos_coefficient
        matched = sum(min(len(target["labels"]), queries) for target in targets)
        return {
            "classification": matched + weight * (queries * len(targets) - matched),
            self._shape_term: count_boxes(targets),
        }

    def _detections(self, outputs: Any, row: int, size: Size) -> Objects:
        logits = (outputs.class_queries_logits if self.segments else outputs.logits)[row]
        scores = logits.softmax(1)[:, :-1] if self.has_background else logits.sigmoid()
        if self.has_background and not self.segments:  # A query has one class, or none.
            scores = scores * (scores == scores.amax(1, keepdim=True))
        num_classes = scores.shape[1]
        scores, places = scores.flatten().topk(min(self.limit, scores.numel()))
        queries = places // num_classes
        found = {"labels": places % num_classes}
        if self.segments:
            masks = outputs.masks_queries_logits[row][queries, None]
            found["masks"] = masks.sigmoid()
            is_inside = masks > 0
            axes = 1, 2, 3
            scores = scores * (found["masks"] * is_inside).sum(axes) / (is_inside.sum(axes) + 1e-6)
            # A few masks at a time are stretched to the image's size, to keep memory modest.
            # torch exports an uneven split to ONNX wrongly, so a traced graph takes them all.
            parts = [masks] if torch.jit.is_tracing() else masks.split(10)
            boxes = torch.cat([_boxes_around(part, size) for part in parts])
        else:
            boxes = box_convert(outputs.pred_boxes[row][queries], "cxcywh", "xyxy")
            boxes = clip_boxes_to_image(boxes * _sides(size, boxes), size)
        order = scores.argsort(descending=True)
        order = order[scores[order] > self.score_thresh]
        found.update(boxes=boxes, scores=scores)
        return {key: value[order] for key, value in found.items()}


def _boxes_around(logits: Tensor, size: Size) -> Tensor:
    """The boxes (N, 4) in which `logits` (N, 1, h, w) are positive, once stretched to `size`."""
    stretched = F.interpolate(logits, list(size), mode="bilinear")[:, 0]
    lines = [(stretched.amax(axis) > 0).float() for axis in (1, 2)]
    ends = [line.shape[1] - line.flip(1).argmax(1) for line in lines]
    return torch.stack([line.argmax(1) for line in lines] + ends, 1).float()


def _sides(size: Size, like: Tensor) -> Tensor:
    # Stacking keeps the sides variable in a traced graph, where a list would fix them.
    sides = torch.stack([torch.as_tensor(side) for side in size[::-1] * 2])
    return sides.to(like.device, non_blocking=True)


def _read_blueprint(library: Any, name: str) -> str:
    """The model's config, image processor, `mean` and `std`, as JSON."""
    config = json.loads(hub.load(library.AutoConfig, name).to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    # The detector's weights include the backbone's, so do not download those separately.
    if "use_pretrained_backbone" in config:
        config["use_pretrained_backbone"] = False
    folder = os.path.expanduser(name)
    if os.path.isdir(folder) and not any("processor" in each for each in os.listdir(folder)):
        return json.dumps({"config": config})
    processor = json.loads(hub.load(library.AutoImageProcessor, name).to_json_string())
    mean, std = [0.0], [1.0]
    if processor.get("do_normalize"):
        mean, std = processor["image_mean"], processor["image_std"]
    return json.dumps({"config": config, "processor": processor, "mean": mean, "std": std})

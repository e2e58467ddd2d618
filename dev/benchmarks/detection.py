"""Times a training step against a plain loop around torchvision's Faster R-CNN or Mask R-CNN.

    python -m dev.benchmarks.detection --data nuclei DATASETS.ROOT FOLDER

The trainer and the plain loop alternate step by step, so that other load on the machine slows both
equally. Each step includes reading its four images.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from pycocotools import mask as coco_masks
from torch import nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.transforms.v2 import functional

from toolkit.config import get_cfg, load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.utils import ArgumentParser, exit_status, number, require

_WARM_UP = 3
_BACKBONE, _RATIOS, _BATCH = "resnet18.a1_in1k", (0.5, 1.0, 2.0), 4


class _Detector(NamedTuple):
    """The R-CNN that both sides train."""

    size: tuple[int, int]
    strides: tuple[int, int]
    channels: int
    anchor_scales: tuple[float, ...]
    freeze_norm: bool
    mask_widths: tuple[int, ...] = ()

    def overrides(self) -> list[Any]:
        # These are torchvision's defaults, except for the number of sampled regions.
        options = {
            "rpn_pre_nms_top_n_train": 2000,
            "rpn_post_nms_top_n_train": 2000,
            "box_batch_size_per_image": 96,
            "box_positive_fraction": 0.25,
        }
        arguments = {
            "backbone": f"timm/{_BACKBONE}",
            "strides": self.strides,
            "channels": self.channels,
            "anchor_scales": self.anchor_scales,
            "aspect_ratios": _RATIOS,
            "head_width": 256,
            "freeze_norm": self.freeze_norm,
            "options": options,
        }
        if self.mask_widths:
            arguments |= {"mask_widths": self.mask_widths, "mask_size": 28}
        settings = {
            "MODEL.ARGS": arguments,
            "INPUT.SIZE": self.size,
            "INPUT.AUGMENTATIONS": ["RandomHorizontalFlip"],
            "SOLVER.FREEZE": [],
            "SOLVER.IMS_PER_BATCH": _BATCH,
            "SOLVER.AMP.ENABLED": False,
            "EMA.ENABLED": False,
            "EMA.DECAY": get_cfg().EMA.DECAY,
        }
        return list(itertools.chain.from_iterable(settings.items()))


_DETECTORS = {
    "bccd": _Detector((240, 320), (8, 16), 96, (2.5, 4.375, 8.75), freeze_norm=True),
    "nuclei": _Detector((256, 256), (4, 8), 64, (1.5, 2.6, 4.5), False, mask_widths=(48, 48)),
}


class _PlainBackbone(nn.Module):
    def __init__(self, detector: _Detector) -> None:
        super().__init__()
        timm = require("timm", extra="detection")
        stages = [stride.bit_length() - 2 for stride in detector.strides]
        self.body = timm.create_model(_BACKBONE, True, features_only=True, out_indices=stages)
        self.out_channels = detector.channels
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), self.out_channels)

    def forward(self, images: torch.Tensor) -> Any:
        return self.fpn(OrderedDict(zip("01", self.body(images), strict=True)))


def _plain_model(detector: _Detector, num_classes: int) -> nn.Module:
    sizes = [[scale * stride for scale in detector.anchor_scales] for stride in detector.strides]
    parts = {
        "min_size": detector.size[0],
        "max_size": detector.size[1],
        "rpn_anchor_generator": AnchorGenerator(sizes, (_RATIOS,) * 2),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 7, 2),
        "box_head": TwoMLPHead(detector.channels * 7**2, 256),
        "box_predictor": FastRCNNPredictor(256, num_classes + 1),
        "box_batch_size_per_image": 96,
    }
    if widths := detector.mask_widths:
        parts["mask_roi_pool"] = MultiScaleRoIAlign(["0", "1"], 14, 2)
        parts["mask_head"] = MaskRCNNHeads(detector.channels, widths, 1)
        parts["mask_predictor"] = MaskRCNNPredictor(widths[-1], widths[-1], num_classes + 1)
    model: nn.Module = (MaskRCNN if widths else FasterRCNN)(_PlainBackbone(detector), **parts)
    for layer in model.modules():
        if detector.freeze_norm and isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    return model


def _plain_steps(detector: _Detector, dataset: Any) -> Iterator[None]:
    """The loop that one would write without the toolkit. It yields after each step."""
    model = _plain_model(detector, len(dataset.classes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    annotations = itertools.cycle([dataset[index][1] for index in range(64)])
    while True:
        images, targets = [], []
        for each in itertools.islice(annotations, _BATCH):
            image = functional.pil_to_tensor(Image.open(each["path"]).convert("RGB")) / 255
            boxes = each["boxes"].float()
            target = {"boxes": boxes, "labels": each["labels"] + 1}
            if detector.mask_widths:
                masks = coco_masks.decode(each["masks"]).transpose(2, 0, 1)
                target["masks"] = torch.from_numpy(masks.copy())
            if torch.rand(()) < 0.5:
                image, boxes[:, [2, 0]] = image.flip(2), image.shape[2] - boxes[:, [0, 2]]
                if detector.mask_widths:
                    target["masks"] = target["masks"].flip(2)
            kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
            images.append(image)
            targets.append({key: value[kept] for key, value in target.items()})
        optimizer.zero_grad()
        torch.stack(list(model(images, targets).values())).sum().backward()
        optimizer.step()
        yield


class _TakeTurns(HookBase):
    """Runs one step of the plain loop after each trainer step, and records the times around it."""

    def __init__(self, detector: _Detector) -> None:
        self.detector = detector
        self.wall: list[float] = []
        self.cpu: list[float] = []

    def before_train(self) -> None:
        self.plain_steps = _plain_steps(self.detector, self.trainer.train_dataset)

    def after_step(self) -> None:
        self._note()
        next(self.plain_steps)
        self._note()

    def _note(self) -> None:
        self.wall.append(time.perf_counter())
        self.cpu.append(time.process_time())


def _compare(data: str, overrides: Sequence[Any], steps: int) -> str:
    turns = _TakeTurns(_DETECTORS[data])

    class Trainer(DefaultTrainer):
        def build_hooks(self) -> list[HookBase]:
            return [*super().build_hooks(), turns]

    with tempfile.TemporaryDirectory() as folder:
        words = ["OUTPUT_DIR", folder, "SOLVER.MAX_ITER", _WARM_UP + steps + 1, "LOG_PERIOD", 20]
        words += ["DATASETS.TEST", [], "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.FLIP", False]
        words += ["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0]
        Trainer(load_config(f"detection/{data}", [*words, *overrides])).train()
    parts = []
    for name, clock in ("wall", turns.wall), ("CPU", turns.cpu):
        spans = [end - start for start, end in itertools.pairwise(clock[2 * _WARM_UP :])]
        plain, ours = statistics.median(spans[0::2]), statistics.median(spans[1::2])
        parts.append(f"{ours / plain:.2f} in {name} time ({ours:.3f} s / {plain:.3f} s)")
    return ", ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m dev.benchmarks.detection", description=__doc__)
    parser.add_argument("--data", choices=list(_DETECTORS), default="bccd", help="default: bccd")
    parser.add_argument("--steps", type=number(int, 1), default=20, help="default: 20")
    parser.add_overrides()
    args = parser.parse_args(argv)
    same = [*_DETECTORS[args.data].overrides(), *args.opts]
    ratios = {
        "the same detector, in float32": _compare(args.data, same, args.steps),
        f"detection/{args.data}": _compare(args.data, args.opts, args.steps),
    }
    print("\nOur median step over the plain loop's:")
    for name, ratio in ratios.items():
        print(f"  {name}: {ratio}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
